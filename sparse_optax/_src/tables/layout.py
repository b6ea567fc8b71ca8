"""Which arrays of an optimizer's state have a row for each row of which table."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.catch_up.pairing import by_name, name_of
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


def row_dims_of(params: Any, names: Container, row_axes: Any, where: str) -> RowDims:
    counts = by_name(row_axes_lib.for_each_leaf(row_axes_lib.checked(row_axes), params))
    tables = {name: x for name, x in by_name(params).items() if name in names}
    for name in (name for name, x in tables.items() if not jnp.ndim(x)):
        raise ValueError(f"{where}: {describe(name)} is a scalar. Give None for it.")
    return {name: jnp.shape(x)[: counts[name]] for name, x in tables.items()}


def changed(change: Callable, names: Container, tree: Any, keep: bool = True) -> Any:
    """`tree` with `change(name, leaf)` for those leaves. Others are kept, or None."""

    def visit(path: tuple, leaf: Any) -> Any:
        if (name := name_of(path)) in names:
            return change(name, leaf)
        return leaf if keep else None

    return jax.tree.map_with_path(visit, tree)


def _carried(opt_state: Any) -> dict[str, Any]:
    """The arrays, but for those that belong to a place in a table and not to a row."""
    for kind, field in (FreezeRowsState, "frozen"), (TrackChangesState, "changed"):
        blank = {field: None}
        opt_state = flags.mapped(lambda x: x._replace(**blank), kind, opt_state)  # noqa: B023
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
