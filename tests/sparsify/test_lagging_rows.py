"""Under `sparsify`, a loss sees the rows that an exact optimizer has caught up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_optax as so
from gradient_checks import assert_close, normal, temporary_bytes

EXACT, DENSE = (x.adamw(0.1, weight_decay=0.5) for x in (so.exact, optax))
PARAMS = {"table": normal(500, 2), "head": normal(2, seed=1)}
# The second batch has rows that only decay has moved, and the third old momentum too.
BATCHES = np.array([[401, 404], [409, 407], [401, 400], [409, 404]], np.int32)


def loss(params, ids):
    return jnp.sin(params["table"][ids] @ params["head"]).sum()


def update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def plain(tx, params, state, ids):
    value, grads = jax.value_and_grad(loss)(params, ids)
    return *update(tx, grads, state, params), value


def linear_and_scaled_first(tx, params, state, ids):
    doubled = optax.tree.scale(2.0, params)
    value, grads = jax.value_and_grad(lambda p: p["table"][ids].sum())(doubled)
    return *update(tx, grads, state, params), value


def jitted_apart(tx, params, state, ids):
    both = jax.jit(lambda params, state: jax.value_and_grad(loss)(params, ids))
    value, grads = both(params, state)
    return *jax.jit(update, static_argnums=0)(tx, grads, state, params), value


def update_in_a_branch(tx, params, state, ids):
    value, grads = jax.value_and_grad(loss)(params, ids)
    take = lambda: update(tx, grads, state, params)
    return *jax.lax.cond(ids[0] > 0, take, lambda: (params, state)), value


def twice(tx, params, state, ids):
    return plain(tx, *plain(tx, params, state, ids)[:2], ids + 3)


def in_a_while_loop(tx, params, state, ids):
    body = lambda i, run: plain(tx, *run[:2], ids + 3 * i)
    return jax.lax.fori_loop(0, 2 + 0 * ids[0], body, (params, state, 0.0))


def after_a_metric_at_current(tx, params, state, ids):
    metric = loss(so.exact.current(params, state), ids + 3)
    params, state, value = plain(tx, params, state, ids)
    return params, state, (value, metric)


def with_our_gradient(tx, params, state, ids):
    if tx is DENSE:
        return plain(tx, params, state, ids)
    value, grads = so.value_and_grad(loss, opt_state=state)(params, ids)
    return *update(tx, grads, state, params), value


def trained(step, tx):
    def body(run, ids):
        params, state, value = step(*run, ids)
        return (params, state), value

    def run(params):
        end, values = jax.lax.scan(body, (params, tx.init(params)), BATCHES)
        return so.exact.current(*end), values

    return jax.jit(run)(PARAMS)


@pytest.mark.parametrize(
    "form",
    [
        plain,
        linear_and_scaled_first,
        jitted_apart,
        update_in_a_branch,
        twice,
        in_a_while_loop,
        after_a_metric_at_current,
        with_our_gradient,
    ],
)
def test_the_losses_and_the_end_are_those_of_the_dense_run(form):
    actual = trained(so.sparsify(lambda *args: form(EXACT, *args)), EXACT)
    assert_close(actual, trained(lambda *args: form(DENSE, *args), DENSE))


def test_in_nnx():
    def losses(tx, transform):
        model = nnx.Embed(500, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        @transform
        def step(model, optimizer, ids):
            value, grads = nnx.value_and_grad(lambda m: jnp.sin(m(ids)).sum())(model)
            optimizer.update(model, grads)
            return value

        return [step(model, optimizer, ids) for ids in BATCHES]

    assert_close(losses(EXACT, so.nnx.sparsify), losses(DENSE, lambda step: step))


@pytest.mark.in_place
def test_the_step_costs_the_batch():
    params = PARAMS | {"table": jax.ShapeDtypeStruct((10**6, 2), jnp.float32)}
    step = jax.jit(so.sparsify(lambda *x: plain(EXACT, *x)), donate_argnums=(0, 1))
    state = jax.eval_shape(EXACT.init, params)
    assert temporary_bytes(step, params, state, BATCHES[0]) < 10**6


def without_params(params, state):
    updates, state = so.exact.adam(0.1).update(jax.grad(loss)(params, 1), state)
    return optax.apply_updates(params, updates), state


def before_a_reset(params, state):
    grads = jax.grad(loss)(params, 1)
    params, state = so.reset_rows(EXACT, params, state, {"table": [2]}, {"table": 0.0})
    return update(EXACT, grads, state, params)


def beside_current_in_one_call(params, state):
    @jax.jit
    def both(params, state):
        return jax.grad(loss)(params, 1), loss(so.exact.current(params, state), 2)

    grads, metric = both(params, state)
    return update(EXACT, grads, state, params), metric


@pytest.mark.parametrize(
    "step", [without_params, before_a_reset, beside_current_in_one_call]
)
def test_a_loss_that_cannot_be_given_them_is_refused(step):
    with pytest.raises(ValueError, match=r"\(500, 2\), which lag.*exact.current"):
        jax.eval_shape(so.sparsify(step), PARAMS, EXACT.init(PARAMS))
