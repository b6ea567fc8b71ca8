"""Telling our optimizer states from others."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import optax

from sparse_optax._src.base import trees

_StateType = TypeVar("_StateType", bound=type)
# Maps each of our state classes to its salt, the text that seeds its rounding.
_OURS: dict[type, str | None] = {}
_LAZY: set[type] = set()


def register(
    *, salt: str | None = None, is_lazy: bool = False
) -> Callable[[_StateType], _StateType]:
    """Marks a state class as ours, so a stock wrapper that holds it counts as ours.

    Args:
        salt: For a state with a `clock`, the text that seeds its stochastic rounding,
            so that two stages use different random bits. It is part of the saved
            format: with another salt, a restored run would continue differently.
        is_lazy: Whether the state belongs to a lazy optimizer, which makes the stock
            stages of its chain lazy too.
    """

    def decorate(state_type: _StateType) -> _StateType:
        _OURS[state_type] = salt
        if is_lazy:
            _LAZY.add(state_type)
        return state_type

    return decorate


def salt_of(state: optax.OptState) -> str:
    salt = _OURS[type(state)]
    assert salt is not None, "a state that rounds must be registered with a salt"
    return salt


def is_ours(node: object) -> bool:
    return type(node) in _OURS


def ours_in(state: optax.OptState) -> list[optax.OptState]:
    return trees.nodes(tuple(_OURS), state)


def holds_ours(state: optax.OptState) -> bool:
    return bool(ours_in(state))


def lazily_stepped(state: optax.OptState, paths: Iterable[str]) -> set[str]:
    """Returns the paths of the parameters that a lazy optimizer in `state` steps.

    An optimizer that keeps no per-parameter arrays is taken to step all of `paths`.
    """
    found: set[str] = set()
    for node in trees.nodes((*_OURS, optax.MaskedState), state):
        if type(node) in _LAZY:
            fields = set(node._fields) - {"count", "clock", "inner_state"}
            own = {x for name in fields for x in trees.by_path(getattr(node, name))}
            found |= own or set(paths)
        elif hasattr(node, "inner_state"):
            # A mask may hide any of `paths` from the optimizer, so pass on no paths.
            is_masked = isinstance(node, optax.MaskedState)
            found |= lazily_stepped(node.inner_state, () if is_masked else paths)
    return found


def node_types(state: optax.OptState) -> list[type]:
    """Returns the types of all nodes of `state`, outermost first."""
    found: list[type] = []
    jax.tree.structure(state, is_leaf=lambda node: bool(found.append(type(node))))  # type: ignore[func-returns-value]
    return found
