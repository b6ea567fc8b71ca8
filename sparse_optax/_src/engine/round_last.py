"""Rounding a 16-bit table once, after the last stage that changes its update.

An optimizer on its own emits `rounded_new_row - row`. Inside `postponed` it
emits the exact update instead, and leaves its key for whoever finishes the step.
This works through stock wrappers, since they pass `params` on as it is.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from sparse_optax._src.engine import leaves, step
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import Identity
from sparse_optax._src.rows import rounding

# For the `id` of each table that is owed a rounding, its key: None means nearest.
Owed = dict[int, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class _Scope:
    owed: Owed
    may_be_last: bool
    trace: Any


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar(
    "sparse_optax_rounding", default=None
)


def _current() -> _Scope | None:
    # A key could not leave an inner `jit` or `cond`, so a stage in one rounds at once.
    scope = _scope.get()
    return scope if scope and scope.trace == core.get_opaque_trace_state() else None


def may_be_last() -> bool:
    """Whether an update made now may reach the table unchanged."""
    scope = _current()
    return scope is None or scope.may_be_last


@contextlib.contextmanager
def postponed(owed: Owed, *, is_last: bool = False) -> Iterator[None]:
    """Makes the stages that run inside note their roundings in `owed`."""
    trace = core.get_opaque_trace_state()
    token = _scope.set(_Scope(owed, is_last and may_be_last(), trace))
    try:
        yield
    finally:
        _scope.reset(token)


def rounds_now(leaf: Leaf, key: jax.Array | None) -> bool:
    """Whether the caller must round this leaf's table; else it is noted or needless."""
    if leaf.param is None or not rounding.is_16_bit(leaf.param.dtype):
        return False
    if scope := _current():
        scope.owed[id(leaf.param)] = key
    return scope is None


def settle(updates: Any, params: Any, owed: Owed) -> Any:
    """Makes the roundings that are `owed`."""
    if not owed:
        return updates

    def finish(leaf: Leaf) -> Any:
        key = owed.get(id(leaf.param))
        if id(leaf.param) not in owed or not rounds_now(leaf, key):
            return leaf.grad
        keys = None if key is None else rounding.subkey(key, leaf.path)[None]
        flags = dict(reads_table=False, rounds_table=True, may_be_applied=True)
        return step.step_leaf(Identity(), leaf, [], keys, **flags)[0]

    flat, tree = leaves.flatten(updates, params)
    return tree.unflatten(map(finish, flat))
