"""Taking a step or not, with no table-sized work either way.

A `cond` or a `where` over the state would copy the tables. Here a skipped step
runs with every id turned into padding, and only state without rows is restored.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.engine import stages
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.lazy import row_state
from sparse_optax._src.sparse.entries import Entries
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import flags, states


@states.register()
class AccumulateState(NamedTuple):
    """State of `accumulate`.

    Attributes:
        mini_step: How many micro-batches are held, from 0 to `every_k - 1`.
        gradient_step: Steps that the inner transformation has taken.
        indices: For a sparse leaf, `max_ids` ids for each micro-batch; else None.
        values: The rows for `indices`, or a dense leaf's sum, divided by `every_k`.
        inner_state: The state of the inner transformation.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    indices: optax.Updates
    values: optax.Updates
    inner_state: optax.OptState


def _paused(state: optax.OptState, is_paused: jax.Array) -> optax.OptState:
    """Pauses exact optimizers and `accumulate`, which move rows even if ids are -1."""

    def not_full(own: AccumulateState) -> AccumulateState:
        return own._replace(mini_step=jnp.where(is_paused, -1, own.mini_step))

    state = exact_state.paused(state, is_paused)
    return flags.mapped(not_full, AccumulateState, state)


def gated_update(
    tx: optax.GradientTransformationExtraArgs,
    is_open: jax.Array,
    flat: Leaves,
    state: optax.OptState,
    extra: Mapping[str, Any],
) -> stages.Stepped:
    """Returns `tx.update(...)` if `is_open`, else no-op updates and the old state."""
    owners = row_state.row_owners(tx, flat, state)

    def gate(grad: Gradient) -> Gradient:
        if not isinstance(grad, Entries):
            return jnp.where(is_open, grad, 0)
        gated = grad.replaced(jnp.where(is_open, grad.ids, -1), grad.values)
        return gated.with_values(gated.values) if grad.known.unique else gated

    grads = flat.with_grads(map(gate, flat.grads)).unflatten()
    paused = _paused(state, ~is_open)
    updates, new_state = tx.update(grads, paused, flat.params, **extra)

    # Padding left per-row state unchanged, unless a stock stage made the leaf dense.
    steps = flat.tree.flatten_up_to(updates)
    untouched = {path for path, i in owners.items() if is_sparse(steps[i])}

    def kept(path: str, new: jax.Array, old: jax.Array) -> jax.Array:
        return new if path in untouched or new is old else jnp.where(is_open, new, old)

    # Use -0.0, since adding +0.0 would turn a parameter of -0.0 into +0.0.
    silence = lambda u: u if is_sparse(u) else jnp.where(is_open, u, -0.0)
    updates = jax.tree.map(silence, updates, is_leaf=is_sparse)
    return updates, trees.map_by_path(kept, new_state, state)
