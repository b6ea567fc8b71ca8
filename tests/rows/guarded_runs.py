"""Calls a routine's machine code directly, on arrays between pages that fault.

The sanitizers cannot see generated code, so this is what catches a stray access.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from guard_pages import guarded
from sparse_optax._src.rows.backends.native import machine_code
from sparse_optax._src.rows.backends.native.machine_code import Target
from sparse_optax._src.rows.compiler import batch, cpu_loop

_X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "SSE2": Target(_X86, "x86-64", "+sse2"),
    "AVX2": Target(_X86, "haswell", "+avx2,+f16c"),
    "AVX-512": Target(_X86, "skylake-avx512", "+avx512f,+avx512vl,+f16c"),
    "NEON": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


def runs_here(target):
    host = machine_code.host()
    is_alike = host.triple[:5].replace("arm64", "aarch") == target.triple[:5]
    needed = set(target.features.split(",")) - {"+neon"}
    return is_alike and needed <= set(host.features.split(","))


class Operands(NamedTuple):
    """The fields of a `Batch`, as NumPy arrays."""

    rows: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    gradient: np.ndarray
    is_summed: bool
    output: np.ndarray
    stored: list
    shared: list
    scalars: np.ndarray


def run(routine, operands, target=None, lanes=None, in_bags=False):
    """Returns the output and the stored arrays after the routine has run."""
    host = machine_code.host()
    target = (target or host)._replace(triple=host.triple)
    source = cpu_loop.source_of(routine, lanes or target.lanes, in_bags)
    code = machine_code.Loaded(source.text, target)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    for at_the_end in True, False:
        results = _call(function, operands, source.scratch_bytes, at_the_end)
    return results


def _call(function, operands, scratch_bytes, at_the_end):
    copies = {}

    def address(name, x):
        copies[name] = guarded(np.asarray(x), at_the_end)
        return copies[name].ctypes.data

    def field(name):
        if name in ("count", "is_summed"):
            return len(operands.rows) if name == "count" else operands.is_summed
        if name == "scratch":
            return address(name, np.full(scratch_bytes, 255, np.uint8))
        if isinstance(own := getattr(operands, name), np.ndarray):
            return address(name, own)
        arrays = [
            (address((name, i), x), len(x), x[0].nbytes) for i, x in enumerate(own)
        ]
        return address(name, np.array(arrays, np.uint64))

    function(address("batch", np.array(list(map(field, batch.FIELDS)), np.uint64)))
    stored = (copies["stored", i] for i in range(len(operands.stored)))
    return [copies["output"].copy(), *(x.copy() for x in stored)]
