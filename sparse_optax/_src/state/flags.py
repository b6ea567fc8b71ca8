"""The states of `freeze_rows` and `track_changes`, which exact optimizers also read."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.rows import ops
from sparse_optax._src.state import layout, states


class _FreezeRowsFields(NamedTuple):
    frozen: PyTree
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

    def _replace(self, /, **fields: PyTree) -> Self:  # type: ignore[override]
        """Replaces fields. If only `frozen` changes, also calls `on_new_masks`."""
        new = super()._replace(**fields)
        if new.frozen is self.frozen or not _is_same(new.inner_state, self.inner_state):
            return new
        has_hook = lambda node: type(node) in on_new_masks.registry
        notify = lambda node: on_new_masks(node, self.frozen, new.frozen)
        inner_state = jax.tree.map(notify, new.inner_state, is_leaf=has_hook)
        return type(self)(new.frozen, inner_state)


@functools.singledispatch
def on_new_masks(state: optax.OptState, old: PyTree, new: PyTree) -> optax.OptState:
    """Adapts a state inside `freeze_rows` when the masks change from `old` to `new`."""
    return state


def _is_same(tree: PyTree, other: PyTree) -> bool:
    return [*map(id, jax.tree.leaves(tree))] == [*map(id, jax.tree.leaves(other))]


@states.register()
@layout.register_fields(positional=["changed"])
class TrackChangesState(NamedTuple):
    """State of `track_changes`.

    Attributes:
        changed: Whether each row was written since `take_changes` last returned it.
        inner_state: The state of the inner transformation.
    """

    changed: PyTree
    inner_state: optax.OptState


def mapped(change: Callable, kind: type, opt_state: optax.OptState) -> optax.OptState:
    """Applies `change` to each state of type `kind`, including nested states."""

    def visit(state: optax.OptState) -> optax.OptState:
        inner_state = mapped(change, kind, state.inner_state)
        return change(state._replace(inner_state=inner_state))

    return trees.map_nodes(visit, kind, opt_state)


def all_changed(
    opt_state: optax.OptState, paths: Container[str] | None = None
) -> optax.OptState:
    mark = lambda path, x: x | True if paths is None or path in paths else x
    marked = lambda own: own._replace(changed=trees.map_by_path(mark, own.changed))
    return mapped(marked, TrackChangesState, opt_state)


def ids_in(flags: jax.Array, ids: jax.Array, row_dims: Sequence[int]) -> jax.Array:
    """Maps row ids to indices in `flags`, which may have one flag per stacked table."""
    inner = math.prod(row_dims[flags.ndim :])
    return ids if inner == 1 else ids // inner


def raised(flags: jax.Array, ids: jax.Array, row_dims: Sequence[int]) -> jax.Array:
    """Sets `flags` to True at `ids`. Ids may repeat, since all write the same value."""
    shape = (ids.size, *flags.shape[len(row_dims) :])
    return ops.scatter(flags, ids_in(flags, ids, row_dims), jnp.ones(shape, bool))


def unfrozen(ids: jax.Array, row_dims: Sequence[int], frozen: jax.Array) -> jax.Array:
    is_frozen = ops.gather(frozen, ids_in(frozen, ids, row_dims), frozen.ndim)
    return jnp.where(is_frozen, -1, ids)
