"""Skipping steps whose gradients are not finite."""

from typing import Any

import jax.numpy as jnp
import optax

from sparse_optax._src.engine import leaf_math, stages, together
from sparse_optax._src.engine.hyperparameters import check_range
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.pipeline import gating
from sparse_optax._src.rows import shards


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
        flat = together.coalesced(flat)
        has_fault = lambda grad: jnp.any(~jnp.isfinite(leaf_math.values_of(grad)))
        faults = sum(map(has_fault, flat.grads), jnp.zeros((), jnp.int32))
        is_finite = shards.sum_over_shards(faults, kept_in=state.last_finite) == 0
        in_a_row = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
        total = optax.safe_increment(state.total_notfinite)
        is_open = is_finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = gating.gated_update(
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
