"""Walking gradients and parameters side by side, and checking that they agree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import checks, dtypes, sparse_grad
from sparse_optax._src.entries import Context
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
    try:
        tables = [None] * len(pairs) if params is None else tree.flatten_up_to(params)
    except ValueError as error:
        raise different_structures(
            "params", tree, jax.tree.structure(params)
        ) from error
    leaves = []
    for (path, grad), param in zip(pairs, tables, strict=True):
        leaf = Leaf(jax.tree_util.keystr(path), as_array(grad), as_array(param))
        if is_sparse(grad) or dtypes.is_float(getattr(leaf.param, "dtype", None)):
            check_floats([leaf], checks.check_inexact)
        if is_sparse(grad):
            sparse_grad.check_well_formed(grad, leaf.where)
            leaf = _summed_if_batched(leaf)
        if leaf.param is not None:
            checks.check_fits(leaf.grad, leaf.param, leaf.where)
        leaves.append(leaf)
    return leaves, tree


def _summed_if_batched(leaf: Leaf) -> Leaf:
    grad = sparse_grad.unbatched(leaf.grad)
    if grad is not leaf.grad and getattr(leaf.param, "shape", None) == leaf.grad.shape:
        raise ValueError(
            f"{leaf.where} is a batch of tables and gradients, of shape "
            f"{leaf.grad.shape}, as `vmap` gives. Put this call under `vmap` too."
        )
    return dataclasses.replace(leaf, grad=grad)


def different_structures(name: str, of_grads: Any, of_other: Any) -> ValueError:
    return ValueError(
        f"The gradients and {name} have different tree structures:\n  {of_grads}\n  "
        f"{of_other}\nUse one tree for `init`, the gradients and `params`."
    )


def check_floats(flat: Sequence[Leaf], check: Callable = checks.check_float) -> None:
    """Raises for a dtype that our optimizers cannot train, though stock ones may."""
    for leaf in flat:
        if leaf.param is not None:
            check(leaf.param, leaf.where, "the parameter")
        check(leaf.grad, leaf.where, "the gradient")


def check_params(params: Any, *, floats_only: bool = True) -> None:
    """Raises unless `init` can take every leaf of `params`."""
    for path, param in jax.tree.leaves_with_path(params, is_leaf=is_sparse):
        where = describe(jax.tree_util.keystr(path))
        if is_sparse(param):
            raise TypeError(f"{where} is a SparseGrad. Give `init` the parameters.")
        if floats_only:
            checks.check_float(as_array(param), where, "the parameter")


def refuse_before_exact(leaf: Leaf, fault: str) -> None:
    """For a lazy stage that has this `fault`, if an exact optimizer comes after it."""
    grad = leaf.grad
    if is_sparse(grad) and sparse_grad.notes(grad).context is Context.BEFORE_EXACT:
        raise checks.before_exact(leaf.where, fault)


def require_params(leaf: Leaf, reason: str) -> None:
    if leaf.param is None:
        raise ValueError(
            f"{leaf.where}: {reason} needs the parameters, but params is None. Call "
            "`tx.update(grads, state, params)`."
        )
