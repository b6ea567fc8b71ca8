"""The gradients of lookups that read different parts of the same rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.rows.arrays import listed_only


class Pieces(NamedTuple):
    """The gradients of lookups of parts of the same rows, like `t[ids, j]` for each j.

    The first two axes of every field are `(lookups, ids)`. A *window* is the part read.

    Attributes:
        ids: The same for all lookups, except that any of them may have padding.
        corners: Where each window begins, along each axis of a row.
    """

    ids: jax.Array
    corners: jax.Array
    windows: jax.Array

    def joined(self, other: "Pieces") -> "Pieces":
        return jax.tree.map(lambda *both: jnp.concatenate(both), self, other)

    def rows(self, row_shape: Shape) -> tuple[jax.Array, jax.Array]:
        """Returns the ids, and for each id a whole row that sums its windows."""
        axes = tuple(range(len(row_shape)))
        numbers = jax.lax.ScatterDimensionNumbers(tuple(1 + a for a in axes), (), axes)

        def row(ids: jax.Array, corners: jax.Array, windows: jax.Array) -> jax.Array:
            wide = listed_only(ids, dtypes.widen(windows))
            zeros = jnp.zeros_like(wide, shape=row_shape)
            return jax.lax.scatter_add(zeros, corners, wide, numbers)

        return self.ids.max(0), jax.vmap(row, 1)(*self).astype(self.windows.dtype)
