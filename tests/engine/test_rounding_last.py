"""A 16-bit table is rounded once, after the last stage, however stages are joined."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_same_bits, mixed_grads, mixed_params, train

ONES = np.ones((1, 1024), np.float32)
each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def wrapped(tx, wrap):
    return optax.GradientTransformation(tx.init, wrap(tx.update))


def with_other_params(update):
    return lambda g, state, params: update(g, state, jax.lax.stop_gradient(params))


def without_params(update):
    return lambda g, state, params: update(g, state)


def in_cond(update):
    return lambda *args: jax.lax.cond(args[1].count >= 0, update, update, *args)


def in_scan(update):
    def scanned(grads, state, params):
        body = lambda state, _: update(grads, state, params)[::-1]
        state, stack = jax.lax.scan(body, state, length=1)
        return jax.tree.map(lambda x: x[0], stack), state

    return scanned


def then_scaled(tx):
    return so.chain(tx, optax.scale(1e-2))


SGD = so.sgd(1e-2)
# Each turns a gradient of ones into an update of -1e-4.
SMALL_STEPS = {
    "alone": so.sgd(1e-4),
    "then_stock": then_scaled(SGD),
    "then_round": so.chain(so.sgd(1e-4), so.stochastic_round()),
    "all_stock": so.chain(optax.sgd(1e-4), so.stochastic_round()),
    "dense_before": so.chain(optax.sgd(1e-4, momentum=0.0), so.stochastic_round()),
    "dense_after": so.chain(so.sgd(1e-4), optax.add_noise(1e-12, 0.0, key=0)),
    "lars": so.with_lars(SGD, min_scale=1e-2, max_scale=1e-2),
    "nested": then_scaled(
        so.apply_if_finite(so.masked(so.chain(so.sgd(0.1), optax.scale(0.1)), True), 1)
    ),
    "injected": then_scaled(
        optax.inject_hyperparams(so.sgd, hyperparam_dtype=jnp.float32)(1e-2)
    ),
    **{
        wrap.__name__: then_scaled(wrapped(SGD, wrap))
        for wrap in (with_other_params, without_params, jax.jit, in_cond, in_scan)
    },
}


def assert_steps_add_up(step, tx, tables):
    run = jax.lax.scan(
        lambda run, _: (step(*run), None), (tables, tx.init(tables)), length=1000
    )[0]
    for before, after in zip(tables, run[0], strict=True):
        assert after.dtype == before.dtype
        assert abs(np.float32(after).mean() - 0.9) < 0.003


def assert_given_steps_add_up(tx, kinds, dtype):
    ones = jnp.asarray(ONES, dtype)
    grads = [ones if kind == "dense" else so.SparseGrad([0], ones, 1) for kind in kinds]
    step = lambda tables, state: so.apply_gradients(tx, grads, state, tables)
    assert_steps_add_up(step, tx, [ones] * len(kinds))


@each_half
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_steps_below_the_resolution_add_up(name, dtype):
    assert_given_steps_add_up(SMALL_STEPS[name], ["sparse", "dense"], dtype)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(SGD, so.lazy(optax.scale(1e-2))),
        optax.chain(wrapped(so.chain(SGD), jax.jit), so.lazy(optax.scale(1e-2))),
        wrapped(so.sgd(1e-4), without_params),
    ],
)
def test_a_sparse_update_is_rounded_by_the_sum_that_takes_it(tx):
    assert_given_steps_add_up(tx, ["sparse"], "bfloat16")


@pytest.mark.parametrize(
    "tx",
    [
        then_scaled(optax.flatten(SGD)),
        then_scaled(optax.apply_if_finite(SGD, 1)),
        then_scaled(optax.MultiSteps(SGD, 1)),
        optax.MultiSteps(so.sgd(1e-4), 1),
        then_scaled(
            optax.GradientTransformation(jax.vmap(SGD.init), jax.vmap(SGD.update))
        ),
    ],
)
def test_stock_wrappers_around_ours_on_dense_leaves(tx):
    assert_given_steps_add_up(tx, ["dense", "dense"], "bfloat16")


def clipping_in_float32(tables, updates):
    return [
        jnp.clip(table.astype("float32") + update, -5, 5).astype(table.dtype)
        for table, update in zip(tables, updates, strict=True)
    ]


@pytest.mark.parametrize(
    "apply",
    [
        lambda t, u: (t.astype("float32") + u).astype(t.dtype),
        lambda t, u: (t + u.to_dense()).astype(t.dtype),
        lambda t, u: t.at[u.indices].add(u.values.astype(t.dtype)),
        lambda t, u: t + so.SparseGrad(u.indices, u.coalesce().values, u.num_rows),
    ],
)
def test_an_update_applied_by_hand_gives_the_same_table(apply):
    tx, table = so.sgd(1e-3), jnp.asarray(ONES, "bfloat16")
    update = jax.jit(tx.update)(so.SparseGrad([0], ONES, 1), tx.init(table), table)[0]
    assert (table + update != table).any()
    assert_same_bits(apply(table, update), table + update)
    assert_same_bits(table + pickle.loads(pickle.dumps(update)), table + update)


def test_an_update_that_a_sparsified_step_returns_is_rounded():
    def updates(tables):
        grads = jax.grad(lambda ts: ts[0][np.array([0])].sum() + ts[1].sum())(tables)
        return tx.update(grads, tx.init(tables), tables)[0]

    tx, tables = so.sgd(1e-3), [jnp.ones((n, 4096), "bfloat16") for n in (2, 1)]
    for table in optax.apply_updates(tables, so.sparsify(updates)(tables)):
        assert abs(np.float32(table[0]).mean() - 0.999) < 1e-4


def test_a_flattened_optimizer_does_not_stall_the_leaves_of_another():
    nearest = optax.flatten(so.sgd(1.0, rounding="nearest"))
    tx = so.partition({0: so.sgd(1e-3), 1: nearest}, [0, 1])
    ones = [jnp.asarray(ONES, "bfloat16")] * 2
    assert abs(np.float32(train(tx, ones, [ones])[0][0]).mean() - 0.999) < 2e-4


def test_an_infinite_parameter_stays_infinite():
    bias = jnp.array([-np.inf, 1], "bfloat16")
    assert train(so.sgd(0.5), bias, [jnp.array([0.0, 1])])[0].tolist() == [-np.inf, 0.5]


def test_a_wrapper_that_resets_our_state():
    def resetting(update):
        def reset(g, state, params):
            state = jax.lax.cond(state.count > 9, SGD.init, lambda _: state, params)
            return update(g, state, params)

        return reset

    tx = then_scaled(wrapped(SGD, resetting))
    ones = jnp.asarray(ONES, "bfloat16")
    assert (train(tx, ones, [so.SparseGrad([0], ones, 1)])[0] < 1).any()
    with pytest.raises(TypeError, match=r"around sparse_optax.chain"):
        train(tx, ones, [ones])


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize(
    ("tx", "apply"),
    [
        (so.sgd(1e-4), eqx.apply_updates),
        (so.sgd(1e-4), clipping_in_float32),
        (optax.chain(SGD, optax.clip(1.0), optax.scale(1e-2)), optax.apply_updates),
        (optax.chain(so.sgd(1e-4), optax.trace(0.0)), optax.apply_updates),
        (optax.apply_if_finite(so.sgd(1e-4), 1), optax.apply_updates),
        (optax.MultiSteps(so.sgd(1e-4), 1), optax.apply_updates),
    ],
)
def test_steps_add_up_under_sparsify(tx, apply):
    @so.sparsify
    def step(tables, state):
        grads = jax.grad(lambda ts: ts[0][np.array([0, 1])].sum() + ts[1].sum())(tables)
        updates, state = tx.update(grads, state, tables)
        return apply(tables, updates), state

    assert_steps_add_up(step, tx, [jnp.ones((n, 1024), "bfloat16") for n in (2, 1)])


@each_half
def test_nearest_rounding_stalls(dtype):
    tx, ones = then_scaled(so.sgd(1e-2, rounding="nearest")), jnp.asarray(ONES, dtype)
    grads = [so.SparseGrad([0], ones, 1), ones]
    assert_same_bits(train(tx, [ones, ones], [grads] * 9)[0], [ones, ones])


@pytest.mark.optimized
def test_a_later_stage_does_not_change_the_bits():
    params, grads = mixed_params("bfloat16"), [mixed_grads(0), mixed_grads(1)]
    alone = train(so.adam(0.01, seed=3), params, grads)[0]
    chained = train(so.chain(so.adam(0.01, seed=3), optax.identity()), params, grads)[0]
    assert_same_bits(chained, alone)
    reseeded = train(so.adam(0.01, seed=4), params, grads)[0]
    assert (reseeded["table"] != alone["table"]).any()


def test_lazy_refuses_to_hide_a_table_from_our_optimizer():
    table, grad = jnp.ones(2, "bfloat16"), so.SparseGrad([0], [1.0], 2)
    with pytest.raises(ValueError, match=r"cannot round it.*sparse_optax.chain"):
        train(so.lazy(optax.chain(optax.clip(1.0), so.sgd(0.1))), table, [grad])
