"""`assert_in_place` passes good steps, and names what is wrong with bad ones."""

import jax
import jax.numpy as jnp
import optax
import pytest

import sparse_optax as so
from support import CPU_BACKENDS, jitted_step, on_backend

pytestmark = pytest.mark.optimized
TX = so.rowwise_adagrad(0.1)
PARAMS = {"table": jnp.ones((5000, 8)), "head": jnp.ones((8, 3))}
ARGUMENTS = PARAMS, TX.init(PARAMS), jnp.arange(16)


def loss(params, ids):
    return jnp.sum((params["table"][ids] @ params["head"]) ** 2)


def good(params, state, ids):
    return so.apply_gradients(TX, so.grad(loss)(params, ids), state, params)


def test_passes_a_donated_sparse_step_and_runs_nothing():
    so.assert_in_place(jax.jit(good, donate_argnums=(0, 1)), *ARGUMENTS)
    assert not PARAMS["table"].is_deleted()


@pytest.mark.parametrize("tx", [TX, so.with_lars(TX), so.chain(TX, optax.scale(0.5))])
def test_passes_steps_inside_loops(tx):
    def many(params, state, ids):
        def step(carry):
            return so.apply_gradients(tx, so.grad(loss)(carry[0], ids), *carry[::-1])

        carry = jax.lax.scan(lambda c, _: (step(c), None), (params, state), length=3)[0]
        return jax.lax.fori_loop(0, ids[3], lambda _, c: step(c), carry)

    step = jax.jit(many, donate_argnums=(0, 1))
    so.assert_in_place(step, PARAMS, tx.init(PARAMS), ARGUMENTS[2])


def dense_gradient(params, state, ids):
    return so.apply_gradients(TX, jax.grad(loss)(params, ids), state, params)


def dense_decay(params, state, ids):
    params, state = good(params, state, ids)
    return jax.tree.map(lambda x: 0.99 * x, params), state


def keeps_the_old_table(params, state, ids):
    return good(params, state, ids), params["table"]


@pytest.mark.parametrize(
    ("step", "donated", "words"),
    [
        (good, 1, r"args\[0\]\['table'\].*not donated.*donate_argnums"),
        (good, 0, r"args\[1\].accumulator\['table'\].*not donated"),
        (dense_gradient, (0, 1), r"\['table'\].*writes an array of its size.*\.grad"),
        (dense_decay, (0, 1), r"\['table'\].*`multiply`"),
        (keeps_the_old_table, (0, 1), r"\['table'\].*old value is still needed"),
        (lambda params, *_: params["head"] + 1, (), "found no table"),
    ],
)
def test_names_the_cause(step, donated, words):
    with pytest.raises(AssertionError, match=words):
        so.assert_in_place(jax.jit(step, donate_argnums=donated), *ARGUMENTS)


def test_takes_static_and_keyword_arguments():
    step = lambda name, params, state, *, ids: good(params, state, ids)
    step = jax.jit(step, static_argnums=0, donate_argnums=(1, 2))
    so.assert_in_place(step, "train", *ARGUMENTS[:2], ids=ARGUMENTS[2])


def test_needs_a_jitted_function():
    with pytest.raises(TypeError, match=r"jax.jit"):
        so.assert_in_place(good, *ARGUMENTS)


def test_results_in_another_order_than_the_arguments():
    tx, table = so.adagrad(0.1), jnp.zeros((1000, 8))
    grad = so.SparseGrad([1], jnp.ones((1, 8)), 1000)
    step = jax.jit(lambda *a: so.apply_gradients(tx, grad, *a), donate_argnums=(0, 1))
    with pytest.raises(AssertionError, match="order in which the step takes them"):
        so.assert_in_place(step, tx.init(table), table)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_state_that_is_overwritten_without_regard_to_its_old_value(backend):
    tx, table = so.lazy(optax.optimistic_gradient_descent(0.1)), jnp.zeros((1000, 8))
    grad = so.SparseGrad([1, 5], jnp.ones((2, 8)), 1000)
    with on_backend(backend):
        so.assert_in_place(jitted_step(tx, donate=True), table, tx.init(table), grad)
