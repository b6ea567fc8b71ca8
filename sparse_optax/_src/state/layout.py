"""Finding the arrays of an optimizer's state that have a row for each row of a table.

Nothing in an optax state says which those are. So we call `init` on longer tables, and
see which arrays get longer with them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree

_StateType = TypeVar("_StateType", bound=type)
_SHARED: dict[type, Sequence[str]] = {}
_POSITIONAL: dict[type, Sequence[str]] = {}


def register_fields(
    *, shared: Sequence[str] = (), positional: Sequence[str] = ()
) -> Callable[[_StateType], _StateType]:
    """Returns a class decorator that marks fields which are not a row's own state.

    Args:
        shared: Fields that all rows use together, such as the history of missed steps.
        positional: Fields whose entries belong to a row number, such as a frozen mask.
            They are not copied when a row's contents move elsewhere.
    """

    def decorate(state_type: _StateType) -> _StateType:
        _SHARED[state_type], _POSITIONAL[state_type] = shared, positional
        return state_type

    return decorate


def _without(fields: Mapping[type, Sequence[str]], state: optax.OptState) -> PyTree:
    def stripped(node: optax.OptState) -> optax.OptState:
        pairs, gone = zip(node._fields, node, strict=True), fields[type(node)]
        return node._make(None if k in gone else _without(fields, x) for k, x in pairs)

    return trees.map_nodes(stripped, tuple(fields), state)


def without_positional(state: optax.OptState) -> optax.OptState:
    return _without(_POSITIONAL, state)


@dataclasses.dataclass(frozen=True)
class Initial:
    """Describes one array of the state that an optimizer's `init` returns.

    Attributes:
        table: If the array has a table's rows, that table's index among the leaves.
        grows: Whether the array's shape depends on the number of rows of a table.
    """

    shape: tuple[int, ...]
    table: int | None
    grows: bool


def shapes_in(state: optax.OptState) -> dict[str, tuple[int, ...]]:
    """Maps each array's path to its shape. Scalars and `shared` fields are left out."""
    arrays = trees.by_path(_without(_SHARED, state))
    return {path: jnp.shape(x) for path, x in arrays.items() if jnp.ndim(x)}


def grown_state(
    tx: optax.GradientTransformation,
    params: optax.Params,
    growth: Callable[[int, int], int],
) -> optax.OptState:
    """Returns the state's shapes for `params` enlarged by `growth(leaf, axis)`."""
    leaves, tree = jax.tree.flatten(params)

    def stand_in(i: int, x: jax.Array) -> jax.ShapeDtypeStruct:
        shape = [size + growth(i, axis) for axis, size in enumerate(jnp.shape(x))]
        return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

    grown = tree.unflatten(stand_in(i, x) for i, x in enumerate(leaves))
    return jax.eval_shape(tx.init, grown)


def probe(
    tx: optax.GradientTransformation, params: optax.Params, row_axes: Mapping[int, int]
) -> optax.OptState:
    """Returns the initial state of `tx`, with an `Initial` describing each array.

    Scalars and `shared` fields become None. `row_axes` maps each table's index among
    the leaves of `params` to the number of leading axes that number its rows.
    """
    # Each table grows by a different amount, which identifies its arrays. The amounts
    # are small, so that labels and masks that depend on size stay the same.
    by_growth = dict(enumerate(row_axes, 1))
    growths = {table: growth for growth, table in by_growth.items()}
    growth_of = lambda i, axis: growths[i] if axis < row_axes.get(i, 0) else 0
    state = grown_state(tx, params, lambda i, axis: 0)
    shapes, longer = shapes_in(state), shapes_in(grown_state(tx, params, growth_of))
    tables = jax.tree.leaves(params)

    def described(path: str, _: object) -> Initial | None:
        if (shape := shapes.get(path)) is None:
            return None
        growth = longer[path][0] - shape[0] if path in longer else 0
        if (table := by_growth.get(growth)) is not None:
            axes = row_axes[table]
            dims, rest = jnp.shape(tables[table])[:axes], shape[axes:]
            grown = *(size + growth for size in dims), *rest
            table = table if (shape, longer[path]) == (dims + rest, grown) else None
        return Initial(shape, table, longer.get(path) != shape)

    return trees.map_by_path(described, state)
