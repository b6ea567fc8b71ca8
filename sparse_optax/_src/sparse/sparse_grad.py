"""The `SparseGrad` type."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base import checks, dtypes, jax_internals, trees
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base.aliases import IdsLike, PyTree, Shape
from sparse_optax._src.rows import ops, rounding, shards, split
from sparse_optax._src.rows.arrays import Arrays, per_entry
from sparse_optax._src.sparse import sealing
from sparse_optax._src.sparse.entries import Entries, Notes, concatenate


class _WithAdvice(type):
    """Adds advice to `jax.numpy`'s error for a `SparseGrad`, which prints its class."""

    def __format__(cls, spec: str) -> str:
        return (
            f"{cls!r} (not an array: put stock optax stages in sparse_optax.chain; to "
            "sum micro-batches, return them from the scan instead of carrying a sum, "
            "or use sparse_optax.sparsify with jax.grad)"
        )


@jax.tree_util.register_pytree_with_keys_class
class SparseGrad(metaclass=_WithAdvice):
    """An array of `num_rows` rows that is zero but for the listed ones.

    Gradients and updates of embedding tables both have this type. It is a
    pytree, and supports `a + b`, `a - b`, `-a`, `*` and `/` by a scalar, and
    `table + a`, a scatter-add that keeps the table's dtype. Code that maps
    arithmetic over its leaves, as stock optax does, raises instead of
    corrupting the ids.

    A `SparseGrad` that comes out of `vmap` or `scan` stands for a batch of such arrays.

    Args:
        indices: Row numbers, of any integer dtype and shape. Repeats are summed.
            A negative id is padding and touches nothing, whatever its values
            hold. An id at or past `num_rows` raises `IndexError`; under `jit`
            it is dropped, and `checkify`'s user checks report it.
        values: One row per id: `values.shape == indices.shape + row_shape`.
        num_rows: The number of rows of the dense array, below 2^31. For a stack of
            tables, the sizes of its leading axes, over which the ids count in
            row-major order.

    Examples:
        >>> g = so.SparseGrad([2, 0, 2, -1], [1.0, 2.0, 3.0, 9.0], num_rows=4)
        >>> print(g.to_dense())
        [2. 0. 4. 0.]
        >>> print(jnp.ones(4) + 0.5 * g)
        [2. 1. 3. 1.]
    """

    # `_id_ndim` is the rank of the ids, without axes that `vmap` adds. `_entries`
    # caches the flat form, and is None after unflattening. In an update for a 16-bit
    # table, `_stored` holds the table's listed rows, needed to round `values`.
    __slots__ = (
        "_entries",
        "_id_ndim",
        "_is_final",
        "_notes",
        "_row_dims",
        "_sealed_ids",
        "_stored",
        "_values",
    )
    __array_ufunc__ = None  # makes `numpy_table + self` call our `__radd__`

    def __init__(
        self, indices: IdsLike, values: ArrayLike | Sequence, num_rows: int | Shape
    ) -> None:
        indices = ids_lib.as_integers(indices, "The indices of a SparseGrad")
        self._row_dims = checks.checked_row_dims(num_rows)
        self._values = jnp.asarray(values)
        checks.check_values(indices.shape, self._values, "SparseGrad")
        self._sealed_ids = sealing.seal(ids_lib.checked(indices, self.num_rows), None)
        self._id_ndim: int = indices.ndim
        self._is_final, self._notes = False, Notes()
        self._entries: Entries | None = None
        self._stored: jax.Array | None = None

    @property
    def indices(self) -> jax.Array:
        """The ids, as int32, with -1 for padding and for dropped ids."""
        if self._entries:
            return self._entries.ids
        return sealing.unseal(self._sealed_ids)[0]

    @property
    def values(self) -> jax.Array:
        """One row per id.

        In an update for a 16-bit table, they are the rounded new rows minus the old.
        """
        if self._stored is None:
            return self._values
        if self._batch_shape:
            return jax.vmap(lambda update: update.values)(self)
        ids, stamp = sealing.unseal(self._sealed_ids)
        return rounding.rounded_update(self._values, self._stored, stamp, ids)

    @property
    def num_rows(self) -> int:
        """The number of rows of the dense array."""
        return math.prod(self._row_dims)

    @property
    def row_axes(self) -> int:
        """How many leading axes number the rows: more than 1 for a stack of tables."""
        return len(self._row_dims)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        row_shape = self._values.shape[len(self._ids_shape) :]
        return (*self._batch_shape, *self._row_dims, *row_shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dense array."""
        return self._values.dtype

    @property
    def _ids_shape(self) -> tuple[int, ...]:
        return sealing.shape_of_ids(self._sealed_ids)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._ids_shape[: max(len(self._ids_shape) - self._id_ndim, 0)]

    def astype(self, dtype: DTypeLike) -> "SparseGrad":
        """Returns this gradient with values of another float or complex dtype.

        For float16, whose range is small, repeats are summed before the cast.

        Examples:
            >>> so.SparseGrad([1], [2.0], num_rows=3).astype("bfloat16").dtype
            dtype(bfloat16)
        """
        result = self._mapped(lambda values: values.astype(dtype))
        checks.check_inexact(result, "SparseGrad.astype", "the result")
        return result

    def to_dense(self) -> jax.Array:
        """Returns the dense array. Repeats are summed in float32 or wider."""
        if self._batch_shape:
            return jax.vmap(SparseGrad.to_dense)(self)
        return self._as_shown().dense()

    def coalesce(self, reduce: Literal["sum", "mean"] = "sum") -> "SparseGrad":
        """Returns this gradient with flat indices, none of them repeated.

        Each id keeps its first entry, which gets the sum or the mean of its
        rows. The other entries become padding, so shapes stay static. 16-bit
        values come back as float32, which holds their sums.

        Examples:
            >>> g = so.SparseGrad([2, 0, 2], [1.0, 2.0, 3.0], 4).coalesce("mean")
            >>> print(g.indices, g.values)
            [ 2  0 -1] [2. 2. 0.]
        """
        if reduce not in ("sum", "mean"):
            raise ValueError(f"reduce must be 'sum' or 'mean', but is {reduce!r}.")
        if self._batch_shape:
            return jax.vmap(lambda grad: grad.coalesce(reduce))(self)
        listed = entries(self)
        summed = listed.coalesced()
        if reduce == "mean":
            ones = jnp.ones(listed.ids.shape, jnp.float32)
            _, counts = ops.coalesce(listed.ids, ones)
            counts = per_entry(jnp.maximum(counts, 1), summed.values)
            summed = summed.with_values(summed.values / counts)
        return from_entries(summed, self._stored)

    def _as_shown(self) -> Entries:
        """Returns `Entries` that hold `self.values`, with any rounding to 16 bits."""
        flat = entries(self)
        return flat if self._stored is None else flat.replaced(flat.ids, self.values)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # Python's `sum` starts from 0
            return self
        if not isinstance(other, SparseGrad | jax.Array | np.ndarray):
            return NotImplemented
        if self._batch_shape and other.shape == self.shape:
            return jax.vmap(operator.add)(self, other)
        if isinstance(other, SparseGrad):
            return from_entries(concatenate(*map(entries, (self, other))))
        if self._batch_shape:  # add every member of the batch to `other`
            return from_entries(entries(self)) + other
        listed = entries(self) if other.dtype.itemsize == 2 else self._as_shown()
        return listed.added_to(other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return other + -self

    def __neg__(self) -> "SparseGrad":
        check_may_change(self)
        return self._with_leaves(self._sealed_ids, -self._values)

    def __mul__(self, scalar: ArrayLike) -> "SparseGrad":
        return self._scaled(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SparseGrad":
        return self._scaled(operator.truediv, scalar)

    def _scaled(self, op: Callable, scalar: ArrayLike) -> "SparseGrad":
        if isinstance(scalar, SparseGrad) or jnp.ndim(scalar) != 0:
            raise TypeError(
                "A SparseGrad can only be multiplied or divided by a scalar, not by "
                f"shape {np.shape(scalar)}. Work on its `values`, or call `to_dense()`."
            )
        check_may_change(self)
        return self._mapped(lambda values: op(values, scalar))

    def _mapped(self, linear: Callable) -> "SparseGrad":
        values = linear(self._values)
        if values.dtype != jnp.float16:
            return self._with_leaves(self._sealed_ids, values)
        if self._batch_shape:
            return jax.vmap(lambda grad: grad._mapped(linear))(self)
        # Sum repeats first: a term may under- or overflow float16 though the sum fits.
        summed = entries(self).coalesced()
        sums = linear(summed.values).astype(values.dtype).reshape(values.shape)
        ids = summed.ids.reshape(self._ids_shape)
        return self._with_leaves(sealing.seal(ids, summed.stamp), sums)

    def _with_leaves(self, sealed_ids: jax.Array, values: jax.Array) -> "SparseGrad":
        _, static = self.tree_flatten()
        return self.tree_unflatten(static, (sealed_ids, values, self._stored))

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A SparseGrad is not an array. Call `to_dense()` to get one, or "
            "`sparse_optax.global_norm` for its norm."
        )

    def __repr__(self) -> str:
        ids = self._sealed_ids
        if isinstance(ids, jax.Array | np.ndarray) and not jax_internals.is_traced(ids):
            with jax.ensure_compile_time_eval():
                ids = self.indices
        elif hasattr(ids, "shape"):
            ids = f"int32{list(ids.shape)}"
        num_rows = self._row_dims if self.row_axes > 1 else self.num_rows
        return f"SparseGrad({ids}, {self._values!r}, num_rows={num_rows})"

    def __reduce__(self) -> tuple:
        (sealed, *arrays), sizes = self.tree_flatten()
        return _unpickled, (sizes, sealing.words_of(sealed), *arrays)

    def tree_flatten_with_keys(self) -> tuple[tuple, tuple]:
        children, sizes = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, ("indices", "values", "stored"))
        return tuple(zip(keys, children, strict=True)), sizes

    def tree_flatten(self) -> tuple[tuple, tuple]:
        children = self._sealed_ids, self._values, self._stored
        return children, (self._row_dims, self._id_ndim, self._is_final, self._notes)

    @classmethod
    def tree_unflatten(cls, sizes: tuple, children: Sequence[PyTree]) -> Self:
        grad = object.__new__(cls)
        grad._row_dims, grad._id_ndim, grad._is_final, grad._notes = sizes
        sealed, grad._values, grad._stored = children
        grad._sealed_ids = sealing.resealed(sealed)
        grad._entries = None
        if grad._is_final and sealing.was_zeroed(sealed):
            raise checks.dropped_after_exact(f"A SparseGrad of shape {grad.shape}")
        return grad


def _unpickled(sizes: tuple, words: jax.Array, *arrays: object) -> SparseGrad:
    return SparseGrad.tree_unflatten(sizes, (sealing.from_words(words), *arrays))


def to_dense(tree: PyTree) -> PyTree:
    """Replaces each `SparseGrad` in `tree` with its dense array.

    Examples:
        >>> so.to_dense({"table": so.SparseGrad([1], [5.0], 3), "bias": 2.0})
        {'bias': 2.0, 'table': Array([0., 5., 0.], dtype=float32)}
    """
    return trees.map_nodes(lambda grad: grad.to_dense(), SparseGrad, tree)


def is_sparse(x: object) -> bool:
    return isinstance(x, SparseGrad)


def is_final(x: object) -> bool:
    return isinstance(x, SparseGrad) and x._is_final


def check_may_change(x: object, where: str | None = None) -> None:
    if isinstance(x, SparseGrad) and x._is_final:
        raise checks.changed_after_exact(where or f"A SparseGrad of shape {x.shape}")


def for_table(update: SparseGrad, table: ArrayLike) -> SparseGrad:
    """If `table` has 16 bits, stores the old rows that `update.values` needs to round.

    It is `old + update` that must fit in 16 bits, so rounding depends on the old rows.
    """
    if not dtypes.has_16_bits(table):
        return update
    return from_entries(listed := entries(update), listed.rows_of(table))


def from_entries(listed: Entries, stored: jax.Array | None = None) -> SparseGrad:
    children = sealing.seal(listed.ids, listed.stamp), listed.values, stored
    static = listed.row_dims, 1, listed.is_final, listed.notes
    grad = SparseGrad.tree_unflatten(static, children)
    grad._entries = listed
    return grad


def entries(grad: SparseGrad) -> Entries:
    """Returns `grad` as `Entries`, without the rounding that `grad.values` applies."""
    if grad._entries:
        return grad._entries
    check_well_formed(grad, "SparseGrad")
    ids, stamp = sealing.unseal(grad._sealed_ids)
    parts = []
    if ids.ndim and split.is_split(grad._values):
        ids = ids if split.is_split(ids) else shards.replicate_leading(ids, ids.ndim)
        shape = ids.size, *grad._values.shape[ids.ndim :]
        own = split.reshaped(ids, shape[:1]), split.reshaped(grad._values, shape)
        parts.append(Arrays(ids=own[0], values=own[1]))
    values = shards.replicate_leading(grad._values, ids.ndim)
    values = values.reshape(ids.size, *values.shape[ids.ndim :])
    ids = shards.replicate_leading(ids, ids.ndim).reshape(ids.size)
    return Entries(
        ids, values, grad._row_dims, stamp, is_final=grad._is_final, notes=grad._notes
    ).with_parts(parts)


def check_well_formed(grad: SparseGrad, where: str) -> None:
    """Raises unless `grad` has one row per id. A `tree.map` may have broken that."""
    checks.check_values(grad._ids_shape, grad._values, where)
