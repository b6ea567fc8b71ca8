"""A moving average of the parameters, whose step costs only the batch's rows."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import stages
from sparse_optax._src.engine.optimizer import Stepper
from sparse_optax._src.engine.rule import Identity
from sparse_optax._src.exact import history, pairing
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.optimizer import ExactStep, exact_optimizer
from sparse_optax._src.exact.state import AverageState, ExactState
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.pipeline.combining import masked


def average(
    tx: optax.GradientTransformation,
    decay: optax.ScalarOrSchedule,
    *,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Steps `tx`, and keeps a moving average of the parameters for `averaged`.

    The average starts at the parameters, and is kept in float32 or wider. Each step
    sets it to `optax.incremental_update(params, average, 1 - decay)`, with the new
    parameters. `update` needs `params`.

    Args:
        tx: Any optimizer, lazy or exact. A stock one runs as in `chain`.
        decay: How much of the average each step keeps. A number, or a schedule.
        row_axes: As in `adamw`, for the leaves that no exact optimizer steps.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.average(so.sgd(1.0), 0.5)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=100)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> print(so.exact.averaged(table, state)[:3])
        [-0.75 -0.5   0.  ]
    """
    inner, decay_at = as_stage(tx), hp.as_schedule(decay, "decay", highest=1)
    # Only an exact state can hold an average. So leaves with no exact optimizer get
    # `follower`, an exact optimizer that passes their updates on unchanged.
    passing_on = Stepper("nearest", seed=0, is_direction=True)
    follower = exact_optimizer(lambda _: ExactStep(Identity()), passing_on, row_axes)

    def on_others(inner_state: optax.OptState) -> optax.GradientTransformationExtraArgs:
        taken = state_lib.stepped_paths(inner_state)
        is_other = lambda path, _: path not in taken
        return masked(follower, lambda params: trees.map_by_path(is_other, params))

    def init_fn(params: optax.Params) -> AverageState:
        inner_state = inner.init(params)
        if any(x.average is not None for x in state_lib.find(inner_state)):
            raise ValueError("exact.average: `tx` already keeps an average.")
        others = on_others(inner_state).init(params).inner_state
        state = AverageState(inner_state, others)
        pairing.paired(params, state, "average")
        return state_lib.replaced(lambda x: _with_average(x, params), state)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> stages.Stepped:
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        updates, (others,) = on_others(inner_state).update(
            updates, optax.MaskedState(state.others), params, **extra
        )
        kept = decay_at(state.others.count)
        mix = lambda old: history.averaged(old, kept)
        return updates, state_lib.with_histories(mix, AverageState(inner_state, others))

    return stages.stage(init_fn, update_fn)


def _with_average(state: ExactState, params: optax.Params) -> ExactState:
    own = state_lib.stepped_paths(state)

    def start(path: str, param: jax.Array) -> jax.Array | optax.MaskedNode:
        if path not in own:
            return optax.MaskedNode()
        return jnp.array(param, dtypes.wide_dtype(jnp.result_type(param)), copy=True)

    return state._replace(
        history=history.with_average(state.history),
        average=trees.map_by_path(start, params),
    )
