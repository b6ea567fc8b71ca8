"""The base of all our transformations."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import optax

from sparse_optax._src import sparse_grad
from sparse_optax._src.engine import leaves, round_last
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.entries import Context
from sparse_optax._src.interception import interceptor


class Stage(optax.GradientTransformationExtraArgs):
    """A transformation that understands `SparseGrad` leaves."""

    __slots__ = ()


class WholeOptimizer(Stage):
    """A stage whose update has its rate and its sign, unlike a direction."""

    __slots__ = ()


def stage(
    init: Callable,
    update: Callable,
    kind: type[Stage] = Stage,
    *,
    takes_final: bool = False,
) -> Stage:
    """Makes a transformation of `update(updates, state, params, **extra_args)`.

    With `takes_final`, `update` sees to it that a final update is not changed.
    """

    def update_fn(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple:
        if not takes_final:
            _check_may_change(updates)
        # A stage that adds to its chain's queue must run only once.
        own, may_repeat = functools.partial(update, **extra), _QUEUE not in extra
        run = functools.partial(round_last.around, own, may_repeat=may_repeat)
        intercept = interceptor.value
        if intercept is None:
            return run(updates, state, params)
        with interceptor(None):
            return intercept(
                functools.partial(run, hands_over=True), updates, state, params
            )

    return kind(init, update_fn)


# `change(part, its state)` gives what is to take the place of a wrapper's part.
Change = Callable[[Any, Any], Any]


def wrapper(result: Stage, rebuild: Callable[[Change, Any], Stage]) -> Stage:
    """`result`, of which `rebuild(change, state)` makes another with changed parts.

    It may change only those parts whose updates it passes on as they are.
    """
    result.update.rebuild = rebuild
    return result


def rebuilt(tx: Any, change: Change, state: Any) -> Any:
    """`tx` with changed parts, if it is a `wrapper`."""
    rebuild = getattr(tx.update, "rebuild", None) if isinstance(tx, Stage) else None
    return rebuild(change, state) if rebuild else tx


_QUEUE = "sparse_optax_queue"
_QUEUEING: weakref.WeakSet[Callable] = weakref.WeakSet()


def queueing_stage(
    init: Callable, update: Callable, *args: Any, **kwargs: Any
) -> Stage:
    """A `stage` of `update(queue, updates, state, params, **extra_args)`."""

    def with_queue(updates: Any, state: Any, params: Any, **extra: Any) -> tuple:
        if (queue := extra.pop(_QUEUE, None)) is not None:
            return update(queue, updates, state, params, **extra)
        updates, state = update(queue := Queue(), updates, state, params, **extra)
        return queue.finish(updates, state, params, may_be_last())

    result = stage(init, with_queue, *args, **kwargs)
    _QUEUEING.add(result.update)
    return result


def update_in_turn(
    tx: Stage, queue: Queue, updates: Any, state: Any, params: Any, extra: dict
) -> tuple[Any, Any]:
    """`tx.update`, after what waits in `queue`. If it can, `tx` only joins that."""
    if tx.update in _QUEUEING:
        return tx.update(updates, state, params, **extra | {_QUEUE: queue})
    return tx.update(queue.run(updates, params), state, params, **extra)


def contexts_of(updates: Any) -> dict[str, Context]:
    """The context of each sparse leaf, by its path."""
    pairs = jax.tree.leaves_with_path(updates, is_leaf=sparse_grad.is_sparse)
    return {
        jax.tree_util.keystr(path): sparse_grad.notes(x).context
        for path, x in pairs
        if sparse_grad.is_sparse(x)
    }


def with_contexts(updates: Any, contexts: Mapping[str, Context]) -> Any:
    """The inverse of `contexts_of`."""

    def noted(path: tuple, x: Any) -> Any:
        context = contexts.get(jax.tree_util.keystr(path), Context.NONE)
        # A rebuilt final update is checked again, which outside `jit` waits for it.
        if not sparse_grad.is_sparse(x) or sparse_grad.notes(x).context is context:
            return x
        return sparse_grad.with_notes(x, context=context)

    return jax.tree.map_with_path(noted, updates, is_leaf=sparse_grad.is_sparse)


def _check_may_change(updates: Any) -> None:
    for path, x in jax.tree.leaves_with_path(updates, is_leaf=sparse_grad.is_sparse):
        sparse_grad.check_may_change(x, leaves.describe(jax.tree_util.keystr(path)))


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
