"""The states that keep a flag for each row. Exact optimizers have to heed them too."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.rows import ops
from sparse_optax._src.state import layout, states


class _FreezeRowsFields(NamedTuple):
    frozen: Any
    inner_state: optax.OptState


@states.register()
@layout.register_fields(positional=["frozen"])
class FreezeRowsState(_FreezeRowsFields):
    """State of `freeze_rows`.

    Attributes:
        frozen: For each table, a boolean for each row; None for other leaves.
        inner_state: The state of the inner transformation.
    """

    __slots__ = ()

    def _replace(self, /, **fields: Any) -> Self:  # type: ignore[override]
        """Also tells the inner state of new masks, which no later step could see."""
        new = super()._replace(**fields)
        if new.frozen is self.frozen or not _is_same(new.inner_state, self.inner_state):
            return new
        is_told = lambda node: type(node) in on_new_masks.registry
        tell = lambda node: on_new_masks(node, self.frozen, new.frozen)
        return type(self)(new.frozen, jax.tree.map(tell, new[1], is_leaf=is_told))


@functools.singledispatch
def on_new_masks(state: Any, old: Any, new: Any) -> Any:
    """A state inside `freeze_rows`, after the masks `old` have given way to `new`."""
    return state


def _is_same(tree: Any, other: Any) -> bool:
    return [*map(id, jax.tree.leaves(tree))] == [*map(id, jax.tree.leaves(other))]


@states.register()
@layout.register_fields(positional=["changed"])
class TrackChangesState(NamedTuple):
    """State of `track_changes`.

    Attributes:
        changed: For each row, whether it was written since `take_changes` last took it.
        inner_state: The state of the inner transformation.
    """

    changed: Any
    inner_state: optax.OptState


def mapped(change: Callable, kind: type, opt_state: Any) -> Any:
    """`opt_state` with `change(state)` for each wrapper's state of this `kind`."""
    inside = lambda node: node._replace(
        inner_state=mapped(change, kind, node.inner_state)
    )
    return trees.map_nodes(lambda node: change(inside(node)), kind, opt_state)


def all_changed(opt_state: Any) -> Any:
    """`opt_state` after something has written every row."""
    mark = lambda x: x._replace(changed=jax.tree.map(lambda y: y | True, x.changed))
    return mapped(mark, TrackChangesState, opt_state)


def ids_in(flags: jax.Array, ids: jax.Array, row_dims: Sequence[int]) -> jax.Array:
    """`ids` as those of `flags`, which may have only the first of `row_dims`."""
    inner = math.prod(row_dims[flags.ndim :])
    return ids if inner == 1 else ids // inner


def raised(flags: jax.Array, ids: jax.Array, row_dims: Sequence[int]) -> jax.Array:
    """`flags` with True for these rows. Repeats do no harm: all write the same."""
    shape = (ids.size, *flags.shape[len(row_dims) :])
    return ops.scatter(flags, ids_in(flags, ids, row_dims), jnp.ones(shape, bool))


def unfrozen(ids: jax.Array, row_dims: Sequence[int], frozen: jax.Array) -> jax.Array:
    """`ids`, with padding for the frozen rows."""
    is_frozen = ops.gather(frozen, ids_in(frozen, ids, row_dims), frozen.ndim)
    return jnp.where(is_frozen, -1, ids)
