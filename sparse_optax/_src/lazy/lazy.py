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

    It sums repeats, gathers the listed rows of the parameters and of the state, calls
    `tx`, and writes the state back. Dense leaves pass whole. A statistic of a whole
    leaf sees its listed rows. The state is that of `tx`, which sees 16-bit arrays as
    float32.

    If `tx` picks out or mixes rows, it runs on the whole table instead, with a
    `DenseGradientWarning`, and the listed rows of its results are kept.

    Args:
        tx: The transformation. In a pipeline of ours, every stock stage becomes lazy.

    Raises:
        ValueError: From `update`, if the state of `tx` does not follow the rows, or
            would lose gradients. The message names what to use instead.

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
    """Makes `lazy` show as a lazy optimizer in `stages.outline`."""

    params: optax.Params
    inner_state: optax.OptState


def as_stage(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx` as a stage. A stock one is lazy only for leaves whose `Context` says so."""
    return tx if isinstance(tx, stages.Stage) else stock_stage(tx, unless_ours=True)
