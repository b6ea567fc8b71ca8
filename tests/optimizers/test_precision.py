"""16-bit and 64-bit storage, stochastic rounding, and very long runs."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_optax as so
from sparse_optax._src.rows import rounding
from support import (
    BACKENDS,
    CLASSIC,
    CPU_BACKENDS,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    in_turn,
    jitted_step,
    mixed_grads,
    mixed_params,
    normal,
    on_backend,
    train,
)

HALVES = ["bfloat16", "float16"]
each_half = pytest.mark.parametrize("dtype", HALVES)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def repeat(tx, grads, params, steps):
    step = lambda c, _: (so.apply_gradients(tx, grads, c[1], c[0]), None)
    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def row_and_dense(values):
    """The same gradient for a sparse and a dense leaf."""
    return [so.SparseGrad(np.arange(len(values)), values, len(values)), values]


def as_float32(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32), tree)


def test_rounding_is_independent_across_leaves_arrays_rows_columns_and_steps():
    # Half-way between two bfloat16 values, so that each element is a coin.
    half, zeros = 1 + 2.0**-8, jnp.zeros((128, 128), "bfloat16")
    tx = so.sgd(1.0, momentum=0.0, accumulator_dtype="bfloat16")
    grads, params = [jnp.full(zeros.shape, half)] * 2, [zeros, zeros]
    first, state = train(tx, params, [grads])
    second, _ = train(tx, params, [grads], state)
    coins = [np.abs(as_float32(x)) > 1 for x in (*first, second[0], state.velocity[0])]
    coins += [np.roll(coins[0], shift, axis) for shift in (1, 8) for axis in (0, 1)]
    for a, b in itertools.combinations(coins, 2):
        assert abs(a.mean() - 0.5) < 0.02 and abs((a == b).mean() - 0.5) < 0.02


@each_backend
@pytest.mark.parametrize("make", [so.adagrad, so.rowwise_adagrad])
def test_bfloat16_accumulator_grows_past_256(make, backend):
    ones = jnp.ones((256, 2))
    with on_backend(backend):
        tx = make(0.1, accumulator_dtype="bfloat16")
        _, state = repeat(tx, row_and_dense(ones), [ones, ones], 1000)
    for accumulator in state.accumulator:
        assert abs(as_float32(accumulator).mean() - 1000) < 15


def hard_floats():
    """Every float16 value, the ties between them, and floats of every exponent."""
    halves = np.arange(2**16).astype(np.uint16).view(np.float16).astype(np.float32)
    finite = np.unique(halves[np.isfinite(halves)])
    bits = np.random.default_rng(0).integers(0, 2**32, 2**16).astype(np.uint32)
    floats = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)
    floats = floats[np.abs(floats) > 1e-30]  # XLA flushes denormals
    ends = np.float32([np.inf, -np.inf, np.nan, 3.4e38, -3.4e38])
    x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, floats, ends])
    return np.resize(x, (len(x) // 31 + 1, 31))


@pytest.mark.optimized
@each_half
@pytest.mark.parametrize("mode", ["nearest", "stochastic"])
def test_rounding_of_hard_floats_is_right_and_alike_everywhere(mode, dtype):
    x, tx = hard_floats(), so.sgd(1.0, rounding=mode)
    zeros, (sparse, dense) = jnp.zeros(x.shape, dtype), row_and_dense(-x)
    result = as_float32(train(tx, zeros, [dense])[0])
    for backend in BACKENDS:
        with on_backend(backend):
            np.testing.assert_array_equal(
                as_float32(train(tx, zeros, [sparse])[0]), result
            )

    largest = float(jnp.finfo(dtype).max)
    x = np.where(np.isfinite(x), np.clip(x, -largest, largest), x)
    nearest = x.astype(dtype)
    if mode == "stochastic":
        beyond = np.where(x > nearest, largest, -largest).astype(dtype)
        other = as_float32(np.nextafter(nearest, beyond))
        result = np.where((result == other) & (x != nearest), nearest, result)
    np.testing.assert_array_equal(as_float32(result), as_float32(nearest))


@pytest.mark.parametrize("x", [1 + 2.0**-12, 1.25 * 2.0**-24, 0.25 * 2.0**-24])
def test_float16_rounding_is_unbiased_down_to_the_subnormals(x):
    bits = jnp.arange(2**16, dtype=jnp.uint32)
    rounded = rounding.round_with_bits(
        np.dtype("float16"), jnp.full(2**16, x), jnp.uint32(7), bits
    )
    assert np.asarray(rounded, np.float64).mean() == x


DTYPE_TRIPLES = list(itertools.product(["float32", *HALVES], repeat=3))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_combination_of_dtypes(name):
    """One step differs from the float32 step by one rounding."""
    exact = lambda x: as_float32(jnp.round(x * 16) / 16)  # in both 16-bit types
    table, values = exact(normal(0, 4, 13)), exact(normal(1, 4, 13))
    ids, dense = np.arange(4)[::-1], values[::-1]
    expected = train(OPTIMIZERS[name](), table, [dense])
    # All rules load and round alike, so a few of them take every combination.
    for state_dtype in ("float32", *(HALVES if name in CLASSIC else HALVES[:1])):
        tx, pairs = OPTIMIZERS[name](state_dtype), [t[:2] for t in DTYPE_TRIPLES[::3]]

        def step(table, grad, tx=tx):
            return so.apply_gradients(tx, grad, tx.init(table), table)

        tables = [table.astype(t) for t, _ in pairs]
        grads = [so.SparseGrad(ids, values.astype(g), 4) for _, g in pairs]
        chosen = slice(None) if name in CLASSIC else slice(1, None, 2)
        tables, grads = tables[chosen], grads[chosen]
        tables, grads = [*tables, tables[-1]], [*grads, dense.astype(state_dtype)]
        results = jax.jit(lambda t, g: list(map(step, t, g)))(tables, grads)
        for before, result in zip(tables, results, strict=True):
            assert result[0].dtype == before.dtype
            pairs = zip(*map(jax.tree.leaves, (result, expected)), strict=True)
            for actual, wanted in pairs:
                is_half = actual.dtype.itemsize == 2
                info = jnp.finfo(actual.dtype if is_half else jnp.float32)
                np.testing.assert_allclose(
                    as_float32(actual),
                    wanted,
                    rtol=float(info.eps) + 1e-5,
                    atol=2e-7,
                )


@pytest.mark.parametrize(
    ("name", "dtypes"),
    in_turn(CLASSIC, [HALVES]) + in_turn(CLASSIC, [HALVES[::-1], HALVES[:1] * 2]),
)
def test_all_back_ends_use_the_same_random_bits(name, dtypes):
    table = normal(0, 512, 29, dtype=dtypes[0])
    grad = so.SparseGrad(np.arange(600) * 7 % 512, normal(1, 600, 29), 512)
    results = []
    for backend in BACKENDS:
        with on_backend(backend):
            results.append(train(OPTIMIZERS[name](dtypes[1]), table, [grad]))
    # A last-bit difference in float32 can tip a rounding; other bits would tip a third.
    for first, *others in zip(*map(jax.tree.leaves, results), strict=True):
        assert all((first != other).mean() < 0.005 for other in others)


@each_backend
def test_a_bfloat16_step_under_two_vmaps_is_each_step_alone(backend):
    tx, tables = so.sgd(0.5, momentum=0.5), normal(0, 2, 3, 5, 4, dtype="bfloat16")
    ids = np.arange(18).reshape(2, 3, 3) % 6 - 1

    def step(table, ids):
        grad = so.SparseGrad(ids, jnp.full((3, 4), 0.3), 5)
        return so.apply_gradients(tx, grad, tx.init(table), table)[0]

    with on_backend(backend):
        together = jax.jit(jax.vmap(jax.vmap(step)))(tables, ids)
        alone = jax.lax.map(lambda x: jax.lax.map(lambda y: step(*y), x), (tables, ids))
    assert_same_bits(together, alone)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("nesterov", "weight_decay"), [(False, 0.125), (True, 0.0), (True, 0.125)]
)
def test_fp16_momentum_sgd_at_every_length(backend, nesterov, weight_decay):
    # Powers of two make each product exact, so fusing a multiply-add changes nothing.
    rate, momentum, rng = 0.25, 0.5, np.random.default_rng(0)
    tx = so.sgd(
        rate,
        momentum=momentum,
        nesterov=nesterov,
        weight_decay=weight_decay,
        accumulator_dtype="float16",
        rounding="nearest",
    )
    # Only the kernels have code of their own for the end of a row.
    lengths = [*range(1, 71), 70] if backend == "native" else (1, 16, 70)
    w, v, g = (
        [rng.normal(size=(1, n)).astype(np.float16) for n in lengths] for _ in "wvg"
    )

    def caffe2(w, v, g):
        w, v, g = as_float32((w, v, g))
        push = rate * (g + weight_decay * w)
        v = momentum * v + push
        w = w - (momentum * v + push if nesterov else v)
        return w.astype(np.float16), v.astype(np.float16)

    expected = tuple(map(list, zip(*map(caffe2, w, v, g), strict=True)))
    state = so.SgdState(jnp.int32(0), jnp.uint32(0), v)
    grads = [so.SparseGrad([0], x, 1) for x in g[:-1]] + g[-1:]
    with on_backend(backend):
        new_w, state = jitted_step(tx)(w, state, grads)
    assert_same_bits((new_w, state.velocity), expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    sorted(
        {*in_turn(OPTIMIZERS, CPU_BACKENDS), *itertools.product(CLASSIC, CPU_BACKENDS)}
    ),
)
def test_finite_input_gives_finite_float16(name, backend):
    sizes = np.float16([0, 1e-6, 300, 65504, -65504])[:, None] * np.ones(9, np.float16)
    grads = row_and_dense(jnp.array(sizes)) + row_and_dense(
        jnp.zeros((5, 9), "float16")
    )
    tables = [jnp.full((5, 9), 65504, "float16"), jnp.ones((5, 9), "float16")] * 2
    with on_backend(backend):
        result = repeat(OPTIMIZERS[name]("float16"), grads, tables, 8)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


@each_backend
@pytest.mark.parametrize(
    "make", [so.adagrad, so.rowwise_adagrad, so.adam, so.rowwise_adam]
)
def test_zero_eps_and_huge_gradients_stay_finite(make, backend):
    grads = row_and_dense(jnp.array([[0.0] * 9, [1e-30] * 9, [1e30] * 9]))
    with on_backend(backend):
        result = repeat(make(0.1, eps=0.0), grads, [jnp.ones((3, 9))] * 2, 2)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert all((table[0] == 1).all() for table in result[0])


@each_backend
def test_float16_accumulator_saturates_and_nan_still_shows(backend):
    grads, ones = (
        row_and_dense(jnp.array([[300.0], [np.nan]])),
        jnp.ones((2, 1), "float16"),
    )
    with on_backend(backend):
        tx = so.adagrad(0.1, accumulator_dtype="float16")
        tables, state = repeat(tx, grads, [ones, ones], 2)
    for table, accumulator in zip(tables, state.accumulator, strict=True):
        assert accumulator[0, 0] == 65504 and np.isnan(table[1, 0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_float64(name):
    tx = OPTIMIZERS[name]()
    single = train(tx, mixed_params(), map(mixed_grads, range(2)))[0]
    with jax.enable_x64():
        params = mixed_params("float64")
        double, state = train(tx, params, [mixed_grads(t, "float64") for t in range(2)])
        floats = [x for x in jax.tree.leaves((double, state)) if x.dtype.kind == "f"]
        assert {x.dtype for x in floats} == {np.dtype("float64")}
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(
            jax.typeof, tx.init(params)
        )
    assert_close(as_float32(double), single)


def test_float64_keeps_its_digits():
    with jax.enable_x64():
        grad = so.SparseGrad([1, 1], np.array([1.0, 1e-12]), 2)
        table, _ = train(so.sgd(0.1), jnp.ones(2), [grad])
        assert abs(float(table[1]) - (0.9 - 1e-13)) < 1e-15


@pytest.mark.parametrize(
    "make",
    [
        so.adam,
        so.smart_decay_adam,
        lambda rate: so.adam(rate, rectified=True),
        lambda rate: so.rowwise_adagrad(rate, weight_decay=0.1, counter_halflife=3),
    ],
)
def test_steps_in_the_billions_are_like_any_late_step(make):
    def run(start):
        tx, table = make(0.1), normal(0, 12, 13)
        state = tx.init(table)._replace(
            count=jnp.int32(min(start, 2**31 - 1)), clock=jnp.uint32(start)
        )
        if hasattr(state, "last_seen"):
            state = state._replace(last_seen=state.last_seen + state.clock)
        return train(tx, table, [mixed_grads(t)["table"] for t in range(4)], state)

    for start in (2**31 - 2, 2**32 - 2):
        table, state = run(start)
        assert (int(state.count), int(state.clock)) == (2**31 - 1, (start + 4) % 2**32)
        assert_close(table, run(10**6)[0])


def test_random_bits_keep_changing_after_the_count_stops():
    tx, ones = so.sgd(1e-3), jnp.ones((1, 256), "bfloat16")
    state = tx.init(ones)._replace(count=jnp.int32(2**31 - 1))
    first, state = train(tx, ones, [ones], state)
    assert (train(tx, ones, [ones], state)[0] != first).any()


@pytest.mark.skipif(
    not os.environ.get("SPARSE_OPTAX_HUGE_TESTS"),
    reason="needs 10 GB; set SPARSE_OPTAX_HUGE_TESTS=1",
)
@each_backend
def test_last_row_of_a_table_of_more_than_2_31_elements(backend):
    rows, tx = 2**24 + 3, so.adagrad(0.5, eps=0.0, accumulator_dtype="bfloat16")
    table = jnp.zeros((rows, 128), "bfloat16")
    grad = so.SparseGrad([rows - 1, 5], jnp.full((2, 128), 2.0), rows)
    with on_backend(backend):
        step = jitted_step(tx, donate=True)
        table, state = step(table, tx.init(table), grad)
    for array, value in ((table, -0.5), (state.accumulator, 4)):
        array = np.asarray(array)
        assert (array[[5, -1]] == value).all()
        assert np.count_nonzero(array.view(np.uint16)) == 2 * 128
