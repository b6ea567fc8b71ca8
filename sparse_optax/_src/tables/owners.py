"""Which arrays of an optimizer's state the row functions read and write."""

import functools
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.trees import Shapes, by_name, changed
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.exact.state import ExactState
from sparse_optax._src.state import layout
from sparse_optax._src.tables import arguments
from sparse_optax._src.tables.arguments import RowDims


def find_cached(
    tx: optax.GradientTransformation,
    params: Any,
    opt_state: Any,
    row_dims: RowDims,
    where: str,
) -> dict[str, str]:
    """`find`, from one probe for all tables, as a step may ask for each in turn."""
    all_dims, found = _all_owners(tx, Shapes.of(params), Shapes.of(opt_state))
    if not row_dims.items() <= all_dims.items():
        return find(tx, params, opt_state, row_dims, where)
    return {name: table for name, table in found.items() if table in row_dims}


@functools.lru_cache(maxsize=32)
def _all_owners(tx: Any, params: Shapes, state: Shapes) -> tuple[RowDims, dict]:
    """As if every leaf were a table. It gives none if any of them cannot be one."""
    run = params.tree(), state.tree()
    names = {name for name, x in by_name(run[0]).items() if x.ndim}
    try:
        row_dims = arguments.row_dims_of(*run, names, None, "")
        return row_dims, find(tx, *run, row_dims, "")
    except (TypeError, ValueError):
        return {}, {}


def times(opt_state: Any, tables: Container) -> dict[str, str]:
    """By name, the `last_step` arrays of these tables, with the table's name."""

    def labelled(state: ExactState) -> ExactState:
        label = lambda name, _: name
        return state._replace(last_step=changed(label, tables, state.last_step))

    labels = by_name(exact_state.replaced(labelled, opt_state))
    return {name: x for name, x in labels.items() if isinstance(x, str)}


def find(
    tx: optax.GradientTransformation,
    params: Any,
    opt_state: Any,
    row_dims: RowDims,
    where: str,
) -> dict[str, str]:
    """By name, the arrays of `opt_state` that follow a table's rows, with its name.

    It raises unless all other arrays are the same for any number of rows.
    """
    names = trees.names_in(jax.tree.structure(params))
    row_axes = {names.index(name): len(dims) for name, dims in row_dims.items()}
    initial = layout.without_positional(layout.probe(tx, params, row_axes))
    held, found = trees.by_name(opt_state), {}
    for name, array in trees.by_name(initial).items():
        if name not in held or jnp.shape(held[name]) != array.shape:
            raise ValueError(
                f"{where}: for these parameters, `tx.init` makes the state '{name}' of "
                f"shape {array.shape}, but opt_state has "
                f"{jnp.shape(held[name]) if name in held else 'no such array'}. "
                "Pass the optimizer, its parameters and its state, in that order."
            )
        if array.table is not None:
            found[name] = names[array.table]
        elif array.grows:
            raise ValueError(
                f"{where}: the state '{name}', of shape {array.shape}, depends on the "
                "number of rows but has no entry for each. For a stack of tables, pass "
                "the optimizer's `row_axes`. Else use an optimizer that treats each "
                "row alone."
            )
    return found
