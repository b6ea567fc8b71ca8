"""Taking a step or not, with no table-sized work either way.

A `cond` or a `where` over the state would copy the tables. Here a skipped step
runs with every id turned into padding, and only the small state is put back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import sparse_grad
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine import leaves, states
from sparse_optax._src.pipeline import row_state
from sparse_optax._src.rows import flags
from sparse_optax._src.sparse_grad import is_sparse


@states.register
class AccumulateState(NamedTuple):
    """State of `accumulate`.

    Attributes:
        mini_step: Micro-batches held, from 0 to `every_k - 1`.
        gradient_step: Steps that the inner transformation has taken.
        indices: For a sparse leaf, `max_ids` ids for each micro-batch; else None.
        values: Their rows, or a dense leaf's sum, divided by `every_k`.
        inner_state: The state of the inner transformation.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    indices: Any
    values: optax.Updates
    inner_state: optax.OptState


def _paused(state: Any, is_paused: jax.Array) -> Any:
    """Padding does not stop the stages that list rows of their own, so this does."""

    def not_full(own: AccumulateState) -> AccumulateState:
        return own._replace(mini_step=jnp.where(is_paused, -1, own.mini_step))

    state = exact_state.paused(state, is_paused)
    return flags.mapped(not_full, AccumulateState, state)


def gated_update(
    tx: optax.GradientTransformationExtraArgs,
    is_open: jax.Array,
    grads: Any,
    state: Any,
    params: Any,
    extra: dict[str, Any],
) -> tuple[Any, Any]:
    """`tx.update` if `is_open`; else updates that change nothing, and `state`."""
    flat, tree = leaves.flatten(grads, params)
    owners = row_state.row_owners(tx, flat, tree, state)

    def gate(grad: Any) -> Any:
        if not is_sparse(grad):
            return jnp.where(is_open, grad, 0)
        listed = sparse_grad.entries(grad)
        ids = jnp.where(is_open, listed.ids, -1)
        gated = listed.replaced(ids, listed.values)
        if listed.known.unique:
            gated = gated.with_values(gated.values)
        return sparse_grad.from_entries(gated)

    grads = tree.unflatten(gate(leaf.grad) for leaf in flat)
    updates, new_state = tx.update(grads, _paused(state, ~is_open), params, **extra)

    # Padding has not protected a leaf that a stock stage stepped whole.
    steps = tree.flatten_up_to(updates)
    untouched = {path for path, i in owners.items() if is_sparse(steps[i])}

    def kept(path: tuple, new: Any, old: Any) -> Any:
        return new if path in untouched or new is old else jnp.where(is_open, new, old)

    # Adding -0.0 leaves every bit of a parameter, its sign at zero included.
    silence = lambda u: u if is_sparse(u) else jnp.where(is_open, u, -0.0)
    return (
        jax.tree.map(silence, updates, is_leaf=is_sparse),
        jax.tree.map_with_path(kept, new_state, state),
    )
