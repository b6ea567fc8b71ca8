"""Generated code against `Program.evaluate`, for each instruction set."""

import functools
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import guarded_runs
from guarded_runs import TARGETS
from random_routines import APPROXIMATE, BFLOAT16, FLOAT, FLOAT16, WIDTHS, RandomRoutine
from sparse_optax._src.rows import packing
from sparse_optax._src.rows.backends.native import machine_code
from sparse_optax._src.rows.compiler import cpu_loop
from sparse_optax._src.rows.programs import routine
from sparse_optax._src.rows.programs.program import Expr, Instruction, Level, Program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no native back end")
SEEDS = range(int(os.environ.get("SPARSE_OPTAX_PROGRAMS", 2 * len(WIDTHS))))
_PIECE = 2**13


@functools.cache
def _oracle(op, dtype, dtypes, param):
    inputs = [Instruction("input", x, Level.ROW, (), i) for i, x in enumerate(dtypes)]
    own = Instruction(op, dtype, Level.ROW, tuple(range(len(dtypes))), param)
    program = Program((*inputs, own), (len(dtypes),))
    return jax.jit(lambda args, shared: program.evaluate(args, shared)[0])


def expected(node, args, shared):
    """The oracle's result for one operation. It takes one shape, to compile seldom."""
    is_take, args = node.op == "take", np.broadcast_arrays(*args)
    dtypes = tuple(x.dtype for x in args)
    oracle = _oracle(node.op, node.dtype, dtypes, 0 if is_take else node.param)
    size, vectors = args[0].size, [shared[node.param]] if is_take else []
    pieces = (np.resize(x, (-(-size // _PIECE), _PIECE)) for x in args)
    with jax.default_device(jax.devices("cpu")[0]):
        results = [oracle(own, vectors) for own in zip(*pieces, strict=True)]
    return np.concatenate(results)[:size].reshape(args[0].shape)


def is_subnormal(x):
    """XLA's threads take these for zero, and the thread of a test does not."""
    size = np.abs(x.astype(np.float64))
    return (size > 0) & (size < 2 * np.finfo(FLOAT).tiny)


def check_each_operation(made, values):
    """Gives the oracle each operation's own operands, so errors do not add up."""
    values = made.known | values
    for node in made.nodes:
        found, args = values[node], [values[x] for x in node.args]
        if node.param == "max":
            np.testing.assert_array_equal(found, args[0].max(1, keepdims=True))
            continue
        if node.param == "sum":
            wanted, size = (
                f(args[0].astype(float)).sum(1)[:, None] for f in (np.real, abs)
            )
            is_close = (abs(found - wanted) <= 1e-5 * size) | (found == wanted)
            assert (is_close | ~(size < 3e38)).all()
            assert (np.isnan(found) | ~np.isnan(wanted)).all()
            continue
        wanted = args[0] if node.op == "spread" else expected(node, args, made.shared)
        is_normal = ~functools.reduce(np.logical_or, map(is_subnormal, [found, *args]))
        pair = (x.astype(float)[is_normal] for x in np.broadcast_arrays(found, wanted))
        tolerance = 0
        if node.dtype == FLOAT and node.op in (
            *APPROXIMATE,
            "pow",
            "div",
            "integer_pow",
        ):
            # XLA's `exp2` is `exp(x * log(2))` in float32, which is far from exact.
            tolerance = 1e-5 if node.op == "exp2" else 1e-6
        np.testing.assert_allclose(*pair, rtol=tolerance, err_msg=node.op)


@pytest.mark.parametrize("seed", SEEDS)
@np.errstate(all="ignore")
def test_a_random_program_equals_the_oracle_on_every_instruction_set(seed):
    # float16 is left out of every other round of the widths, since SSE2 lacks it.
    halves = (BFLOAT16,) if seed // len(WIDTHS) % 2 else (BFLOAT16, FLOAT16)
    made = RandomRoutine(seed, halves)

    def run(nodes, **how):
        return made.values_in(guarded_runs.run(*made.storing(nodes), **how), nodes)

    values = run(made.nodes)
    check_each_operation(made, values)
    # With few results, most values stay in registers or pass through the scratch.
    nodes = made.nodes[::-4]
    runnable = filter(guarded_runs.runs_here, TARGETS.values())
    targets = [x for x in runnable if x.converts_float16 or FLOAT16 not in halves]
    for how in [dict(lanes=16), *(dict(target=x) for x in targets)]:
        for node, found in run(nodes, **how).items():
            pair = found.astype(float), values[node].astype(float)
            np.testing.assert_array_equal(*pair, err_msg=f"{node.op} {how}")


@pytest.mark.parametrize("name", ["AVX-512", "NEON"])
@pytest.mark.parametrize("seed", range(0, 2 * len(WIDTHS), 5))
def test_code_is_generated_for_other_cpus(name, seed):
    made, target = RandomRoutine(seed), TARGETS[name]
    source = cpu_loop.source_of(made.storing(made.nodes[::-4])[0], target.lanes)
    code = machine_code.object_code(source.text, target)
    assert int.from_bytes(code[18:20], "little") == (
        183 if name == "NEON" else 62
    )  # ELF


def elementwise(op, *columns):
    """Runs `op` on rows of float32, each of which is one stored array."""
    number = lambda i: routine.FIRST_STORED + i
    args = [
        Expr("input", FLOAT, Level.ELEMENT, param=number(i))
        for i in range(len(columns))
    ]
    program, _ = Program.of([Expr(op, FLOAT, Level.ELEMENT, tuple(args))])
    own = routine.Routine(
        program, len(columns[0]), (routine.Write(None, FLOAT, Level.ELEMENT),)
    )
    zero, rows = np.zeros(1, np.uint32), [x[None] for x in columns]
    operands = guarded_runs.Operands(*[zero] * 5, False, rows[0], rows, [], zero)
    return guarded_runs.run(own, operands)[0][0]


@pytest.mark.parametrize("width", [1, 2, 9, 16, 64, 67, 250, 300])
@pytest.mark.parametrize("targets", [[1], [2, 2, 2, 0, 0, 2, 1, 0, 0, 0, 0]])
def test_sums_are_added_in_the_order_listed_on_every_instruction_set(width, targets):
    rng, level = np.random.default_rng(width), Level.ELEMENT if width > 1 else Level.ROW
    table, output = rng.normal(size=(2, 3, width)).astype(FLOAT)
    program, _ = Program.of([Expr("input", FLOAT, level, param=routine.FIRST_STORED)])
    own = routine.Routine(program, width, (routine.Write(None, FLOAT, level),), True)
    rows, wanted = rng.integers(3, size=len(targets), dtype=np.uint32), output.copy()
    np.add.at(wanted, targets, table[rows])
    operands = guarded_runs.Operands(
        rows, rows, np.uint32(targets), rows, rows, False, output, [table], [], rows
    )
    for target in filter(guarded_runs.runs_here, TARGETS.values()):
        for in_bags in False, True:
            found = guarded_runs.run(own, operands, target, in_bags=in_bags)[0]
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("width", [2, 4, 6, 8, 10, 14, 16, 22, 46, 1026])
def test_packed_rows_are_read_on_every_instruction_set(width):
    rng = np.random.default_rng(width)
    numbers = rng.integers(-8, 8, (9, width), np.int8)
    stored = Expr("input", packing.DTYPE, Level.ELEMENT, param=routine.FIRST_STORED)
    program, _ = Program.of([Expr("convert", FLOAT, Level.ELEMENT, (stored,))])
    own = routine.Routine(program, width, (routine.Write(None, FLOAT, Level.ELEMENT),))
    rows, places = np.uint32(rng.permutation(9)), np.arange(9, dtype=np.uint32)
    pairs, output = np.asarray(packing.packed(numbers)), np.ones((9, width), FLOAT)
    operands = guarded_runs.Operands(
        rows, *[places] * 4, False, output, [pairs], [], places
    )
    for target in filter(guarded_runs.runs_here, TARGETS.values()):
        found = guarded_runs.run(own, operands, target)[0]
        np.testing.assert_array_equal(found, numbers[rows])
    assert machine_code.object_code(cpu_loop.source_of(own, 8).text, TARGETS["NEON"])


EXACTLY = {
    x.__name__: x for x in (np.cbrt, np.exp, np.exp2, np.expm1, np.log, np.log1p)
}
EXACTLY |= dict(logistic=lambda x: 1 / (1 + np.exp(-x)), pow=np.power, tanh=np.tanh)


@pytest.mark.parametrize("op", EXACTLY)
@np.errstate(all="ignore")
def test_elementary_functions_are_right_to_the_last_bit_but_one(op):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 100_000, np.uint32).view(FLOAT)
    usual = rng.normal(size=(3, 50_000)) * [[1e-3], [1], [40]] + [[1], [0], [0]]
    x = np.concatenate([any_bits, usual.ravel().astype(FLOAT)])
    columns = [x, rng.permutation(x)] if op == "pow" else [x]
    found = elementwise(op, *columns)
    wanted = EXACTLY[op](*(x.astype(float) for x in columns)).astype(FLOAT)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(wanted))
    steps = abs(found.view(np.int32).astype(int) - wanted.view(np.int32))[
        ~np.isnan(wanted)
    ]
    assert steps.max() <= 1 and steps.mean() < 0.01


@pytest.mark.parametrize("width", [9, 10])
def test_the_guard_pages_catch_one_element_too_many(width):
    code = (
        "import dataclasses, guarded_runs, random_routines as r;"
        "made = r.RandomRoutine(r.WIDTHS.index(9), size=0);"
        "own, operands = made.storing(list(made.known)[:1]);"
        f"guarded_runs.run(dataclasses.replace(own, width={width}), operands)"
    )
    path = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}
    )
    faults = -signal.SIGSEGV, -signal.SIGBUS
    assert result.returncode in (faults if width > 9 else [0])
