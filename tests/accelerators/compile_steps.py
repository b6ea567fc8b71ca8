"""Compiles training steps for GPUs and TPUs without one, and checks the programs.

`.ci/check_accelerators` installs the compilers and runs this. Nothing is executed.
"""

import argparse
import functools
import importlib.metadata
import math
import os
import re
import socket
import subprocess
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

import sparse_optax as so
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.checking.runs import Example
from sparse_optax._src.inspection import hlo
from sparse_optax._src.rows import split
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.rows.backends.ptx import launching

ROWS, WIDTH, IDS = 1_000_000, 64, 65_536
# The compute capability, and the number of multiprocessors.
CARDS = {"H100": (9, 0, 132), "T4": (7, 5, 40)}
# What the compiler also needs. Every card of the last ten years allows this much.
LIMITS = dict(
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=1024,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=2**16 - 1,
    block_dim_limit_z=2**16 - 1,
    registers_per_block_limit=2**16,
    registers_per_core_limit=2**16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=48 << 10,
    shared_memory_per_core=64 << 10,
)
# These only guide its estimates.
TYPICAL = dict(
    fpus_per_core=64,
    clock_rate_ghz=1.5,
    memory_bandwidth=10**12,
    l2_cache_size=4 << 20,
    device_memory_size=16 << 30,
)
NO_LAUNCH = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


def ragged(table, ids):
    offsets = jnp.arange(0, IDS, 16) + jnp.minimum(
        ids[::16] % 16, jnp.arange(IDS // 16)
    )
    return so.embedding_bag(table, ids, weights=1.0 + ids % 3, offsets=offsets)


class Case(NamedTuple):
    tx: optax.GradientTransformation = so.rowwise_adagrad(0.1)
    read: Callable = lambda table, ids: table[ids]
    dtype: str = "float32"
    tables: int = 1
    axes: AxisType | None = None
    has_keys: bool = False
    is_int8: bool = False
    exchanges: bool = False  # as it would with a larger batch
    # For the back ends "xla" and "ptx".
    most_launches: tuple[float, float] = math.inf, math.inf
    most_scratch: float = math.inf  # for "ptx", for each table
    most_passes: float = math.inf  # for "xla"


EXAMPLE = "the README's example"
CASES = {
    "rowwise_adagrad": Case(most_launches=(20, 8), most_scratch=1.4, most_passes=9.5),
    EXAMPLE: Case(Example.tx, most_launches=(74, 31), most_scratch=2.1),
    "clipping and exact.adamw": Case(
        so.chain(optax.clip_by_global_norm(1.0), so.exact.adamw(1e-3))
    ),
    "exact.adamw": Case(so.exact.adamw(1e-3), most_scratch=1.4),
    "bfloat16": Case(dtype="bfloat16"),
    "int8": Case(is_int8=True),
    "int8 and optax.adamw": Case(optax.adamw(1e-3), is_int8=True),
    "lazy(adamw)": Case(so.lazy(optax.adamw(1e-3))),
    "weighted, ragged bags": Case(read=ragged),
    "raw keys": Case(read=so.lookup, has_keys=True),
    "2 tables": Case(tables=2, most_launches=(20 + 4, 8 + 2), most_scratch=1.4),
    "12 tables": Case(
        tables=12, most_launches=(20 + 11 * 4, 8 + 11 * 2), most_scratch=1.4
    ),
    "12 tables and clipping": Case(
        so.chain(optax.clip_by_global_norm(1.0), so.rowwise_adagrad(0.1)), tables=12
    ),
    "Auto mesh": Case(axes=AxisType.Auto),
    "Explicit mesh": Case(read=so.lookup, axes=AxisType.Explicit),
    "Auto mesh, to owners": Case(axes=AxisType.Auto, exchanges=True),
    "Explicit mesh, to owners": Case(
        read=so.lookup, axes=AxisType.Explicit, exchanges=True
    ),
    "12 tables, Auto mesh": Case(tables=12, axes=AxisType.Auto),
    "12 tables, Explicit mesh": Case(read=so.lookup, tables=12, axes=AxisType.Explicit),
    "4 tables, Auto mesh, to owners": Case(
        tables=4, axes=AxisType.Auto, exchanges=True
    ),
    "4 tables, Explicit mesh, to owners": Case(
        read=so.lookup, tables=4, axes=AxisType.Explicit, exchanges=True
    ),
}
QUICK = "rowwise_adagrad", EXAMPLE, "2 tables", "Auto mesh", "raw keys"
QUICK += ("Auto mesh, to owners",)


def four_of(card):
    if card == "TPU":
        # libtpu asks a cloud's metadata server where it is, unless it is kept from it.
        networks = [name for _, name in socket.if_nameindex()]
        assert not any(x.startswith(("en", "eth", "wl")) for x in networks), networks
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    major, minor, cores = CARDS[card]
    numbers = LIMITS | TYPICAL | dict(core_count=cores)
    fields = " ".join(f"{name}: {value}" for name, value in numbers.items())
    capability = f"cuda_compute_capability {{ major: {major} minor: {minor} }}"
    config = f'platform_name: "CUDA" gpu_device_info {{ {capability} {fields} }}'
    options = dict(platform="cuda", target_config=config, topology="1x1x4")
    return topologies.get_topology_desc(**options).devices


def step(case, carry, ids, target):
    def loss(tables):
        rows = map(case.read, tables, ids)
        return sum(jnp.sum((x - target) ** 2) for x in rows)

    tables, state, vocabulary = carry
    if case.has_keys:
        vocabulary, rows, fresh = vocabulary.insert(ids[0])
        tables, state = so.reset_rows(case.tx, tables, state, [fresh], [0.5])
        ids = [rows]
    grads = so.grad(loss, opt_state=state)(tables)
    return *so.apply_gradients(case.tx, grads, state, tables), vocabulary


def arguments(case, card):
    devices = np.array(four_of(card)[: 4 if case.axes else 1])
    mesh = jax.sharding.Mesh(devices, "rows", axis_types=(case.axes or AxisType.Auto,))

    def placed(x):
        spec = jax.P("rows") if x.shape[:1] in ((ROWS,), (IDS,)) else jax.P()
        return x.update(sharding=jax.NamedSharding(mesh, spec))

    tables = [jax.ShapeDtypeStruct((ROWS, WIDTH), case.dtype)] * case.tables
    ids = [jax.ShapeDtypeStruct((IDS,), "int32")] * case.tables
    vocabulary = None
    if case.has_keys:
        ids = [jax.ShapeDtypeStruct((IDS, 3), "uint32")]
        vocabulary = jax.eval_shape(lambda: so.Vocabulary.create(ROWS, min_count=2))
    carry = tables, jax.eval_shape(case.tx.init, tables), vocabulary
    return jax.tree.map(placed, (carry, ids, jax.ShapeDtypeStruct((WIDTH,), "float32")))


def passes(launches, entry):
    """What they read and write, in arrays of a row for each id.

    A table counts for its listed rows alone, since it is known to be written in place.
    """
    size = lambda shape: math.prod(IDS if x == ROWS else x for x in shape)
    sizes = {x.name: sum(map(size, x.shapes)) for x in entry}
    total = sum(sizes[name] for x in launches for name in (x.name, *x.operands))
    return total / (IDS * WIDTH)


def in_int8(case, tables, ids, target):
    def step(state, ids, target):
        loss = lambda table: jnp.sum((table[ids] - target) ** 2)
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    start = lambda x: so.TrainState.create(params=x, tx=case.tx, storage="int8")
    return so.jit(step), jax.eval_shape(start, *tables), *ids, target


def staged(case, card):
    """A jitted step, and its arguments."""
    carry, *batch = arguments(case, card)
    if case.tx is Example.tx:
        run, (ids,) = Example().ours(), batch[0]
        targets = ids.update(shape=(IDS, 1), dtype="float32")
        return run.step, jax.eval_shape(run.start, *carry[0]), ids, targets
    if case.is_int8:
        return in_int8(case, carry[0], *batch)
    options = dict(donate_argnums=0)
    if card == "TPU":  # which would store rows of this width by column
        by_row = lambda x: Format(Layout(tuple(range(x.ndim))), x.sharding)
        options |= dict(out_shardings=jax.tree.map(by_row, carry))
        options |= dict(in_shardings=(options["out_shardings"], None, None))
    return jax.jit(functools.partial(step, case), **options), carry, *batch


def assemble(kernel, card):
    """XLA would only do that when the step runs. A spill fails here."""
    package = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    ptxas, text = (
        package.locate_file("nvidia/cuda_nvcc/bin/ptxas"),
        launching.ptx_of(kernel),
    )
    assert not re.search(r"\b(atom|red|fma)\.|\.local", text), kernel.name
    options = "--warn-on-spills", "--warning-as-error", "-o", os.devnull, "/dev/stdin"
    command = [ptxas, "-arch=sm_{}{}".format(*CARDS[card]), *options]
    subprocess.run(command, input=text, text=True, check=True)


def checked(case, card, backend):
    """The launches of a step, and its scratch in arrays of a row for each id."""
    launch, kernels = launching.LAUNCHERS["cuda"], set()
    noting = lambda kernel, *rest: kernels.add(kernel) or launch(kernel, *rest)
    # "accelerator" is what "xla" means if the default device is a GPU.
    forced = choice.forced("ptx" if backend == "ptx" else "accelerator")
    least = 1 if case.exchanges else split._LEAST_SAVING_ON_ACCELERATORS
    saving = mock.patch.object(split, "_LEAST_SAVING_ON_ACCELERATORS", least)
    # With a GPU as the default device, a table's length is a constant.
    lengths = mock.patch.object(ids_lib, "as_operand", lambda size, _: size)
    with forced, saving, lengths, mock.patch.dict(launching.LAUNCHERS, cuda=noting):
        jitted, *given = staged(case, card)
        so.assert_in_place(jitted, *given)
        compiled = jitted.lower(*given).compile()
    assert bool(kernels) == (backend == "ptx")
    for kernel in kernels:
        assemble(kernel, card)

    text = compiled.as_text()
    entry = hlo.entry(text)
    launches = [x for x in entry if x.opcode not in NO_LAUNCH]
    scratch = compiled.memory_analysis().temp_size_in_bytes / (4 * IDS * WIDTH)
    if card != "TPU":  # where a program is one launch
        most = case.most_launches[backend == "ptx"]
        assert 0 < len(launches) <= most, f"{len(launches)} launches"
        # The host waits at each loop. None has a turn in a usual step.
        waits = [x.name for x in entry if x.opcode in ("while", "conditional")]
        assert len(waits) == case.has_keys + 2 * case.exchanges, waits
        assert "all-to-all" in text or not case.exchanges
        sends = [x for x in entry if x.is_collective and not x.opcode.endswith("-done")]
        assert len(sends) <= 15 or not case.exchanges, f"{len(sends)} collectives"
    assert scratch * IDS < ROWS / 2 or not case.is_int8  # so no table of floats
    if backend == "ptx":
        assert scratch <= case.most_scratch * case.tables, scratch
    elif card != "TPU":
        assert 2 < (count := passes(launches, entry)) <= case.most_passes, count
    return f"{len(launches)}, {scratch:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="+", choices=[*CARDS, "TPU"])
    parser.add_argument(
        "--backends", nargs="+", default=["xla"], choices=["xla", "ptx"]
    )
    parser.add_argument("--quick", action="store_true", help="only six steps")
    options = parser.parse_args()
    columns = [(card, x) for x in options.backends for card in options.cards]
    print(f"Launches and scratch, with JAX {jax.__version__}")
    print("| Step |", " | ".join(map(" on ".join, map(reversed, columns))), "|")
    print("|---" * (1 + len(columns)) + "|")
    for name in QUICK if options.quick else CASES:
        cells = (checked(CASES[name], *column) for column in columns)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
