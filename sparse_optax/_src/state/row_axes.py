"""The `row_axes` argument: how many leading axes of each leaf number its rows."""

import collections
import numbers

import jax
import numpy as np
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.state import states

# These state fields do not reveal `row_axes`. A `frozen` mask may have just one flag
# for each table of a stack, and the other fields do not hold a value for each row.
_NOT_DECLARED = {"frozen", "history", "indices", "values"}


def checked(row_axes: PrefixTree) -> PrefixTree:
    """Validates `row_axes` and returns it, or 1 if it is None.

    The default is None because `optax.inject_hyperparams` would make 1 an array.
    """
    for count in jax.tree.leaves(row_axes):
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise ValueError(
                f"row_axes must hold Python integers of at least 1, but has {count!r}. "
                "With optax.inject_hyperparams, list it in `static_args`."
            )
    return 1 if row_axes is None else row_axes


def for_each_leaf(row_axes: PrefixTree, tree: PyTree) -> PyTree:
    return trees.broadcast_prefix(row_axes, tree, "row_axes")


def declared(params: optax.Params, opt_state: optax.OptState) -> dict[str, set[int]]:
    """Infers each leaf's `row_axes` from the ranks of our per-row state arrays."""
    tables, found = trees.by_name(params), collections.defaultdict(set)

    def visit(tree: optax.OptState) -> None:
        for state in states.ours_in(tree):
            for field in set(state._fields) - _NOT_DECLARED:
                if states.holds_ours(value := getattr(state, field)):
                    visit(value)
                    continue
                for name, x in trees.by_name(value).items():
                    if name in tables and _is_per_row(x, tables[name]):
                        found[name].add(x.ndim)

    visit(opt_state)
    return found


def _is_per_row(array: jax.Array, table: jax.Array) -> bool:
    """Whether `array` has one number for each row of `table`, not for each element."""
    shape, whole = np.shape(array), np.shape(table)
    if not shape or shape != whole[: len(shape)]:
        return False
    return shape != whole or not dtypes.is_float(array.dtype)
