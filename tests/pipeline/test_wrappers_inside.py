"""What our stages tell each other passes through any wrapper, which never sees it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_close, assert_same_bits, train


def without_extra_args(tx):
    return optax.GradientTransformation(tx.init, lambda *args: tx.update(*args))


def jitted(tx):
    return optax.GradientTransformation(tx.init, jax.jit(tx.update))


def strict(tx):
    def update(updates, state, params=None, **extra):
        assert not extra
        return tx.update(updates, state, params)

    return optax.GradientTransformationExtraArgs(tx.init, update)


each_wrapper = pytest.mark.parametrize("wrap", [without_extra_args, jitted, strict])


@each_wrapper
def test_frozen_rows_do_not_decay(wrap):
    inner = so.freeze_rows(
        wrap(so.exact.adamw(0.1, weight_decay=1.0)), np.arange(8) == 1
    )
    tx = so.freeze_rows(wrap(so.apply_if_finite(inner, 3)), np.arange(8) == 2)
    run = train(tx, jnp.ones(8), [so.SparseGrad([1, 2], jnp.ones(2), 8)] * 6)
    expected = jnp.full(8, 0.9**6).at[1:3].set(1)
    assert_close(jax.jit(so.exact.current)(*run), expected)
    assert_same_bits(run[0][1:3], jnp.ones(2))


@each_wrapper
def test_a_skipped_step_does_not_release_pending_gradients(wrap):
    tx = so.apply_if_finite(wrap(so.accumulate(so.sgd(1.0), 2, max_ids=1)), 3)
    grads = [so.SparseGrad([i], [x], 2) for i, x in [(0, 1.0), (1, np.nan), (1, 1.0)]]
    assert train(tx, jnp.ones(2), grads)[0].tolist() == [0.5, 0.5]
