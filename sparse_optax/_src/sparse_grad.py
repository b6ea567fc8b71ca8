"""The `SparseGrad` type."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src import ids as ids_lib
from sparse_optax._src.rows import ops, rounding, shards, xla


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """What the maker of a `SparseGrad` knew about it.

    This is no part of the pytree, where it would make the branches of a `cond`
    differ. It is forgotten at the edge of a `jit`, so results never rely on it.

    Attributes:
        unique: No id repeats, and padding holds zeros.
        pooled: A flat array whose rows, each repeated equally often, are the values.
        table: The parameters that an optimizer computed this update for.
        applied: `table + self`, which the optimizer's kernel writes on the way.
        rounded: The values lead exactly to rounded 16-bit rows.
        lacks_params: The optimizer would have rounded, had it seen the table.
    """

    unique: bool = False
    pooled: jax.Array | None = None
    table: Any = None
    applied: jax.Array | None = None
    rounded: bool = False
    lacks_params: bool = False


@jax.tree_util.register_pytree_with_keys_class
class SparseGrad:
    """An array of `num_rows` rows that is zero but for the listed ones.

    Gradients and updates of embedding tables both have this type. It is a
    pytree, and supports `a + b`, `a - b`, `-a`, `*` and `/` by a scalar, and
    `table + a`, a scatter-add that keeps the table's dtype. Code that maps
    arithmetic over its leaves, as stock optax does, raises instead of
    corrupting the ids.

    Args:
        indices: Row numbers, of any integer dtype and shape. Repeats are summed.
            A negative id is padding and touches nothing, whatever its values
            hold. An id at or past `num_rows` raises `IndexError`; under `jit`
            it is dropped, and `checkify`'s user checks report it.
        values: One row per id: `values.shape == indices.shape + row_shape`.
        num_rows: The number of rows of the dense array, below 2^31.

    Examples:
        >>> g = so.SparseGrad([2, 0, 2, -1], [1.0, 2.0, 3.0, 9.0], num_rows=4)
        >>> print(g.to_dense())
        [2. 0. 4. 0.]
        >>> print(jnp.ones(4) + 0.5 * g)
        [2. 1. 3. 1.]
    """

    __slots__ = ("_known", "_num_rows", "_sealed_ids", "_values")
    __array_ufunc__ = None  # makes NumPy leave `table + self` to us

    def __init__(self, indices: Any, values: Any, num_rows: int) -> None:
        indices = ids_lib.as_integers(indices, "The indices of a SparseGrad")
        self._num_rows = _checked_num_rows(num_rows)
        self._values = jnp.asarray(values)
        check_values(indices.shape, self._values, "SparseGrad")
        self._sealed_ids = ids_lib.seal(ids_lib.checked(indices, self._num_rows))
        self._known = Known()

    @property
    def indices(self) -> jax.Array:
        """The ids, as int32, with -1 for padding and for dropped ids."""
        return ids_lib.unseal(self._sealed_ids)

    @property
    def values(self) -> jax.Array:
        """One row per id."""
        return self._values

    @property
    def num_rows(self) -> int:
        """The number of rows of the dense array."""
        return self._num_rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return (self._num_rows, *self._values.shape[self._sealed_ids.ndim :])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dense array."""
        return self._values.dtype

    def to_dense(self) -> jax.Array:
        """Returns the dense array. Repeats are summed in float32 or wider."""
        return ops.add(jnp.zeros(self.shape, self.dtype), *entries(self))

    def coalesce(self, reduce: Literal["sum", "mean"] = "sum") -> "SparseGrad":
        """Returns this gradient with flat indices, none of them repeated.

        Each id keeps its first slot, which gets the sum or the mean of its
        rows. The other slots become padding, so shapes stay static. 16-bit
        values come back as float32, which holds their sums.

        Examples:
            >>> g = so.SparseGrad([2, 0, 2], [1.0, 2.0, 3.0], 4).coalesce("mean")
            >>> print(g.indices, g.values)
            [ 2  0 -1] [2. 2. 0.]
        """
        if reduce not in ("sum", "mean"):
            raise ValueError(f"reduce must be 'sum' or 'mean', but is {reduce!r}.")
        if self._known.unique:
            return self
        ids, values = entries(self)
        unique_ids, sums = ops.coalesce(ids, values)
        if reduce == "mean":
            _, counts = ops.coalesce(ids, jnp.ones(ids.shape, jnp.float32))
            sums = sums / xla.per_entry(jnp.maximum(counts, 1), sums)
        return from_entries(unique_ids, sums, self._num_rows, unique=True)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, SparseGrad):
            return concatenate(self, other)
        if isinstance(other, int) and other == 0:  # the start of `sum`
            return self
        if not isinstance(other, jax.Array | np.ndarray):
            return NotImplemented
        return _add_to_table(other, self)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return other + -self

    def __neg__(self) -> "SparseGrad":
        return self._scaled(operator.mul, -1)

    def __mul__(self, scalar: ArrayLike) -> "SparseGrad":
        return self._scaled(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "SparseGrad":
        return self._scaled(operator.truediv, scalar)

    def _scaled(self, op: Callable, scalar: Any) -> "SparseGrad":
        if isinstance(scalar, SparseGrad) or jnp.ndim(scalar) != 0:
            raise TypeError(
                "A SparseGrad can only be multiplied or divided by a scalar, not by "
                f"shape {np.shape(scalar)}. Work on its `values`, or call `to_dense()`."
            )
        check_not_rounded(self, "The SparseGrad")
        values = op(self._values, scalar)
        return self.tree_unflatten(self._num_rows, (self._sealed_ids, values))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A SparseGrad is not an array. Call `to_dense()` to get one.")

    def __repr__(self) -> str:
        ids = self._sealed_ids
        if isinstance(ids, jax.Array) and not ids_lib.is_traced(ids):
            with jax.ensure_compile_time_eval():
                ids = self.indices
        elif hasattr(ids, "shape"):
            ids = f"int32{list(ids.shape)}"
        return f"SparseGrad({ids}, {self._values!r}, num_rows={self._num_rows})"

    def __reduce__(self) -> tuple:
        return SparseGrad, (self.indices, self._values, self._num_rows)

    def tree_flatten_with_keys(self) -> tuple[tuple, int]:
        key = jax.tree_util.GetAttrKey
        children = (key("indices"), self._sealed_ids), (key("values"), self._values)
        return children, self._num_rows

    def tree_flatten(self) -> tuple[tuple, int]:
        return (self._sealed_ids, self._values), self._num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: int, children: Any) -> Self:
        grad = object.__new__(cls)
        grad._sealed_ids, grad._values = children
        grad._num_rows, grad._known = num_rows, Known()
        return grad


def to_dense(tree: Any) -> Any:
    """Replaces each `SparseGrad` in `tree` with its dense array.

    Examples:
        >>> so.to_dense({"table": so.SparseGrad([1], [5.0], 3), "bias": 2.0})
        {'bias': 2.0, 'table': Array([0., 5., 0.], dtype=float32)}
    """
    densify = lambda x: x.to_dense() if is_sparse(x) else x
    return jax.tree.map(densify, tree, is_leaf=is_sparse)


def is_sparse(x: Any) -> bool:
    return isinstance(x, SparseGrad)


def known(grad: SparseGrad) -> Known:
    return grad._known


def from_entries(
    ids: jax.Array, values: jax.Array, num_rows: int, **facts: Any
) -> SparseGrad:
    """A `SparseGrad` of int32 ids that already lie in `[-1, num_rows)`."""
    grad = SparseGrad.tree_unflatten(num_rows, (ids_lib.seal(ids), values))
    grad._known = Known(**facts)
    return grad


def forget_rounding(update: Any) -> Any:
    """`update`, free to be changed again."""
    if not is_sparse(update) or not update._known.rounded:
        return update
    return from_entries(update.indices, update.values, update.num_rows, unique=True)


def flat_entries(grad: SparseGrad) -> tuple[jax.Array, jax.Array]:
    """A vector of ids and one row for each, with Explicit batch axes gathered."""
    ids = grad.indices
    values = shards.replicate_leading(grad.values, ids.ndim)
    ids = shards.replicate_leading(ids, ids.ndim)
    return ids.reshape(-1), values.reshape(ids.size, *grad.shape[1:])


def entries(grad: SparseGrad) -> tuple[jax.Array, jax.Array]:
    """`flat_entries` for `rows.ops`, which also takes values that are still pooled."""
    ids, values = flat_entries(grad)
    return ids, values if grad._known.pooled is None else grad._known.pooled


def concatenate(*grads: SparseGrad) -> SparseGrad:
    """The sum of `grads`, as one list of entries."""
    for grad in grads:
        check_not_rounded(grad, "The SparseGrad")
        if grad.shape != grads[0].shape:
            raise ValueError(
                f"Cannot add SparseGrads of shapes {grads[0].shape} and {grad.shape}. "
                "They must have the same num_rows and row shape."
            )
    ids, values = zip(*map(flat_entries, grads), strict=True)
    dtype = values[0].dtype
    if any(v.dtype != dtype for v in values):
        dtype = rounding.wide_dtype(*(v.dtype for v in values))
    joined = jnp.concatenate([v.astype(dtype) for v in values])
    return from_entries(jnp.concatenate(ids), joined, grads[0].num_rows)


def _add_to_table(table: jax.Array | np.ndarray, grad: SparseGrad) -> Any:
    check_fits(grad, table, "table + SparseGrad")
    facts = grad._known
    if facts.lacks_params and rounding.is_16_bit(table.dtype):
        raise needs_params_to_round("table + SparseGrad", table.dtype)
    if table is facts.table and facts.applied is not None:
        return facts.applied
    if isinstance(table, np.ndarray) and not ids_lib.is_traced(grad):
        # On the host, so that a float64 table stays one when x64 is off.
        ids, values = jax.device_get(flat_entries(grad.coalesce()))
        if not ids_lib.is_traced(ids):
            total = table.copy()
            total[ids[ids >= 0]] = table[ids[ids >= 0]] + values[ids >= 0]
            return total
    return ops.add(jnp.asarray(table), *entries(grad), unique=facts.unique)


def _checked_num_rows(num_rows: Any) -> int:
    try:
        num_rows = operator.index(num_rows)
    except TypeError:
        raise TypeError(
            f"SparseGrad: num_rows must be a static integer, but is {num_rows!r}. "
            "Pass `table.shape[0]`."
        ) from None
    if not 0 <= num_rows <= ids_lib.MAX_ROWS:
        raise ValueError(
            f"SparseGrad: num_rows is {num_rows}, but must be between 0 and "
            f"{ids_lib.MAX_ROWS}. Split a longer table into several."
        )
    return num_rows


def check_float(x: Any, where: str, what: str) -> None:
    if not rounding.is_float(x.dtype):
        raise TypeError(
            f"{where}: {what} has dtype {x.dtype}. Cast it to float32, float64, "
            "bfloat16 or float16, or leave it out of training."
        )


def check_values(ids_shape: tuple[int, ...], values: Any, where: str) -> None:
    check_float(values, where, "the array of values")
    if values.shape[: len(ids_shape)] != ids_shape:
        raise ValueError(
            f"{where}: values of shape {values.shape} do not fit indices of shape "
            f"{ids_shape}. Give one row per id: values.shape == indices.shape + "
            "row_shape."
        )


def check_fits(grad: Any, table: Any, where: str) -> None:
    """Raises unless `grad`, sparse or dense, is a gradient of `table`."""
    check_float(table, where, "the parameter")
    if is_sparse(grad) and table.ndim and grad.num_rows != table.shape[0]:
        raise ValueError(
            f"{where}: the gradient has num_rows={grad.num_rows}, but the table has "
            f"{table.shape[0]} rows. Build it with num_rows=table.shape[0]."
        )
    if grad.shape != table.shape:
        raise ValueError(
            f"{where}: the gradient stands for shape {grad.shape}, but the parameter "
            f"has shape {table.shape}. Give it rows of shape {table.shape[1:]}."
        )


def check_gradient(grad: Any, where: str) -> None:
    """Raises unless `grad` is well formed, which a mapped pytree may not be."""
    if is_sparse(grad):
        check_values(grad._sealed_ids.shape, grad.values, where)
    else:
        check_float(grad, where, "the gradient")


def check_not_rounded(update: Any, where: str) -> None:
    if is_sparse(update) and update._known.rounded:
        raise ValueError(
            f"{where} is an update that was already rounded for a 16-bit table; "
            "changing it now would bias or freeze training. Put the stages in "
            "`sparse_optax.chain`, which rounds once, after the last of them."
        )


def needs_params_to_round(where: str, dtype: Any) -> ValueError:
    return ValueError(
        f"{where}: the table is {dtype}, and stochastic rounding has to read it. "
        "Call `tx.update(grads, state, params)`, or pass rounding='nearest'."
    )
