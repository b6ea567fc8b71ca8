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
    """Calls `tx.update` and then `optax.apply_updates`. Returns `(params, state)`.

    Under `jit`, the update and its application are one pass over the listed rows, as
    are the same two calls made by hand or by Flax's `TrainState`. Donate `params` and
    `state` to the jitted step, and return them in the order of its arguments.
    Otherwise each step copies the tables.

    Args:
        tx: Any transformation.
        grads: Sparse and dense leaves.
        state: The state of `tx`.
        params: The parameters.
        **extra_args: Passed on to `tx.update`.

    Examples:
        >>> tx = so.sgd(0.5)
        >>> @jax.jit(donate_argnums=(0, 1))
        ... def step(table, state, grad):
        ...     return so.apply_gradients(tx, grad, state, table)
        >>> table, grad = jnp.ones(3), so.SparseGrad([2], [1.0], num_rows=3)
        >>> step(table, tx.init(table), grad)[0].tolist()
        [1.0, 1.0, 0.5]
    """
    updates, state = tx.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state
