"""Finding the arrays of an optimizer's state that have one row for each row of a table.

That table is the array's *owner*. A dict of owners maps array names to table names.
"""

import functools
from collections.abc import Container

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


@functools.lru_cache(maxsize=32)
def find_all(
    tx: optax.GradientTransformation, params: Shapes, state: Shapes
) -> tuple[RowDims, dict]:
    """Calls `find` for all non-scalar leaves. Returns empty results if it raises."""
    run = params.tree(), state.tree()
    names = {name for name, x in by_name(run[0]).items() if x.ndim}
    try:
        row_dims = arguments.row_dims_of(*run, names, None, "")
        return row_dims, find(tx, *run, row_dims, "")
    except (TypeError, ValueError):
        return {}, {}


def of_last_steps(opt_state: optax.OptState, tables: Container) -> dict[str, str]:
    """Maps the name of each `last_step` array of `tables` to its table's name."""

    def labelled(state: ExactState) -> ExactState:
        label = lambda name, _: name
        return state._replace(last_step=changed(label, tables, state.last_step))

    labels = by_name(exact_state.replaced(labelled, opt_state))
    return {name: x for name, x in labels.items() if isinstance(x, str)}


def find(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    row_dims: RowDims,
    where: str,
) -> dict[str, str]:
    """Maps each state array with the rows of a table in `row_dims` to that table.

    Raises if the shape of any other state array depends on the number of rows.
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
