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
from typing import Any, Protocol, TypeAlias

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


class FlatUpdate(Protocol):
    """An `update` that takes flat leaves, and gives a tree."""

    def __call__(
        self, flat: Leaves, state: optax.OptState, /, **extra: Any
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
    """A stage whose update is ready to add: it has the learning rate and the sign."""

    __slots__ = ()


Transformation: TypeAlias = optax.GradientTransformation
# `change(inner, its state)` gives what is to replace a transformation inside a wrapper.
Change = Callable[[Transformation, optax.OptState], Transformation]
Rebuild = Callable[[Change, optax.OptState], Transformation]


@dataclasses.dataclass(eq=False, repr=False)
class _Update:
    """The `update` of a stage. `stage`, `queueing_stage` and `wrapper` fill it."""

    on_trees: TreeUpdate
    takes_final: bool
    on_leaves: QueueingUpdate | None = None
    rebuild: Rebuild | None = None

    def __post_init__(self) -> None:
        self.__name__ = self.__qualname__ = "update"  # as a function has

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


def flat_stage(init: Init, update: FlatUpdate, kind: type[Stage] = Stage) -> Stage:
    """A `stage` whose `update` gets the gradients and parameters as flat leaves."""
    return stage(init, _flattening(update), kind)


def queueing_stage(
    init: Init,
    update: QueueingUpdate,
    kind: type[Stage] = Stage,
    *,
    takes_final: bool = False,
) -> Stage:
    """A `stage` that can share a pass over the rows with its neighbours in a chain."""

    def alone(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        queue = Queue()
        return finished(queue, *update(queue, flat, state, **extra))

    return kind(init, _Update(_flattening(alone), takes_final, update))


def _flattening(update: FlatUpdate) -> TreeUpdate:
    return lambda updates, state, params, /, **extra: update(
        leaves.flatten(updates, params), state, **extra
    )


def finished(queue: Queue, flat: Leaves, state: optax.OptState) -> Stepped:
    """Runs the queue, and gives the updates and the state as optax returns them."""
    updates = queue.run(flat, is_last=not _is_followed.get()).unflatten()
    return updates, queue_lib.filled_in(state)


def update_in_turn(
    tx: Stage,
    queue: Queue,
    flat: Leaves,
    state: optax.OptState,
    extra: Mapping[str, Any],
) -> tuple[Leaves, optax.OptState]:
    """`tx.update` in a chain. Runs `queue` first, unless `tx` can add to it."""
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
    """Marks `result` as a wrapper, whose inner transformations `rebuilt` can replace.

    `rebuild(change, state)` makes the wrapper anew. It may apply `change` only to inner
    transformations whose updates the wrapper passes on unchanged.
    """
    result.update.rebuild = rebuild
    return result


def rebuilt(
    tx: Transformation, change: Change, state: optax.OptState
) -> Transformation:
    """`tx` with `change` applied to its inner transformations, if it is a `wrapper`."""
    if isinstance(tx.update, _Update) and isinstance(tx, Stage) and tx.update.rebuild:
        return tx.update.rebuild(change, state)
    return tx


# Unlike a context variable of Python's, this also keys the caches of `jax.jit`.
is_outlining = jax.make_user_context(False)


def outline(tx: Transformation, params: optax.Params) -> optax.OptState:
    """The shapes of the state of `tx`, with extra marks that reveal its stages.

    A stock wrapper hides the stages inside it, and only `init` reaches them. So while
    `is_outlining` is set, `lazy` and `accumulate` describe themselves in their states.
    """
    with is_outlining(True):
        return jax.eval_shape(lambda params: tx.init(params), params)


_is_followed = contextvars.ContextVar("sparse_optax_is_followed", default=False)


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Tells the stages inside that a later stage will change their updates.

    This only saves work: they then do not write an updated table that nobody reads.
    JAX would drop it anyway, except in a `while_loop` before JAX 0.12.
    """
    token = _is_followed.set(True)
    try:
        yield
    finally:
        _is_followed.reset(token)
