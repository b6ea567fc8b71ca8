"""The `row_axes` argument: how many leading axes of each leaf number its rows."""

import collections
import numbers
from typing import Any

import jax
import numpy as np

from sparse_optax._src.base import dtypes, prefixes
from sparse_optax._src.base.trees import by_name
from sparse_optax._src.state import states

# A mask may freeze whole tables of a stack, and the others have no entry for each row.
_NOT_DECLARED = {"frozen", "history", "indices", "values"}


def checked(row_axes: Any) -> Any:
    """The prefix tree, where None stands for 1.

    A number as the default would be added to the state of `optax.inject_hyperparams`.
    """
    for count in jax.tree.leaves(row_axes):
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise ValueError(
                f"row_axes must hold Python integers of at least 1, but has {count!r}. "
                "With optax.inject_hyperparams, list it in `static_args`."
            )
    return 1 if row_axes is None else row_axes


def for_each_leaf(row_axes: Any, tree: Any) -> Any:
    return prefixes.broadcast(row_axes, tree, "row_axes")


def declared(params: Any, opt_state: Any) -> dict[str, set[int]]:
    """By the name of each leaf, the `row_axes` of the stages with per-row state."""
    tables, found = by_name(params), collections.defaultdict(set)

    def visit(tree: Any) -> None:
        for state in states.ours_in(tree):
            for field in set(state._fields) - _NOT_DECLARED:
                if states.holds_ours(value := getattr(state, field)):
                    visit(value)
                    continue
                for name, x in by_name(value).items():
                    if name in tables and _is_per_row(x, tables[name]):
                        found[name].add(x.ndim)

    visit(opt_state)
    return found


def _is_per_row(array: Any, table: Any) -> bool:
    """A float array of the table's shape may be a moment, and tells nothing."""
    shape, whole = np.shape(array), np.shape(table)
    if not shape or shape != whole[: len(shape)]:
        return False
    return shape != whole or not dtypes.is_float(array.dtype)
