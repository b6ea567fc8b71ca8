"""Our optimizer states: telling them from others, and their trees of arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import optax

from sparse_optax._src.engine import boxes, leaves
from sparse_optax._src.engine.leaves import Leaf

_StateType = TypeVar("_StateType", bound=Callable[..., Any])
_OUR_TYPES: set[Any] = set()
_LAZY_TYPES: set[Any] = set()


def register(state_type: _StateType) -> _StateType:
    """Marks a state as ours, so that a stock wrapper around it is not made lazy."""
    _OUR_TYPES.add(state_type)
    return state_type


def register_lazy(state_type: _StateType) -> _StateType:
    """Marks a state as that of one of our lazy optimizers."""
    _LAZY_TYPES.add(state_type)
    return register(state_type)


def lazily_stepped(state: Any, paths: Iterable[str]) -> set[str]:
    """The parameters, of those at `paths`, that `state` shows a lazy optimizer for."""
    is_node = lambda x: is_ours(x) or isinstance(x, optax.MaskedState)
    found: set[str] = set()
    for node in filter(is_node, jax.tree.leaves(state, is_leaf=is_node)):
        if type(node) in _LAZY_TYPES:
            shared = "count", "clock", "inner_state"
            pairs = jax.tree.leaves_with_path(node)
            own = {
                jax.tree_util.keystr(x[1:]) for x, _ in pairs if x[0].name not in shared
            }
            found |= own or set(paths)
        elif hasattr(node, "inner_state"):
            # Under a mask, only arrays for each parameter tell which ones it steps.
            is_masked = isinstance(node, optax.MaskedState)
            found |= lazily_stepped(node.inner_state, () if is_masked else paths)
    return found


def is_ours(node: Any) -> bool:
    return type(node) in _OUR_TYPES


def holds_ours(state: Any) -> bool:
    return any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))


def for_each_param(make: Callable, params: Any, *others: Any) -> Any:
    """A tree like `params` of `make(param, *others)`, which may have other shapes."""
    return boxes.fitted(jax.tree.map(make, params, *others), params)


def _is_none(x: Any) -> bool:
    return x is None


def arrays_of(tree: Any, flat: Sequence[Leaf], name: str) -> list[Any]:
    """What the state field `tree` holds for each leaf.

    They are paired by path, since a box of state may have other metadata than the
    parameter's.
    """
    pairs = jax.tree.leaves_with_path(tree, is_leaf=_is_none)
    found = {jax.tree_util.keystr(path): x for path, x in pairs}
    paths = [leaf.path for leaf in flat]
    held = {path for path, x in found.items() if x is not None}
    if not held <= set(paths) <= found.keys():
        raise leaves.different_structures(f"state.{name}", paths, sorted(held))
    return [found[path] for path in paths]


def with_arrays(tree: Any, flat: Sequence[Leaf], arrays: Sequence[Any]) -> Any:
    """The inverse of `arrays_of`."""
    new = {leaf.path: x for leaf, x in zip(flat, arrays, strict=True)}
    replace = lambda path, _: new[jax.tree_util.keystr(path)]
    return jax.tree.map_with_path(replace, tree)
