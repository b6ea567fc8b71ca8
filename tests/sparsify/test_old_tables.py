"""Under `sparsify`, steps that seem to need a table twice do not copy it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import sparse_optax as so
from gradient_checks import assert_close, normal, temporary_bytes
from support import CPU_BACKENDS, on_backend

pytestmark = pytest.mark.in_place
IDS = np.array([[1, 4, 1], [9, 0, 7]], np.int32)
PARAMS = {"table": normal(20_000, 8), "scale": normal(8, seed=1)}


def loss(params, ids):
    return jnp.sin(params["table"][ids].sum(1) * params["scale"]).sum()


def logs_the_old_loss(tx, params, state, factor):
    new = so.apply_gradients(tx, jax.grad(loss)(params, IDS), state, params)
    gain = loss(params, IDS + 1) - loss(new[0], IDS + 1)
    return *new, (loss(params, IDS[::-1] + 2), gain)


def skips_with_where(tx, params, state, factor):
    scaled = DynamicScale().value_and_grad(lambda p: factor * loss(p, IDS))
    _, is_finite, _, grads = scaled(params)
    new = so.apply_gradients(tx, grads, state, params)
    choose = lambda new, old: jnp.where(is_finite, new, old)
    return *jax.tree.map(choose, new, (params, state)), is_finite


def looks_ahead(tx, params, state, factor):
    grads = jax.grad(loss)(params, IDS)
    ahead = jax.tree.map(lambda p, g: p + 0.05 * g, params, grads)
    value, grads = jax.value_and_grad(loss)(ahead, IDS)
    return *so.apply_gradients(tx, grads, state, params), value


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        so.rowwise_adagrad(0.1),
        so.chain(optax.clip_by_global_norm(1.0), so.adagrad(0.1), optax.scale(0.5)),
    ],
    ids=["stock", "ours", "chain"],
)
@pytest.mark.parametrize("form", [logs_the_old_loss, skips_with_where, looks_ahead])
def test_equals_the_dense_step_and_copies_no_table(form, tx, backend):
    step = lambda *args: form(tx, *args)
    with on_backend(backend):
        sparse = jax.jit(so.sparsify(step), donate_argnums=(0, 1))
        assert temporary_bytes(sparse, PARAMS, tx.init(PARAMS), 1.0) < 20_000
        for factor in 1.0, np.inf:
            expected = jax.jit(step)(PARAMS, tx.init(PARAMS), factor)
            assert_close(sparse(PARAMS, tx.init(PARAMS), factor), expected)


TX = so.adagrad(0.1)


def stock_step(params, state, ids):
    return so.apply_gradients(TX, jax.grad(loss)(params, ids), state, params)


def with_our_gradient(params, state, ids):
    return so.apply_gradients(TX, so.grad(loss)(params, ids), state, params)


def in_a_loop(params, state, ids):
    body = lambda run, ids: (stock_step(*run, ids[None]), None)
    return jax.lax.scan(body, (params, state), ids)[0]


def by_hand(params, state, ids):
    return params | {"table": params["table"].at[ids].add(1.0)}, state


@pytest.mark.parametrize(
    "update", [with_our_gradient, jax.jit(stock_step), in_a_loop, by_hand]
)
def test_any_write_waits_for_a_metric_of_the_old_table(update):
    def step(params, state, ids):
        return *update(params, state, ids), params["table"][ids + 1].mean()

    arguments = PARAMS, TX.init(PARAMS), IDS
    sparse = jax.jit(so.sparsify(step), donate_argnums=(0, 1))
    compiled = sparse.lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000
    expected = jax.jit(step)(*arguments)
    assert_close(compiled(*arguments), expected)
