"""The base of all our transformations.

Besides its own work, a stage's `update` checks its input, rounds 16-bit leaves, and
lets `sparsify` intercept the call. That is needed only in the outermost stage, so a
chain bypasses it and calls each `queueing_stage` directly, with flattened `Leaves`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, TypeAlias

import jax
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.interception import interceptor
from sparse_optax._src.engine import leaves, round_last
from sparse_optax._src.engine import queue as queue_lib
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.round_last import Stepped
from sparse_optax._src.sparse import sparse_grad

Init = Callable[[optax.Params], optax.OptState]
# `TreeUpdate` is optax's own signature. `FlatUpdate` gets the gradients and parameters
# as `Leaves`. `QueueingUpdate` also returns `Leaves`, and may defer the steps of sparse
# leaves to the queue. All three take optax's extra keyword arguments.
TreeUpdate = Callable[
    Concatenate[optax.Updates, optax.OptState, optax.Params | None, ...], Stepped
]
FlatUpdate = Callable[Concatenate[Leaves, optax.OptState, ...], Stepped]
QueueingUpdate = Callable[
    Concatenate[Queue, Leaves, optax.OptState, ...], tuple[Leaves, optax.OptState]
]


class Stage(optax.GradientTransformationExtraArgs):
    """A transformation that understands `SparseGrad` leaves."""

    __slots__ = ()


class WholeOptimizer(Stage):
    """A stage whose update is ready to add: it has the learning rate and the sign."""

    __slots__ = ()


Transformation: TypeAlias = optax.GradientTransformation
# Takes the transformation inside a wrapper, and its state. Returns a transformation.
Change = Callable[[Transformation, optax.OptState], Transformation]
Rebuild = Callable[[Change, optax.OptState], Transformation]


@dataclasses.dataclass(eq=False, repr=False)
class _Update:
    """A stage's `update` function, as an object so that it can carry attributes."""

    on_trees: TreeUpdate
    takes_final: bool
    on_leaves: QueueingUpdate | None = None
    rebuild: Rebuild | None = None

    def __post_init__(self) -> None:
        self.__name__ = self.__qualname__ = "update"  # to look like a function

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra: Any,
    ) -> Stepped:
        if not self.takes_final:
            for path, x in trees.by_path(updates, sparse_grad.is_sparse).items():
                sparse_grad.check_may_change(x, leaves.describe(path))
        update = functools.partial(self.on_trees, **extra)
        if (intercept := interceptor.value) is None:
            return round_last.around(update, updates, state, params)
        run = functools.partial(round_last.around, update, hands_over=True)
        with interceptor(None):
            return intercept(run, updates, state, params)


def stage(init: Init, update: TreeUpdate, *, takes_final: bool = False) -> Stage:
    """Makes a stage from `init` and `update`.

    The stage raises if given an exact optimizer's update, which is *final*: it must be
    applied unchanged. Set `takes_final` if `update` never changes a final update.
    """
    return Stage(init, _Update(update, takes_final))


def flat_stage(init: Init, update: FlatUpdate, kind: type[Stage] = Stage) -> Stage:
    """Makes a stage whose `update` gets the gradients and parameters as `Leaves`."""
    return kind(init, _Update(_flattening(update), takes_final=False))


def queueing_stage(
    init: Init,
    update: QueueingUpdate,
    kind: type[Stage] = Stage,
    *,
    takes_final: bool = False,
) -> Stage:
    """Makes a stage that can share one pass over the rows with others in a chain."""

    def alone(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        queue = Queue()
        return finished(queue, *update(queue, flat, state, **extra))

    return kind(init, _Update(_flattening(alone), takes_final, update))


def _flattening(update: FlatUpdate) -> TreeUpdate:
    return lambda updates, state, params, /, **extra: update(
        leaves.flatten(updates, params), state, **extra
    )


def finished(queue: Queue, flat: Leaves, state: optax.OptState) -> Stepped:
    """Runs the queued steps, and returns `(updates, state)` as plain optax trees."""
    updates = queue.run(flat, is_last=not _is_followed.get()).unflatten()
    return updates, queue_lib.filled_in(state)


def update_in_turn(
    tx: Stage,
    queue: Queue,
    flat: Leaves,
    state: optax.OptState,
    extra: Mapping[str, Any],
) -> tuple[Leaves, optax.OptState]:
    """Calls one stage of a chain. Runs `queue` first if `tx` needs real updates."""
    update = tx.update
    if not (isinstance(update, _Update) and update.on_leaves):
        updates = queue.run(flat).unflatten()
        updates, state = update(updates, state, flat.params, **extra)
        return flat.replaced_by(updates), state
    if flat.misfit:
        raise flat.misfit
    for leaf in flat:
        if leaf.is_sparse and not update.takes_final:
            leaf.grad.check_may_change(leaf.where)
    return update.on_leaves(queue, flat, state, **extra)


def wrapper(result: Stage, rebuild: Rebuild) -> Stage:
    """Marks `result` as a wrapper, so `rebuilt` can replace its inner transformations.

    `rebuild(change, state)` must return a new wrapper. It may apply `change` only to
    inner transformations whose updates the wrapper passes on unchanged.
    """
    result.update.rebuild = rebuild
    return result


def rebuilt(
    tx: Transformation, change: Change, state: optax.OptState
) -> Transformation:
    """Returns `tx`, with `change` applied to its inner stages if it is a `wrapper`."""
    if isinstance(tx.update, _Update) and isinstance(tx, Stage) and tx.update.rebuild:
        return tx.update.rebuild(change, state)
    return tx


# True inside `outline`. Unlike a `ContextVar`, it is part of `jax.jit`'s cache key.
is_outlining = jax.make_user_context(False)


def outline(tx: Transformation, params: optax.Params) -> optax.OptState:
    """Returns the shapes of `tx.init(params)`, with marks for `lazy` and `accumulate`.

    A stock wrapper hides the stages inside it, but their states show. So in this call,
    `lazy` wraps its state in `_InsideLazy`, and `accumulate` records its `every_k`.
    """
    with is_outlining(True):
        return jax.eval_shape(lambda params: tx.init(params), params)


_is_followed = contextvars.ContextVar("sparse_optax_is_followed", default=False)


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Tells the stages called in this block that a later stage changes their updates.

    The stages then do not precompute `table + update`, which nobody would read. JAX
    usually drops that unused work itself, but not in a `while_loop` before JAX 0.12.
    """
    token = _is_followed.set(True)
    try:
        yield
    finally:
        _is_followed.reset(token)
