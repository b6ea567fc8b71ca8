"""The `row_axes` argument: how many leading axes of each leaf number its rows."""

import dataclasses
import numbers
from typing import Any

import jax

from sparse_optax._src import sparse_grad, warning
from sparse_optax._src.engine import prefixes
from sparse_optax._src.engine.leaves import Leaf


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


def fitted(leaf: Leaf, row_axes: int) -> Leaf:
    """`leaf`, with a sparse gradient's rows numbered over `row_axes` axes."""
    if not sparse_grad.is_sparse(leaf.grad):
        return leaf
    row_axes, own = min(row_axes, len(leaf.grad.shape)), leaf.grad.row_axes
    if row_axes == own:
        return leaf
    if row_axes < own:
        warning.warn_dense(
            f"{leaf.where} is a stack of shape {leaf.grad.shape} that is looked up "
            f"over {own} axes, but row_axes is {row_axes}. So each of its "
            f"{leaf.grad.shape[:row_axes]} tables counts as one row, and each step "
            f"costs them whole. Pass row_axes={own} for this leaf."
        )
    listed = sparse_grad.entries(leaf.grad).over(row_axes)
    return dataclasses.replace(leaf, grad=sparse_grad.from_entries(listed))
