"""Checks and times sparse_optax on JAX's default device, and prints a table.

python -m sparse_optax.check [--rows=1000000] [--width=64] [--ids=65536]

Each line must equal dense JAX, step in place, and give the same bits twice. If one does
not, the command says why and ends with status 1.
"""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

import jax

import sparse_optax
from sparse_optax._src.checking import cases, checks

__all__: list[str] = []
_HEADER = (
    "Case",
    "Back end",
    "Result",
    "Error",
    "Ours",
    "Copy",
    "Dense optax",
    "PyTorch",
)
_WIDTHS = 15, 8, 6, 7, 7, 7, 11, 7
_LEGEND = (
    "Times are of whole steps, in ms. Copy reads and writes as many bytes in a block."
    "\nError is the distance from dense JAX's result, as a share of the distance moved."
)


def _print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join(map(str.ljust, cells, _WIDTHS)), "|", flush=True)


def _cells(line: checks.Line) -> list[str]:
    times = line.ours, line.copy, line.dense_optax, line.torch
    return [
        line.backend,
        "FAILED" if line.faults else "passed",
        "" if line.error is None else f"{line.error:.0e}",
        *("" if x is None else f"{1000 * x:.2f}" for x in times),
    ]


def _describe(sizes: cases.Sizes) -> None:
    wanted = "jax", "jaxlib", "llvmlite", "optax", "torch"
    found = {x.name: x.version for x in importlib.metadata.distributions()}
    versions = (f"{name} {found[name]}" for name in wanted if name in found)
    device = jax.devices()[0]
    print(f"sparse_optax {sparse_optax.__version__},", ", ".join(versions))
    print(f"Device: {device.device_kind}, with {os.cpu_count()} CPU cores")
    print(f"{sizes.rows:,} rows of width {sizes.width}, and {sizes.ids:,} ids a step")


def _sizes(arguments: Sequence[str] | None) -> cases.Sizes:
    parser = argparse.ArgumentParser(
        "python -m sparse_optax.check", description=__doc__
    )
    for name, default in cases.Sizes(1_000_000, 64, 65_536)._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = cases.Sizes(**vars(parser.parse_args(arguments)))
    if min(sizes) < 1 or sizes.rows < max(8 * sizes.ids, 8 * sizes.width, 1024):
        parser.error(
            "sizes must be positive, with 1,024 rows or more, and 8 times as many rows "
            "as ids and as columns. A smaller table takes the dense step."
        )
    return sizes


def _main(arguments: Sequence[str] | None = None) -> None:
    sizes, backends, faults = _sizes(arguments), checks.backends(), []
    _describe(sizes)
    for name, reason in backends.items():
        if reason:
            print(f"NOT CHECKED: the back end {name} cannot run here: {reason}")
    print()
    _print_row(_HEADER)
    _print_row(["-" * width for width in _WIDTHS])
    usable = [name for name, reason in backends.items() if not reason]
    for name, case in cases.all_cases().items():
        for line in checks.lines(case, sizes, usable):
            _print_row([name, *_cells(line)])
            faults += [f"FAILED: {name} on {line.backend}. {x}" for x in line.faults]
    print(f"\n{_LEGEND}\n", flush=True)
    if faults:
        sys.exit("\n".join(faults))
    print(f"All passed, on {' and '.join(usable)}.")


if __name__ == "__main__":
    _main()
