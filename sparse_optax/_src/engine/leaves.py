"""Walking gradients and parameters side by side, and checking that they agree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import sparse_grad
from sparse_optax._src.rows import rounding, xla
from sparse_optax._src.sparse_grad import is_sparse


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A gradient, sparse or dense, with its parameter if those were given."""

    path: str
    grad: Any
    param: Any

    @property
    def where(self) -> str:
        return describe(self.path)


def describe(path: str) -> str:
    return f"Leaf {path}" if path else "The only leaf"


def as_array(x: Any) -> Any:
    return x if x is None or hasattr(x, "dtype") else jnp.asarray(x)


def flatten(grads: Any, params: Any = None) -> tuple[list[Leaf], Any]:
    """The checked leaves of `grads`, and the tree that has them as leaves."""
    pairs, tree = jax.tree.flatten_with_path(grads, is_leaf=is_sparse)
    tables = [None] * len(pairs) if params is None else match(tree, params, "params")
    leaves = []
    for (path, grad), param in zip(pairs, tables, strict=True):
        leaf = Leaf(jax.tree_util.keystr(path), as_array(grad), as_array(param))
        if leaf.param is not None:
            sparse_grad.check_float(leaf.param, leaf.where, "the parameter")
        sparse_grad.check_gradient(leaf.grad, leaf.where)
        if leaf.param is not None:
            sparse_grad.check_fits(leaf.grad, leaf.param, leaf.where)
        leaves.append(leaf)
    return leaves, tree


def match(tree: Any, other: Any, name: str) -> list[Any]:
    """The part of `other` at each leaf of `tree`."""
    try:
        return tree.flatten_up_to(other)
    except ValueError as error:
        raise ValueError(
            f"The gradients and {name} have different tree structures:\n  {tree}\n  "
            f"{jax.tree.structure(other)}\nUse one tree for `init`, the gradients and "
            "`params`."
        ) from error


def broadcast(prefix: Any, params: Any, name: str) -> Any:
    """The tree of `params`, with the value that `prefix` gives each leaf."""
    try:
        return jax.tree.broadcast(prefix, params)
    except ValueError as error:
        raise ValueError(
            f"{name} is {prefix}, which is no prefix of the parameters' tree "
            f"{jax.tree.structure(params)}. Give one value for each leaf or subtree."
        ) from error


def is_function(choice: Any) -> bool:
    """Tells a function from a tree of choices, which as a module may be callable."""
    return callable(choice) and jax.tree.structure(choice).num_nodes == 1


def check_params(params: Any) -> None:
    """Raises unless every leaf of `params` can be trained."""
    for path, param in jax.tree.leaves_with_path(params, is_leaf=is_sparse):
        where = describe(jax.tree_util.keystr(path))
        if is_sparse(param):
            raise TypeError(f"{where} is a SparseGrad. Give `init` the parameters.")
        sparse_grad.check_float(as_array(param), where, "the parameter")


def require_params(leaf: Leaf, reason: str) -> None:
    if leaf.param is None:
        raise ValueError(
            f"{leaf.where}: {reason} needs the parameters, but params is None. Call "
            "`tx.update(grads, state, params)`."
        )


def coalesced(grad: Any) -> Any:
    """`grad` in float32 or wider, with repeats summed and padding zeroed."""
    return grad.coalesce() if is_sparse(grad) else rounding.widen(jnp.asarray(grad))


def scaled(grad: Any, factor: jax.Array) -> Any:
    """`grad` times a scalar. A coalesced gradient is still known to be one."""
    product = grad * factor
    is_coalesced = is_sparse(grad) and sparse_grad.known(grad).unique
    return with_values(grad, product.values) if is_coalesced else product


def with_values(grad: Any, values: jax.Array) -> Any:
    """The ids of a coalesced `grad` with other values, which padding ignores."""
    ids = grad.indices
    values = jnp.where(xla.per_entry(ids >= 0, values), values, 0)
    return sparse_grad.from_entries(ids, values, grad.num_rows, unique=True)


def scalars(params: Any, value: Any) -> Any:
    """A tree of state with `value` for each leaf."""
    check_params(params)
    dtype_of = lambda param: rounding.wide_dtype(jnp.result_type(param))
    return jax.tree.map(lambda param: jnp.array(value, dtype_of(param)), params)


def values_of(grad: Any) -> jax.Array:
    return grad.values if is_sparse(grad) else grad


def sum_of_squares(grad: Any) -> jax.Array:
    return jnp.sum(jnp.square(values_of(coalesced(grad))))
