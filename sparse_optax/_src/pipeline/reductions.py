"""Norms and cross-device sums of trees with sparse leaves."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes
from sparse_optax._src.engine import leaf_math, leaves, together
from sparse_optax._src.engine.leaves import Gradient
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.sparse_grad import is_sparse


def global_norm(updates: optax.Updates) -> jax.Array:
    """Returns the L2 norm of a tree, with repeated ids summed and padding ignored.

    Examples:
        >>> grad = so.SparseGrad([1, 1, -1], [1.0, 2.0, 9.0], num_rows=2)
        >>> float(so.global_norm({"table": grad, "bias": jnp.array(4.0)}))
        5.0
    """

    def gradient(x: optax.Updates) -> Gradient:
        # `as_gradient` would add up the gradients in a `vmap` batch before squaring.
        is_batch = is_sparse(x) and x.shape != sparse_grad.entries(x).shape
        return x.coalesce().values if is_batch else leaves.as_gradient(x)

    grads = together.with_sums(map(gradient, jax.tree.leaves(updates, is_sparse)))
    squares = together.on_a_mesh(lambda: [*map(leaf_math.sum_of_squares, grads)], grads)
    return jnp.sqrt(sum(squares, 0.0))


def psum(tree: optax.Updates, axis_name: Hashable) -> optax.Updates:
    """Sums a tree of gradients over devices, like `jax.lax.psum`.

    For a sparse leaf, it concatenates the ids and values of all devices.

    Args:
        tree: Sparse and dense leaves.
        axis_name: An axis of `shard_map`, `pmap` or `vmap`, or a tuple of them.

    Examples:
        >>> def total(ids):
        ...     return so.psum(so.SparseGrad(ids, jnp.ones(1), 3), "i").to_dense()
        >>> print(jax.vmap(total, axis_name="i")(jnp.array([[0], [2]]))[0])
        [1. 0. 1.]
    """

    def total(leaf: optax.Updates) -> optax.Updates:
        if not is_sparse(leaf):
            return jax.lax.psum(leaf, axis_name)
        return sparse_grad.from_entries(sparse_grad.entries(leaf).from_all(axis_name))

    return jax.tree.map(total, tree, is_leaf=is_sparse)


def pmean(tree: optax.Updates, axis_name: Hashable) -> optax.Updates:
    """Averages a tree of gradients over devices: `psum` divided by their number.

    Sparse 16-bit values come back as float32, so that small ones do not vanish.

    Examples:
        >>> def mean(ids):
        ...     return so.pmean(so.SparseGrad(ids, jnp.ones(1), 3), "i").to_dense()
        >>> print(jax.vmap(mean, axis_name="i")(jnp.array([[0], [-1]]))[0])
        [0.5 0.  0. ]
    """

    def mean(leaf: optax.Updates) -> optax.Updates:
        if not is_sparse(leaf):
            return jax.lax.pmean(leaf, axis_name)
        total = psum(leaf, axis_name).astype(dtypes.widened_dtype(leaf.dtype))
        return total / jax.lax.axis_size(axis_name)

    return jax.tree.map(mean, tree, is_leaf=is_sparse)
