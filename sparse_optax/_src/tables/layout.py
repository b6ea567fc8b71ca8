"""Which arrays of an optimizer's state have a row for each row of which table."""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.catch_up.pairing import by_name, changed, name_of
from sparse_optax._src.catch_up.state import ExactState
from sparse_optax._src.engine import row_axes as row_axes_lib
from sparse_optax._src.rows import flags
from sparse_optax._src.rows.flags import FreezeRowsState, TrackChangesState

# By the name of each table, the sizes of the axes that number its rows.
RowDims = Mapping[str, tuple[int, ...]]


def describe(name: str) -> str:
    return f"'{name}'" if name else "the table"


def for_tables(tree: Any, params: Any, where: str) -> dict[str, Any]:
    """By name, what `tree` gives leaves of `params`. It may leave out or None any."""
    names = by_name(params)
    is_leaf = lambda path, x: name_of(path) in names and isinstance(x, list | tuple)
    pairs = jax.tree.leaves_with_path(tree, is_leaf, is_leaf_takes_path=True)
    found = {name_of(path): x for path, x in pairs}
    for name in found.keys() - names.keys():
        raise ValueError(
            f"{where} has an array at '{name}', but the parameters are "
            f"{list(names)[:8]}. Give a tree like the parameters, with None for a leaf "
            "to leave alone."
        )
    return found


def row_dims_of(
    params: Any, opt_state: Any, names: Container, row_axes: Any, where: str
) -> RowDims:
    """With no `row_axes`, rows are numbered as the optimizer numbers them."""
    counts = by_name(row_axes_lib.for_each_leaf(row_axes_lib.checked(row_axes), params))
    declared = row_axes_lib.declared(params, opt_state) if row_axes is None else {}
    tables = {name: x for name, x in by_name(params).items() if name in names}
    for name, table in tables.items():
        if not jnp.ndim(table):
            raise ValueError(
                f"{where}: {describe(name)} is a scalar. Give None for it."
            )
        if len(own := sorted(declared.get(name, [counts[name]]))) > 1:
            raise ValueError(
                f"{where}: the optimizer's stages number the rows of {describe(name)} "
                f"over {' and '.join(map(str, own))} axes. Give them all the same "
                "`row_axes`, or pass the one that you mean here."
            )
        (counts[name],) = own
    return {name: jnp.shape(x)[: counts[name]] for name, x in tables.items()}


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The types of a tree of arrays, as a key for a cache."""

    structure: Any
    types: tuple

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(
            structure, tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves))
        )

    def tree(self) -> Any:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*x) for x in self.types)


def shared_owners(
    tx: optax.GradientTransformation,
    params: Any,
    opt_state: Any,
    row_dims: RowDims,
    where: str,
) -> dict[str, str]:
    """`owners`, from one probe for all tables, as a step may ask for each in turn."""
    all_dims, found = _all_owners(tx, Shapes.of(params), Shapes.of(opt_state))
    if not row_dims.items() <= all_dims.items():
        return owners(tx, params, opt_state, row_dims, where)
    return {name: table for name, table in found.items() if table in row_dims}


@functools.lru_cache(maxsize=32)
def _all_owners(tx: Any, params: Shapes, state: Shapes) -> tuple[RowDims, dict]:
    """As if every leaf were a table. It gives none if any of them cannot be one."""
    run = params.tree(), state.tree()
    names = {name for name, x in by_name(run[0]).items() if x.ndim}
    try:
        row_dims = row_dims_of(*run, names, None, "")
        return row_dims, owners(tx, *run, row_dims, "")
    except (TypeError, ValueError):
        return {}, {}


def times(opt_state: Any, tables: Container) -> dict[str, str]:
    """By name, the `last_step` arrays of these tables, with the table's name."""

    def labelled(state: ExactState) -> ExactState:
        label = lambda name, _: name
        return state._replace(last_step=changed(label, tables, state.last_step))

    labels = by_name(exact_state.replaced(labelled, opt_state))
    return {name: x for name, x in labels.items() if isinstance(x, str)}


def _carried(opt_state: Any) -> dict[str, Any]:
    """The arrays, but for those that belong to a place in a table and not to a row."""
    for kind in FreezeRowsState, TrackChangesState:
        opt_state = flags.mapped(lambda x: x._make((None, x[1])), kind, opt_state)
    opt_state = exact_state.map_waiting(lambda x: x._replace(missed=None), opt_state)
    timeless = lambda x: x._replace(history=None, last_step=None)
    arrays = by_name(exact_state.replaced(timeless, opt_state))
    return {name: x for name, x in arrays.items() if jnp.ndim(x)}


def owners(
    tx: optax.GradientTransformation,
    params: Any,
    opt_state: Any,
    row_dims: RowDims,
    where: str,
) -> dict[str, str]:
    """By name, the arrays of `opt_state` that follow a table's rows, with its name.

    They are those that `init` makes longer for a longer table. Each table grows by
    another small number, which tells them apart, and keeps labels that go by size.
    """
    longer = {
        name: tuple(size + extra for size in dims)
        for extra, (name, dims) in enumerate(row_dims.items(), 1)
    }

    def shapes_at(sizes: RowDims) -> dict[str, tuple]:
        def stand_in(path: tuple, x: Any) -> jax.ShapeDtypeStruct:
            dims = sizes.get(name_of(path), ())
            shape = dims + jnp.shape(x)[len(dims) :]
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

        state = jax.eval_shape(tx.init, jax.tree.map_with_path(stand_in, params))
        return {name: x.shape for name, x in _carried(state).items()}

    held, expected, grown = _carried(opt_state), shapes_at({}), shapes_at(longer)
    found = {}
    for name, shape in expected.items():
        if name not in held or held[name].shape != shape:
            raise ValueError(
                f"{where}: for these parameters, `tx.init` makes the state '{name}' of "
                f"shape {shape}, but opt_state has "
                f"{held[name].shape if name in held else 'no such array'}. Pass the "
                "optimizer, its parameters and its state, in that order."
            )
        if grown.get(name) == shape:
            continue
        for table, dims in row_dims.items():
            rest = shape[len(dims) :]
            if (shape, grown.get(name)) == (dims + rest, longer[table] + rest):
                found[name] = table
        if name not in found:
            raise ValueError(
                f"{where}: the state '{name}', of shape {shape}, depends on the number "
                "of rows but has no entry for each. For a stack of tables, pass the "
                "optimizer's `row_axes`. Else use an optimizer that treats each row "
                "alone."
            )
    return found
