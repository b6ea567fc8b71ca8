"""Taking a step or skipping it, as `apply_if_finite` and `accumulate` do.

A `cond` or a `where` over the state would copy the tables. Here a skipped step
runs with every id turned into padding, and only state without rows is restored.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.engine import leaf_math, stages, together
from sparse_optax._src.engine.hyperparameters import check_range
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.lazy import row_state
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.rows import shards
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
    """If `is_paused`, keeps exact optimizers and `accumulate` from listing any rows.

    An all-padding gradient is not enough, since both list rows of their own.
    """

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
) -> Stepped:
    """Returns `tx.update(...)` if `is_open`, else no-op updates and the old state."""
    owners = row_state.row_owners(tx, flat, state)

    def gate(grad: Gradient) -> Gradient:
        if isinstance(grad, Entries):
            return grad.only(lambda _: is_open)
        return jnp.where(is_open, grad, 0)

    grads = flat.with_grads(map(gate, flat.grads)).unflatten()
    paused = _paused(state, ~is_open)
    updates, new_state = tx.update(grads, paused, flat.params, **extra)

    # A skipped step lists no rows, so per-row state needs restoring only if a stock
    # stage made its leaf dense.
    steps = flat.tree.flatten_up_to(updates)
    untouched = {path for path, i in owners.items() if is_sparse(steps[i])}

    def kept(path: str, new: jax.Array, old: jax.Array) -> jax.Array:
        return new if path in untouched or new is old else jnp.where(is_open, new, old)

    # Use -0.0, since adding +0.0 would turn a parameter of -0.0 into +0.0.
    silence = lambda u: u if is_sparse(u) else jnp.where(is_open, u, -0.0)
    updates = jax.tree.map(silence, updates, is_leaf=is_sparse)
    return updates, trees.map_by_path(kept, new_state, state)


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradients hold NaN or infinity, like `optax.apply_if_finite`.

    A skipped step leaves the parameters and the state of `inner` bit for bit as
    they were. The values of padding do not count.

    Args:
        inner: The transformation. A stock one runs as in `chain`.
        max_consecutive_errors: After this many skips in a row, steps are taken
            anyway, so that the fault shows.

    Examples:
        >>> table, tx = jnp.ones(2), so.apply_if_finite(so.adagrad(0.1), 5)
        >>> grad = so.SparseGrad([0, 1], [1.0, jnp.nan], num_rows=2)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> table.tolist(), int(state.total_notfinite)
        ([1.0, 1.0], 1)
    """
    check_range("max_consecutive_errors", max_consecutive_errors, ends="[]")
    stage = as_stage(inner)

    def update_fn(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        flat = together.coalesced(flat, unless_split=True)
        each = lambda: list(map(leaf_math.has_fault, flat.grads))
        faults = sum(together.on_a_mesh(each, flat.grads), jnp.zeros((), jnp.int32))
        is_finite = shards.sum_over_shards(faults, kept_in=state.last_finite) == 0
        in_a_row = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
        total = optax.safe_increment(state.total_notfinite)
        is_open = is_finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = gated_update(
            stage, is_open, flat, state.inner_state, extra
        )
        return updates, optax.ApplyIfFiniteState(
            notfinite_count=in_a_row,
            last_finite=is_finite,
            total_notfinite=jnp.where(is_finite, state.total_notfinite, total),
            inner_state=inner_state,
        )

    init_fn = optax.apply_if_finite(stage, max_consecutive_errors).init
    around = lambda tx: apply_if_finite(tx, max_consecutive_errors)
    rebuild = lambda change, state: around(change(inner, state.inner_state))
    return stages.wrapper(stages.flat_stage(init_fn, update_fn), rebuild)
