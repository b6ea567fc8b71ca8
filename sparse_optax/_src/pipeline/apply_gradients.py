"""A whole optimizer step."""

from typing import Any

import optax


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    **extra_args: Any,
) -> tuple[optax.Params, optax.OptState]:
    """`tx.update` then `optax.apply_updates`; returns `(params, state)`.

    Under `jit`, when `tx` ends in an optimizer with a fused kernel, this is one
    pass over the listed rows. So is the same pair of calls written by hand, or
    by Flax's `TrainState`. Donate `params` and `state` to that `jit`, or each
    step copies the tables.

    Args:
        tx: Any transformation.
        grads: Sparse and dense leaves.
        state: The state of `tx`.
        params: The parameters.
        **extra_args: Passed on to `tx.update`.

    Examples:
        >>> tx = so.sgd(0.5)
        >>> step = jax.jit(so.apply_gradients, static_argnums=0, donate_argnums=(2, 3))
        >>> table, grad = jnp.ones(3), so.SparseGrad([2], [1.0], num_rows=3)
        >>> step(tx, grad, tx.init(table), table)[0].tolist()
        [1.0, 1.0, 0.5]
    """
    updates, state = tx.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state
