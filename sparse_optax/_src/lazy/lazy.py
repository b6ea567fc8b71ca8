"""Running stock optax transformations on sparse gradients."""

from typing import Any, NamedTuple

import optax

from sparse_optax._src.engine import stages
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.lazy.stock_stage import stock_stage
from sparse_optax._src.sparse.entries import Context
from sparse_optax._src.state import states


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes a stock optax transformation leave the rows that a batch skips as they are.

    It sums repeated ids, gathers the listed rows of the parameters and of the state,
    calls `tx`, and writes the state back. `tx` gets dense leaves whole, and 16-bit
    arrays as float32. A statistic such as a norm covers only a sparse leaf's listed
    rows. The state is that of `tx`.

    If `tx` picks out or mixes rows, it runs on the whole table instead, with a
    `DenseGradientWarning`, and the listed rows of its results are kept.

    Args:
        tx: The transformation. If it is a pipeline of ours, its stock stages turn lazy.

    Raises:
        ValueError: From `update`, if `tx` keeps state that cannot be split by row, or
            holds gradients back for later steps. The message names an alternative.

    Examples:
        >>> table, tx = jnp.ones(3), so.lazy(optax.adamw(0.1, weight_decay=1.0))
        >>> grad = so.SparseGrad([1], [4.0], num_rows=3)
        >>> print(so.apply_gradients(tx, grad, tx.init(table), table)[0].round(3))
        [1.  0.8 1. ]
    """
    inner = tx if isinstance(tx, stages.Stage) else stock_stage(tx, unless_ours=False)

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **extra: Any
    ) -> tuple[Leaves, optax.OptState]:
        given = flat.contexts
        flat = flat.with_contexts(dict.fromkeys(given, Context.LAZY))
        flat, state = stages.update_in_turn(inner, queue, flat, state, extra)
        return flat.with_contexts(given), state

    def init_fn(params: optax.Params) -> optax.OptState:
        state = inner.init(params)
        return _InsideLazy(params, state) if stages.is_outlining.value else state

    return stages.queueing_stage(init_fn, update_fn, type(inner), takes_final=True)


@states.register(is_lazy=True)
class _InsideLazy(NamedTuple):
    """Wraps the state in `stages.outline`, to show that `lazy` steps `params`."""

    params: optax.Params
    inner_state: optax.OptState


def as_stage(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    return tx if isinstance(tx, stages.Stage) else stock_stage(tx, unless_ours=True)
