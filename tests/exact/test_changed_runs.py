"""A run that is changed half way is right, or says so, in a jitted step too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_close, assert_same_bits, jitted_step, normal

ROWS = 1000
ADAMW, DENSE = (x.adamw(0.1, weight_decay=0.1) for x in (so.exact, optax))
flush, current = jax.jit(so.exact.flush), jax.jit(so.exact.current)


def start(**shapes):
    params = {"table": (ROWS, 2)} | shapes
    return {k: normal(len(k), *shape) for k, shape in params.items()}


def grads_for(params, seed=0):
    def grad(x):
        if x.shape[:1] != (ROWS,):
            return jnp.ones_like(x)
        return so.SparseGrad([7 * seed + 500, 3], normal(seed, 2, 2), ROWS)

    return jax.tree.map(grad, params)


def run(tx, params, state, steps, is_dense=False):
    for seed in range(steps):
        grads = grads_for(params, seed)
        params, state = jitted_step(tx)(
            params, state, so.to_dense(grads) if is_dense else grads
        )
    return params, state


def trained(tx, params, steps=5, **options):
    return run(tx, params, tx.init(params), steps, **options)


def with_added(tx, params, state, added):
    """A fresh state, with the old leaves copied in."""
    old, params = dict(jax.tree.leaves_with_path(state)), added | params
    return params, jax.tree.map_with_path(old.get, tx.init(params))


def both_with_added(added):
    ours = with_added(ADAMW, *trained(ADAMW, start()), added)
    return ours, with_added(DENSE, *trained(DENSE, start(), is_dense=True), added)


def test_an_added_table_has_missed_nothing():
    ours, dense = both_with_added(start(new=(ROWS, 2)))
    assert_close(current(*ours), dense[0])
    ours = run(ADAMW, *flush(*ours), 3)
    assert_close(current(*ours), run(DENSE, *dense, 3, is_dense=True)[0])


def test_added_dense_leaves_have_missed_nothing():
    ours, dense = both_with_added(start(matrix=(5, 2), row=(1, 2), number=()))
    ours = run(ADAMW, *ours, 3)
    assert_close(current(*ours), run(DENSE, *dense, 3, is_dense=True)[0])


def test_an_added_table_is_not_stepped_before_a_flush():
    (params, state), _ = both_with_added(start(new=(ROWS, 2)))
    ids = {"new": np.arange(100)}
    params, state = so.reset_rows(ADAMW, params, state, ids, {"new": 1.0})
    with pytest.raises(ValueError, match=r"'new'.*fresh state.*flush"):
        ADAMW.update(grads_for(params), state, params)
    stepped = run(ADAMW, params, state, 1)
    assert np.isnan(current(*stepped)["new"][3]).all()
    with pytest.raises(ValueError, match=r"table that was added.*flush"):
        so.exact.current(*stepped)


@functools.cache
def masked(library, decays):
    mask = {"table": decays, "other": not decays}
    return library.adamw(0.1, weight_decay=0.1, mask=mask)


def test_a_new_mask_after_a_flush():
    params = start(other=(ROWS, 2))
    ours = flush(*trained(masked(so.exact, True), params))
    ours = run(masked(so.exact, False), *ours, 5)
    dense = trained(masked(optax, True), params, is_dense=True)
    dense = run(masked(optax, False), *dense, 5, is_dense=True)
    assert_close(current(*ours), dense[0])
    assert_close(flush(*ours)[0], dense[0])


def test_a_new_mask_needs_a_flush():
    ours = trained(masked(so.exact, True), start(other=(ROWS, 2)))
    with pytest.raises(ValueError, match=r"a new `mask`.*flush"):
        so.exact.current(*run(masked(so.exact, False), *ours, 1))


FROZEN = {"table": np.arange(ROWS) >= 900}
FREEZING = so.freeze_rows(ADAMW, FROZEN)


def test_a_thawed_row_has_missed_only_the_steps_since():
    params, state = flush(*trained(FREEZING, start()))
    state = state._replace(frozen={"table": jnp.zeros(ROWS, bool)})
    ends = current(*run(FREEZING, params, state, 2))["table"][900:]
    assert_close(ends, 0.99**2 * start()["table"][900:])


@pytest.mark.parametrize("value", [False, True], ids=["thaw", "freeze"])
def test_rows_freeze_and_thaw_only_after_a_flush(value):
    params, state = trained(FREEZING, start())
    frozen = {"table": jnp.full(ROWS, value)}
    with pytest.raises(ValueError, match=r"'table'.*flush"):
        state._replace(frozen=frozen)
    with pytest.raises(ValueError, match=r"'table'.*flush"):
        optax.tree.set(state, frozen=frozen)
    with pytest.raises(ValueError, match=r"new frozen rows.*flush"):
        so.exact.current(params, jax.jit(lambda x: x._replace(frozen=frozen))(state))
    assert_same_bits(state._replace(frozen=FROZEN), state)


def test_an_eps_that_leaps_needs_a_flush():
    def make(library):
        eps = lambda t: jnp.where(t < 5, 1e-8, 1e-3)
        tx = optax.inject_hyperparams(library.adam)(0.1, eps=eps)
        return so.chain(optax.scale(1e-4), tx)

    tx, dense = make(so.exact), make(optax)
    halfway = trained(tx, start())
    with pytest.raises(ValueError, match=r"`eps` far above.*flush"):
        so.exact.current(*run(tx, *halfway, 3))
    expected = run(dense, *trained(dense, start(), is_dense=True), 3, is_dense=True)
    assert_close(current(*run(tx, *flush(*halfway), 3)), expected[0], 1e-4)
