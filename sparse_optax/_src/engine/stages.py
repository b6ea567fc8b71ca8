"""The base of all our transformations.

A stage is an optax transformation whose `update` also checks its input, rounds 16-bit
leaves last, and lets `sparsify` step in. Only the outermost stage has to do those
things, so a chain calls its queueing stages directly, on leaves that are already flat.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.interception import interceptor
from sparse_optax._src.engine import leaves, round_last
from sparse_optax._src.engine import queue as queue_lib
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.sparse import sparse_grad

Init = Callable[[optax.Params], optax.OptState]
Stepped = tuple[optax.Updates, optax.OptState]


class TreeUpdate(Protocol):
    """An `update` on trees, as optax has it."""

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> Stepped: ...


class QueueingUpdate(Protocol):
    """An `update` on flat leaves, which may leave sparse ones to `queue`."""

    def __call__(
        self, queue: Queue, flat: Leaves, state: optax.OptState, /, **extra: Any
    ) -> tuple[Leaves, optax.OptState]: ...


class Stage(optax.GradientTransformationExtraArgs):
    """A transformation that understands `SparseGrad` leaves."""

    __slots__ = ()


class WholeOptimizer(Stage):
    """A stage whose update has its rate and its sign, unlike a direction."""

    __slots__ = ()


# `change(part, its state)` gives what is to take the place of a wrapper's part.
Change = Callable[
    [optax.GradientTransformation, optax.OptState], optax.GradientTransformation
]
Rebuild = Callable[[Change, optax.OptState], optax.GradientTransformation]


@dataclasses.dataclass(eq=False, repr=False)
class _Update:
    """The `update` of a stage. See the functions below for its fields."""

    on_trees: TreeUpdate
    takes_final: bool
    on_leaves: QueueingUpdate | None = None
    rebuild: Rebuild | None = None

    __name__ = "update"  # for JAX's messages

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
        run = functools.partial(
            round_last.around, functools.partial(self.on_trees, **extra)
        )
        intercept = interceptor.value
        if intercept is None:
            return run(updates, state, params)
        with interceptor(None):
            return intercept(
                functools.partial(run, hands_over=True), updates, state, params
            )


def stage(
    init: Init,
    update: TreeUpdate,
    kind: type[Stage] = Stage,
    *,
    takes_final: bool = False,
) -> Stage:
    """Makes a transformation of `update`.

    It refuses the final update of an exact optimizer, unless `takes_final` promises
    that `update` does not change it.
    """
    return kind(init, _Update(update, takes_final))


def queueing_stage(
    init: Init,
    update: QueueingUpdate,
    kind: type[Stage] = Stage,
    *,
    takes_final: bool = False,
) -> Stage:
    """A `stage` that can share a pass over the rows with its neighbours in a chain."""

    def on_trees(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> Stepped:
        queue = Queue()
        flat, state = update(queue, leaves.flatten(updates, params), state, **extra)
        return finished(queue, flat, state)

    return kind(init, _Update(on_trees, takes_final, update))


def finished(queue: Queue, flat: Leaves, state: optax.OptState) -> Stepped:
    """Runs the queue, and gives the updates and the state as optax returns them."""
    return queue.run(flat, may_be_last()).unflatten(), queue_lib.filled_in(state)


def update_in_turn(
    tx: Stage,
    queue: Queue,
    flat: Leaves,
    state: optax.OptState,
    extra: Mapping[str, Any],
) -> tuple[Leaves, optax.OptState]:
    """`tx.update`, after the parts in `queue`. If it can, `tx` only joins them."""
    update = tx.update
    if not (isinstance(update, _Update) and update.on_leaves):
        updates, state = update(
            queue.run(flat).unflatten(), state, flat.params, **extra
        )
        return flat.replaced_by(updates), state
    for leaf in flat:
        if leaf.is_sparse and not update.takes_final:
            leaf.grad.check_may_change(leaf.where)
    return update.on_leaves(queue, flat, state, **extra)


def wrapper(result: Stage, rebuild: Rebuild) -> Stage:
    """`result`, of which `rebuild(change, state)` makes another with changed parts.

    It may change only those parts whose updates it passes on as they are.
    """
    result.update.rebuild = rebuild
    return result


def rebuilt(
    tx: optax.GradientTransformation, change: Change, state: optax.OptState
) -> optax.GradientTransformation:
    """`tx` with changed parts, if it is a `wrapper`."""
    rebuild = (
        isinstance(tx.update, _Update) and isinstance(tx, Stage) and tx.update.rebuild
    )
    return rebuild(change, state) if rebuild else tx


# Unlike a context variable of Python's, this also keys the caches of `jax.jit`.
is_outlining = jax.make_user_context(False)


def outline(tx: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    """The shapes of the state of `tx`, with what a true state does not show.

    A stock wrapper hides the stages inside it, and only `init` reaches them. So while
    `is_outlining` is set, `lazy` and `accumulate` describe themselves in their states.
    """
    with is_outlining(True):
        return jax.eval_shape(lambda params: tx.init(params), params)


_is_followed = contextvars.ContextVar("sparse_optax_is_followed", default=False)


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Tells the stages inside that their updates will be changed.

    This only saves work: they then do not write an updated table that nobody reads.
    JAX would drop it anyway, except in a `while_loop` before JAX 0.12.
    """
    token = _is_followed.set(True)
    try:
        yield
    finally:
        _is_followed.reset(token)


def may_be_last() -> bool:
    return not _is_followed.get()
