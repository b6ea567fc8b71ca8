"""Checking the trees of ids, values and masks that the row functions take."""

from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.base.trees import by_name, name_of
from sparse_optax._src.state import row_axes as row_axes_lib

# Maps each table's name to the sizes of the axes that number its rows.
RowDims = Mapping[str, tuple[int, ...]]


def describe(name: str) -> str:
    return f"'{name}'" if name else "the table"


def for_tables(tree: PyTree, params: optax.Params, where: str) -> dict[str, Any]:
    """Returns the arrays of `tree` by parameter name. `tree` may omit parameters."""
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
    params: optax.Params,
    opt_state: optax.OptState,
    names: Container,
    row_axes: PrefixTree,
    where: str,
) -> RowDims:
    """Returns the named tables' `RowDims`. `row_axes` defaults to the optimizer's."""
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
