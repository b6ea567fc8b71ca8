"""Rules, stock stages and whole chains as one pass over the rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sparse_optax as so
from sparse_optax._src.rows.programs.program import ELEMENTWISE
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    assert_close,
    native_calls_in,
    normal,
    on_backend,
)

needs_native = pytest.mark.skipif(so.backend() != "native", reason="no native kernels")
TABLE, GRAD = normal(0, 40, 5), so.SparseGrad([3, 7, 3, -1], normal(1, 4, 5), 40)
CLIP = optax.clip_by_global_norm(1.0)


def native_calls(tx, grad=GRAD, table=TABLE):
    step = jax.jit(functools.partial(so.apply_gradients, tx))
    traced = step.trace(grad, jax.eval_shape(tx.init, table), table)
    return native_calls_in(traced)


def stateless(f):
    return so.lazy(optax.stateless_with_tree_map(f))


ONE_PASS = {
    name: ALL_OPTIMIZERS[name]()
    for name in (
        *("counted_rowwise_adagrad", "smart_decay_adam", "ftrl", "max_row_norm"),
        *("direction", "lazy_adamw", "exact_adamw", "exact_rowwise_adam"),
    )
} | {
    name: so.lazy(getattr(optax, name)(0.1))
    for name in (
        *("adabelief", "adadelta", "adagrad", "adamaxw", "adan", "amsgrad", "lion"),
        *("nadamw", "radam", "rmsprop", "rprop", "sign_sgd", "yogi"),
    )
}


@needs_native
@pytest.mark.parametrize("name", ONE_PASS)
def test_what_is_local_to_a_row_is_one_call_and_a_norm_one_more(name):
    # An exact optimizer also reads the times of two rows, and with a mask writes them.
    times = {
        "exact_adamw": ["gather"],
        "exact_rowwise_adam": ["gather", "gather", "scatter"],
    }.get(name, [])
    for tx, passes in (ONE_PASS[name], 1), (so.chain(CLIP, ONE_PASS[name]), 2):
        assert sorted(native_calls(tx)) == sorted(times + ["step"] * passes)


SCALINGS = {
    "clipped": CLIP,
    "within the norm": optax.clip_by_global_norm(1e3),
    "several": so.chain(
        optax.scale(-3.0), optax.scale_by_schedule(lambda _: 0.5), CLIP
    ),
}


@needs_native
@pytest.mark.parametrize("first", SCALINGS.values(), ids=SCALINGS)
@pytest.mark.parametrize("name", ["adam", "rowwise_adagrad"])
def test_scaling_the_gradient_takes_no_pass_of_its_own(first, name):
    tx = so.chain(first, getattr(so, name)(0.1, eps=1.0))
    # A norm takes a pass, and the stages before it take one together.
    assert native_calls(tx) == ["step"] * (3 if first is SCALINGS["several"] else 2)
    step = functools.partial(so.apply_gradients, tx, GRAD, tx.init(TABLE))
    assert_close(jax.jit(step)(TABLE), step(jnp.asarray(TABLE)))


@pytest.mark.parametrize(
    "f",
    [
        lambda g, p: g * p,
        lambda g, p: g * g,
        lambda g, p: 2 / g,
        lambda g, p: 2 * g + 1,
        lambda g, p: jnp.where(g > 0, g, 3 * g),
        lambda g, p: jnp.where(jnp.sum(g * g) > 1, 0.5, g),
        lambda g, p: g / (1 + jnp.abs(g).sum(1, keepdims=True)),
    ],
)
def test_other_stages_are_not_taken_for_a_scale(f):
    tx = so.chain(stateless(f), so.sgd(0.1))
    step = functools.partial(so.apply_gradients, tx, GRAD, tx.init(TABLE))
    assert_close(jax.jit(step)(TABLE), step(jnp.asarray(TABLE)))


def test_a_scale_that_is_nan_stays_in_the_listed_rows():
    tx = so.chain(CLIP, so.exact.adam(0.1))
    grad = so.SparseGrad([3, 5], np.full((2, 5), np.nan, np.float32), 40)
    table, _ = jax.jit(functools.partial(so.apply_gradients, tx))(
        grad, tx.init(TABLE), TABLE
    )
    assert np.flatnonzero(np.isnan(table).any(1)).tolist() == [3, 5]


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e-3, 7e4, np.inf, -np.inf, np.nan]
as_integers = lambda x, dtype: (x > 0).astype(dtype) * 3 - (x < 1).astype(dtype)
UNARY = "abs cbrt ceil exp exp2 expm1 floor is_finite log log1p logistic neg rsqrt"
BINARY = "add div eq ge gt le lt max min mul ne pow sub"
SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"
ON_FLOATS = {
    **{
        name: lambda a, b, name=name: ELEMENTWISE[name](b)
        for name in f"{UNARY} round sign sqrt square stop_gradient tanh".split()
    },
    **{name: ELEMENTWISE[name] for name in BINARY.split()},
    **{
        name: lambda a, b, name=name: ELEMENTWISE[name](a > 0, b > 0)
        for name in ("and", "or", "xor")
    },
    "not": lambda a, b: ~(a > b),
    "clamp": lambda a, b: lax.clamp(-0.5, a, b),
    "select_n": lambda a, b: jnp.where(a > 0, a, b) * jnp.where(a == b, 2, a),
    "integer_pow": lambda a, b: a**5 + b**-2 + a**0,
    "products": lambda a, b: (a * b + b * b) + (1 + a * 3),
    "to_bool": lambda a, b: b.astype(bool),
    "bfloat16": lambda a, b: lax.max(a.astype("bfloat16"), b.astype("bfloat16")),
    "float16": lambda a, b: b.astype("float16"),
    "rows": lambda a, b: a / jnp.exp(b).sum(1, keepdims=True) - a.sum(1)[:, None],
    "extremes": lambda a, b: a.max(1)[:, None] + jnp.nanmin(b, 1, keepdims=True) * b,
    "take": lambda a, b: (
        a * jnp.arange(2.0).at[(b.sum(1) > 1) * 3].get(mode="clip")[:, None]
    ),
}
ON_INTEGERS = {
    f"{name}_{dtype}": lambda a, b, name=name, dtype=dtype: ELEMENTWISE[name](
        as_integers(a, dtype), as_integers(b, dtype)
    )
    for name in (*set(BINARY.split()) - {"pow"}, "rem", *SHIFTS)
    for dtype in ("int32", "uint32")
}
ON_INTEGERS |= {name: ON_INTEGERS[f"{name}_int32"] for name in ("rem", *SHIFTS)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_operation_on_special_values(backend):
    functions = ON_FLOATS | ON_INTEGERS
    assert set(ELEMENTWISE) <= set(functions)
    a, b = map(jnp.asarray, np.meshgrid(SPECIAL, SPECIAL))
    results = lambda a, b: {k: jnp.float32(f(a, b)) for k, f in functions.items()}
    tx = optax.GradientTransformation(
        lambda table: dict.fromkeys(functions, table),
        lambda grad, state, table: (grad, results(state["add"], table)),
    )
    grad = so.SparseGrad(np.arange(len(a)), jnp.ones_like(a), len(a))
    with on_backend(backend):
        found = jax.jit(so.lazy(tx).update)(grad, tx.init(a), b)[1]
    for name, expected in jax.jit(results)(a, b).items():
        np.testing.assert_allclose(found[name], expected, rtol=2e-6, err_msg=name)
    if backend == "native":
        assert native_calls_in(
            jax.jit(so.lazy(tx).update).trace(grad, tx.init(a), b)
        ) == ["step"]


@needs_native
@pytest.mark.parametrize("row_shape", [(), (1,), (3,), (2, 9), (48,), (1100,)], ids=str)
def test_a_chain_on_many_blocks_equals_its_stages_one_by_one(row_shape):
    stages = (
        CLIP,
        so.scale_by_rowwise_adam(),
        optax.trace(0.5),
        so.sgd(0.1),
        so.max_row_norm(),
    )
    ids = np.random.default_rng(0).integers(-1, 300, 700)
    grad, table = (
        so.SparseGrad(ids, normal(1, 700, *row_shape), 300),
        normal(0, 300, *row_shape),
    )
    tx = so.chain(*stages)
    state = jax.tree.map(lambda x: x + 1, tx.init(table))
    found = jax.jit(functools.partial(so.apply_gradients, tx))(grad, state, table)
    with on_backend("xla"):
        apart = optax.chain(*(so.lazy(so.chain(x)) for x in stages))
        expected = so.apply_gradients(apart, grad, tuple(zip(state)), table)
    assert_close(*map(jax.tree.leaves, (found, expected)))


@pytest.mark.parametrize(
    "f",
    [
        lambda g, p: g[:, ::-1],
        lambda g, p: g * jnp.arange(5.0),
        lambda g, p: g / g.max(),
        lambda g, p: g - g.sum(0),
        lambda g, p: g * jnp.sum(g * p),
        lambda g, p: (g[:, :, None] * p[:, None, :]).sum(1),
        lambda g, p: g.astype("int8") * 1.0,
        lambda g, p: g.astype("int16") * 1.0,
        lambda g, p: lax.round(jnp.floor(g) + 0.5),
        lambda g, p: jnp.sin(g),
        lambda g, p: 2 * g if g.size > 1000 else g,
        lambda g, p: functools.reduce(lambda x, _: 0.99 * x + g, range(400), p),
        lambda g, p: jax.nn.relu(g),
        lambda g, p: g * jnp.ones_like(g).sum(1, keepdims=True),
        lambda g, p: (
            g * jnp.broadcast_to(p.sum(1, keepdims=True), g.shape).sum(1)[:, None]
        ),
        lambda g, p: g * g.reshape(-1, 5, 1).sum(2),
    ],
)
def test_other_work_is_right_too(f):
    grad = so.SparseGrad(np.arange(40), normal(2, 40, 5), 40)
    tx = stateless(f)
    update, _ = jax.jit(tx.update)(grad, tx.init(TABLE), TABLE)
    assert_close(update.to_dense(), f(grad.values, TABLE))


def test_rows_of_two_tables_are_not_taken_for_one():
    swap = so.lazy(optax.stateless(lambda grads, _: [grads[0] + grads[1], grads[0]]))
    grads = [so.SparseGrad(np.arange(40), normal(i, 40, 5), 40) for i in (2, 3)]
    found, _ = jax.jit(swap.update)(grads, optax.EmptyState(), [TABLE, TABLE])
    assert_close(
        so.to_dense(found), [grads[0].values + grads[1].values, grads[0].values]
    )


@pytest.mark.parametrize(
    "stages",
    [
        (optax.scale(0.5), CLIP, so.adam(0.1)),
        (
            stateless(lambda g, _: g / jnp.linalg.norm(g, axis=1, keepdims=True)),
            so.exact.adam(0.1),
        ),
    ],
    ids=["norm_of_a_waiting_update", "swept_rows"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_jitted_chain_equals_the_eager_one(stages, dtype):
    tx, params = so.chain(*stages), optax.tree.cast([TABLE, TABLE, TABLE[:2]], dtype)
    step = lambda grads, params: so.apply_gradients(tx, grads, tx.init(params), params)
    grads = [GRAD, GRAD * 2, TABLE[2:4]]
    assert_close(jax.jit(step)(grads, params), step(grads, params))


def test_a_stock_stage_keeps_its_derivatives():
    def total(rate):
        tx = stateless(lambda g, p: rate * g + lax.stop_gradient(rate * p))
        return tx.update(GRAD * rate, tx.init(TABLE), TABLE)[0].to_dense().sum()

    assert_close(jax.jit(jax.grad(total))(2.0), 4 * GRAD.to_dense().sum())


@pytest.mark.parametrize("gradient", [GRAD, TABLE], ids=["sparse", "dense"])
def test_two_rules_with_as_many_fields_are_not_taken_for_one(gradient):
    dense = so.to_dense(gradient)
    update = lambda tx: so.to_dense(tx.update(gradient, tx.init(TABLE), TABLE)[0])
    with_decay = -(dense + 0.5 * TABLE * dense.any(1, keepdims=True))
    assert_close(update(so.sgd(1.0, weight_decay=0.5)), with_decay)
    assert_close(update(so.max_row_norm(1e3)), dense)
