"""The kernels of the back end "ptx", on the emulator of `emulated_gpu.py`."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulated_gpu
import sparse_optax as so
from random_routines import WIDTHS, RandomRoutine
from sparse_optax._src.rows import ops, repeats
from sparse_optax._src.rows.arrays import Arrays, Pooled
from sparse_optax._src.rows.backends.ptx import launching
from sparse_optax._src.rows.compiler import gpu_kernels, team
from support import BACKENDS, cpu_mesh, on_backend
from test_compiler import SEEDS, check_each_operation

pytestmark = pytest.mark.skipif("ptx" not in BACKENDS, reason="no emulator")


def run_step(routine, operands):
    """As `guarded_runs.run`. The entries are taken in the order of their targets."""
    order, count = np.argsort(operands.targets), len(operands.rows)
    stored = {f"stored{i}": x for i, x in enumerate(operands.stored)}
    vectors = {f"vector{i}": x for i, x in enumerate(operands.shared)}
    given = stored | vectors | dict(scalars=operands.scalars, ids=operands.rows[order])
    given |= dict(values0=operands.gradient, bags0=operands.sources[order])
    given |= dict(weights0=operands.weights)
    written = [x.array for x in routine.writes[1:]]
    results = dict(updated_ids=operands.rows, updates=operands.output)
    results |= {f"new{i}": operands.stored[i] for i in written}

    layout = gpu_kernels.GradientLayout(operands.gradient.dtype, 0, False)
    kernel = gpu_kernels.step(routine, layout, 0, (*given, "sizes", *results))
    sizes = dict.fromkeys(("num_ids", "num_given0", "num_values0"), count)
    sizes |= dict(start0=0, num_rows=len(operands.stored[0]))
    sizes |= {name: len(x) for name, x in vectors.items()}
    ids, output, *new = emulated_gpu.run(
        kernel,
        -(-count * kernel.team_size // team.THREADS_PER_BLOCK),
        [*given.values(), np.int32([sizes[name] for name in kernel.sizes])],
        list(results.values()),
        {array: i for i, array in enumerate(written, 2)},
    )
    np.testing.assert_array_equal(ids, given["ids"])
    assert "ld.global" in launching.ptx_of(kernel)
    return [output, *operands.stored[: len(operands.stored) - len(new)], *new]


@pytest.mark.parametrize("seed", SEEDS[: max(len(WIDTHS), len(SEEDS) // 2)])
@np.errstate(all="ignore")
def test_a_random_program_equals_the_oracle(seed):
    made = RandomRoutine(seed + 50 * len(WIDTHS), has_weights=False)
    values = made.values_in(run_step(*made.storing(made.nodes)), made.nodes)
    check_each_operation(made, values)


def random_gradient(rng, width, kind, dtype):
    """Small integers, whose sums are exact. Runs of ids have all sorts of lengths."""
    count = 4 * rng.choice([1, 9, 70])
    ids = np.int32((rng.zipf(1.3, count) + rng.integers(12)) % 12 - 1)
    bags = dict(rows=np.arange(count), equal=np.arange(count) // 4)
    bags = bags.get(kind, rng.integers(0, 5, count))
    values = rng.integers(-9, 9, (bags.max() + 1, width)).astype(dtype)
    weights = rng.integers(0, 3, count).astype(dtype) if kind == "weighted" else None
    each = np.float32(values[bags]) * (1 if weights is None else weights[:, None])
    sums = np.zeros((12, width), np.float32)
    np.add.at(sums, ids, each)
    listed = np.int32(bags) if kind in ("listed", "weighted") else None
    return ids, Pooled(values, listed, weights), sums[:-1]


@pytest.mark.parametrize("seed", range(12))
def test_repeats_are_summed_into_their_first_entry_by_one_sort(seed):
    rng, width = np.random.default_rng(seed), (1, 2, 6, 16, 33, 132)[seed % 6]
    kind = ("rows", "equal", "listed", "weighted")[seed % 4]
    dtype = jnp.dtype(("float32", "bfloat16", "float16")[seed // 4])
    made = [random_gradient(rng, width, kind, dtype) for _ in range(1 + seed % 3)]

    @jax.jit
    def coalesced(ids, values):
        keys = jnp.concatenate([x + 12 * i for i, x in enumerate(ids)])
        operands = [Arrays(ids=x).with_values(y) for x, y in zip(ids, values)]  # noqa: B905
        grouping = ops.group(keys, operands, [0] * len(ids))
        starts = np.cumsum([0, *map(len, ids[:-1])], dtype=np.int32)
        groupings = (grouping._replace(start=x) for x in starts)
        return list(map(ops.coalesce, ids, values, groupings))

    with on_backend("ptx"):
        results = coalesced(*list(zip(*made, strict=True))[:2])
    for (ids, _, sums), (found_ids, found) in zip(made, results, strict=True):
        is_first = np.isin(np.arange(len(ids)), np.unique(ids, return_index=True)[1])
        is_first &= ids >= 0
        np.testing.assert_array_equal(found_ids, np.where(is_first, ids, -1))
        np.testing.assert_array_equal(found, np.where(is_first[:, None], sums[ids], 0))


def test_the_pieces_are_the_same_in_plain_jax():
    ids, values, _ = random_gradient(np.random.default_rng(0), 3, "weighted", "float32")

    def grouped(backend):
        with on_backend(backend):
            return ops.group(ids, [Arrays(ids=ids).with_values(values)], [0])

    found, expected = grouped("ptx"), grouped("accelerator")
    firsts = np.arange(0, len(ids), repeats.piece_length(len(ids)))
    goes_on = (firsts > 0) & (found.keys[firsts] == found.keys[firsts - 1])
    assert goes_on.sum() > 2
    np.testing.assert_array_equal(found.pieces[goes_on], expected.pieces[goes_on])


def test_a_hot_id_is_spread_over_many_warps():
    ids, ones = np.full(65_536, 3, np.int32), np.ones((65_536, 4), np.float32)
    with on_backend("ptx"):
        pieces = ops.group(ids, [Arrays(ids=ids, values=ones)], [0]).pieces
        table = jnp.zeros((5, 4)) + so.SparseGrad(ids, ones, 5)
    np.testing.assert_array_equal(pieces[1:], np.full((255, 4), 256))
    np.testing.assert_array_equal(table[:, 0], [0, 0, 0, 65_536, 0])


def add_to_each_row(width, waits=True, shift=0):
    """Adds each row's own number to its elements, and then replaces that number."""
    own, dtype = team.Team(width), np.dtype("float32")
    f, row = own.f, own.number
    number, rows = own.load(own.array("numbers"), dtype, row), own.array("rows")
    with own.chunks() as chunk:
        x = own.load(f.offset(own.array("old"), shift), dtype, row, chunk)
        own.store(
            f.binary("fadd", x, f.splat(number, own.lanes)), rows, dtype, row, chunk
        )
    if waits:
        own.wait_for_all()
    own.store(f.binary("fadd", number, number), own.array("new"), dtype, row)
    kernel = own.kernel("test", ["numbers", "old", "new", "rows"])
    count = team.THREADS_PER_BLOCK // kernel.team_size
    operands = np.ones(count, dtype), np.zeros((count + 4, width), dtype)
    return emulated_gpu.run(kernel, 1, operands, [operands[0], operands[1][4:]], {0: 0})


def test_the_emulator_shows_a_race_and_an_access_that_is_not_aligned():
    numbers, rows = add_to_each_row(64)
    assert (numbers == 2).all() and (rows == 1).all()
    with pytest.raises(AssertionError, match="order of the threads"):
        add_to_each_row(64, waits=False)
    with pytest.raises(AssertionError, match="not aligned"):
        add_to_each_row(64, shift=4)


def test_the_trial_launch_tells_a_working_launcher_from_a_broken_one(monkeypatch):
    # The first step asks while it is being traced.
    failures = []
    with jax.set_mesh(cpu_mesh(rows=2)):
        jax.jit(lambda: failures.append(launching.failure("cpu")))()
    assert failures == [None]
    monkeypatch.setitem(launching.LAUNCHERS, "cpu", lambda *given: given[2])
    assert "wrong result" in launching.failure("cpu")
    monkeypatch.setitem(launching.LAUNCHERS, "cpu", launching.LAUNCHERS["cuda"])
    assert "xla.gpu.ptx" in launching.failure("cpu")


def test_where_it_cannot_be_launched_that_is_said_once():
    code = "import sparse_optax as so; print(so.backend(), so.backend())"
    environment = os.environ | dict(SPARSE_OPTAX_BACKEND="ptx", JAX_PLATFORMS="cpu")
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.stdout in ("native native\n", "xla xla\n")
    assert result.stderr.count("cannot use the ptx back end") == 1
