"""Lookups that know about padding: `lookup` and `embedding_bag`."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import ArrayLike

from sparse_optax._src.base import checks, dtypes, jax_internals
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.quantized import table as quantized
from sparse_optax._src.quantized.table import QuantizedTable
from sparse_optax._src.rows import earlier_reads, ops, placement, repeats, shards, split
from sparse_optax._src.rows.arrays import listed_only, per_entry, weighted

# Ids as the user gives them. A list may have None where an id is missing.
Ids: TypeAlias = ArrayLike | Sequence[object]
_Table: TypeAlias = jax.Array | QuantizedTable

_BAD_OFFSETS = (
    "embedding_bag: offsets must rise from 0 to at most the {} ids, but offset {} is "
    "{}. Give the position at which each bag starts: `cumsum(lengths) - lengths`."
)
_max = functools.partial(jnp.max, initial=-jnp.inf)


def lookup(
    table: ArrayLike | QuantizedTable, ids: Ids, *, padding_id: int | None = None
) -> jax.Array:
    """Returns the rows of `table` at `ids`, where a negative id is padding.

    Padding reads zeros and trains nothing. In `table[ids]`, -1 would be the last row.

    Args:
        table: A float or complex array with one row per id, or a `QuantizedTable`.
        ids: Integers of any shape. An id at or past the end raises `IndexError`;
            under `jit` it counts as padding, and `checkify` reports it. Gaps in a
            list, a masked array or a dataframe's column are padding.
        padding_id: An id that counts as padding too, such as 0.

    Returns:
        An array of shape `ids.shape + table.shape[1:]` and the table's dtype.

    Examples:
        >>> print(so.lookup(jnp.array([10.0, 20.0, 30.0]), jnp.array([2, -1, 0])))
        [30.  0. 10.]
    """
    rows = _gather(*_checked(table, ids, padding_id, "lookup"))
    return earlier_reads.noted(table, rows)


def embedding_bag(
    table: ArrayLike | QuantizedTable,
    ids: Ids,
    *,
    weights: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    combiner: Literal["sum", "mean", "sqrtn", "max"] = "sum",
    padding_id: int | None = None,
) -> jax.Array:
    """Looks up bags of ids, and combines the rows of each bag into one.

    A bag gives `sum(w * row)`, divided by `sum(w)` for `"mean"` and by
    `sqrt(sum(w**2))` for `"sqrtn"`; `"max"` gives the largest of each column. A
    negative id is padding: it adds nothing, is not counted and trains nothing. An
    empty bag, or one whose divisor is 0, gives zeros. Sums are taken in float32 or
    wider.

    Args:
        table: A float or complex array with one row per id, or a `QuantizedTable`.
        ids: Integers. Each bag lies along the last axis, unless there are
            `offsets`. Ids past the end are treated as in `lookup`.
        weights: One weight per id, 1 by default. They can be differentiated.
        offsets: For a vector of `ids`, the position at which each bag starts.
            They begin at 0 and never decrease; the last bag runs to the end. Bad
            offsets raise `ValueError`; under `jit`, `checkify` reports them.
        combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`. `"max"` takes no weights.
        padding_id: An id that counts as padding too, such as 0.

    Returns:
        One row per bag, in the table's dtype. The leading axes are
        `ids.shape[:-1]`, or `offsets.shape`.

    Examples:
        >>> table = jnp.array([10.0, 20.0, 30.0])
        >>> print(so.embedding_bag(table, [[0, 2], [1, -1]], combiner="mean"))
        [20. 20.]
        >>> print(so.embedding_bag(table, [0, 2, 1], offsets=[0, 2, 2]))
        [40.  0. 20.]
    """
    if combiner not in ("sum", "mean", "sqrtn", "max"):
        raise ValueError(
            f"embedding_bag: combiner is {combiner!r}. Use 'sum', 'mean', 'sqrtn' or "
            "'max'."
        )
    table, ids = _checked(table, ids, padding_id, "embedding_bag")
    if not ids.ndim:
        raise ValueError(
            "embedding_bag: ids is a scalar, but bags lie along its last axis. "
            "Use `lookup` for a single row."
        )
    if offsets is not None:
        ids = shards.replicate_leading(ids, 1)
        offsets = _checked_offsets(offsets, ids)
    if combiner == "max":
        if weights is not None or not dtypes.is_float(table.dtype):
            raise ValueError(
                "embedding_bag: combiner='max' takes no weights and no complex table. "
                "Use `lookup`, and combine the rows yourself."
            )
        return earlier_reads.noted(table, _largest(table, ids, offsets))

    dtype = jnp.finfo(dtypes.wide_dtype(table.dtype)).dtype
    if weights is not None:
        weights = jnp.where(ids >= 0, _checked_weights(weights, ids), 0).astype(dtype)
    total = _pool(table, ids, weights, offsets)
    if combiner != "sum":
        factors = (ids >= 0).astype(dtype) if weights is None else weights
        size = _totals(factors if combiner == "mean" else factors**2, offsets)
        is_empty = per_entry(size == 0, total)
        size = jnp.where(is_empty, 1, per_entry(size, total))
        divisor = size if combiner == "mean" else size**0.5
        total = jnp.where(is_empty, 0, total / divisor)
    return earlier_reads.noted(table, total.astype(table.dtype))


def _totals(factors: jax.Array, offsets: jax.Array | None) -> jax.Array:
    """Sums `factors` within each bag, in a deterministic order."""
    if offsets is None:
        return factors.sum(-1)
    factors = shards.replicate_leading(factors, 1)
    only_row = jnp.zeros_like(factors, jnp.int32)
    return _pool(jnp.ones(1, factors.dtype), only_row, factors, offsets)


def _largest(table: _Table, ids: jax.Array, offsets: jax.Array | None) -> jax.Array:
    rows = listed_only(ids, _gather(table, ids), -jnp.inf)
    largest = _reduce_bags(_max, ids, offsets, rows)
    counts = _totals((ids >= 0).astype(jnp.float32), offsets)
    return jnp.where(per_entry(counts > 0, largest), largest, 0)


def _checked(
    given: ArrayLike | QuantizedTable, ids: Ids, padding_id: object, where: str
) -> tuple[_Table, jax.Array]:
    if isinstance(given, QuantizedTable):
        table: _Table = quantized.checked(given, where)
    else:
        table = jnp.asarray(given)
    checks.check_inexact(table, where, "the table")
    if not table.shape:
        raise ValueError(f"{where}: the table is a scalar. Give it one row per id.")
    ids = ids_lib.as_integers(ids, f"{where}: ids")
    if not isinstance(padding_id, numbers.Integral | None):
        raise TypeError(
            f"{where}: padding_id must be a Python integer, but is {padding_id!r}."
        )
    info, xp = jnp.iinfo(ids.dtype), jnp if isinstance(ids, jax.Array) else np
    if padding_id is None or not info.min <= int(padding_id) <= info.max:
        return table, ids_lib.checked(ids, table.shape[0])
    # `padding_id` may lie past the end, so hide it from the check of the range.
    is_padding = ids == ids.dtype.type(padding_id)
    ids = ids_lib.checked(xp.where(is_padding, 0, ids), table.shape[0])
    return table, jnp.where(is_padding, -1, ids)


def _checked_weights(weights: ArrayLike, ids: jax.Array) -> jax.Array:
    try:
        weights = jnp.asarray(weights)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"embedding_bag: weights must be an array of the ids' shape {ids.shape}. "
            "Pad lists of different lengths; the weights of padding are ignored."
        ) from error
    if weights.shape != ids.shape:
        raise ValueError(
            f"embedding_bag: weights have shape {weights.shape}, but ids have shape "
            f"{ids.shape}. Give one weight per id."
        )
    aval = jax.typeof(ids)
    return placement.sharded(weights, aval, *placement.partitions(aval))


def _checked_offsets(offsets: Any, ids: jax.Array) -> jax.Array:
    offsets = ids_lib.as_integers(offsets, "embedding_bag: offsets")
    if ids.ndim != 1 or offsets.ndim != 1:
        raise ValueError(
            f"embedding_bag: with offsets, both they and the ids must be vectors, but "
            f"their shapes are {offsets.shape} and {ids.shape}. Leave out the offsets "
            "for bags of one length."
        )
    check = functools.partial(_check_rising, ids.size)
    if offsets.size and jax_internals.is_traced(offsets):
        jax_internals.check_under_checkify(check, shards.replicate_leading(offsets, 1))
    elif offsets.size:
        check(_require, np.asarray(offsets))
    offsets = shards.replicate_leading(jnp.asarray(offsets).astype(jnp.int32), 1)
    # Under `jit`, bad offsets cannot raise an error. Make them non-decreasing, so that
    # the forward and backward passes still put each id in the same bag.
    return jax.lax.cummax(jnp.maximum(offsets, 0))


def _check_rising(
    count: int, require: Callable, offsets: jax.Array | np.ndarray
) -> None:
    xp = jnp if isinstance(offsets, jax.Array) else np
    offsets = offsets.astype(np.int32) if offsets.dtype.itemsize < 4 else offsets
    is_bad = xp.concatenate([offsets[:1] != 0, offsets[1:] < offsets[:-1]])
    is_bad |= offsets > count
    first = is_bad.argmax()
    message = _BAD_OFFSETS.format(count, "{}", "{}")
    require(~is_bad.any(), message, first, offsets[first])


def _require(holds: np.bool_, message: str, *values: object) -> None:
    if not holds:
        raise ValueError(message.format(*values))


def _reduce_bags(
    reduce: Callable, ids: jax.Array, offsets: jax.Array | None, entries: jax.Array
) -> jax.Array:
    if offsets is None:
        return reduce(entries, ids.ndim - 1)

    def by_segment(offsets: jax.Array, entries: jax.Array) -> jax.Array:
        count = entries.shape[0]
        if count == 0:  # JAX skips an empty scatter, which would lose the gradient
            shape = offsets.shape + entries.shape[1:]
            return jnp.broadcast_to(reduce(entries, 0), shape)
        segments = jax.ops.segment_max if reduce is _max else jax.ops.segment_sum
        return segments(entries, repeats.bags_of(offsets, count), offsets.size)

    spec = placement.partitions(jax.typeof(entries))
    return _with_result_spec(by_segment, spec, offsets, entries)


def _with_result_spec(fn: Callable, spec: tuple, *operands: jax.Array) -> jax.Array:
    """Calls `fn` and shards its result by `spec`, as JAX cannot infer that sharding."""
    mesh = shards.mesh_of(*operands)
    if not mesh.explicit_axes:
        return fn(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        axes, sharding = mesh.explicit_axes, jax.P(*spec)
        return jax.sharding.auto_axes(axes=axes, out_sharding=sharding)(fn)(*operands)


def _rows_spec(table: _Table, ids_spec: tuple) -> tuple:
    """Returns the spec of `table[ids]`. Its columns avoid the ids' mesh axes."""
    taken = placement.axis_names(*ids_spec)
    stored = table.codes if isinstance(table, QuantizedTable) else table
    columns = [
        tuple(name for name in placement.axis_names(entry) if name not in taken) or None
        for entry in placement.partitions(jax.typeof(stored))[1:]
    ]
    return (*ids_spec, *columns)


def _flat(x: jax.Array, kept: int) -> jax.Array:
    outer, inner = x.shape[: x.ndim - kept], x.shape[x.ndim - kept :]
    x = x if split.is_split(x) else shards.replicate_leading(x, x.ndim)
    return split.reshaped(x, (math.prod(outer), *inner))


def _read(op: Callable, table: _Table, *args: jax.Array | None) -> jax.Array:
    """Runs `ops.gather` or `ops.pool` on either kind of table."""
    if isinstance(table, QuantizedTable):
        return quantized.read(op, table, *args)
    return op(table, *args)


def _laid_out(rows: jax.Array, table: _Table, like: jax.Array, ndim: int) -> jax.Array:
    """Gives flat `rows` the shape and sharding of `like` on the first `ndim` axes."""
    spec = _rows_spec(table, placement.partitions(jax.typeof(like))[:ndim])
    rows = split.reshaped(rows, like.shape[:ndim] + table.shape[1:])
    return placement.sharded(rows, jax.typeof(rows), *spec)


def _index(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Looks up rows as `_gather` does, but with a gather that JAX can transpose."""
    row_axes = tuple(range(ids.ndim, ids.ndim + table.ndim - 1))

    def index(table: jax.Array, ids: jax.Array) -> jax.Array:
        if not len(table):
            return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
        dims = jax.lax.GatherDimensionNumbers(row_axes, (0,), (0,))
        row = (1, *table.shape[1:])
        starts = ids[..., None]
        return jax.lax.gather(table, starts, dims, row, mode="fill", fill_value=0)

    spec = _rows_spec(table, placement.partitions(jax.typeof(ids)))
    return _with_result_spec(index, spec, table, ids)


@jax.custom_jvp
def _gather(table: _Table, ids: jax.Array) -> jax.Array:
    return _laid_out(_read(ops.gather, table, _flat(ids, 0)), table, ids, ids.ndim)


@_gather.defjvp
def _gather_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    rows = _gather(*primals)
    if isinstance(primals[0], QuantizedTable):
        return rows, jnp.zeros_like(rows)  # `quantized.checked` refuses a true tangent
    return rows, _index(tangents[0], primals[1])


@jax.custom_jvp
def _pool(
    table: _Table,
    ids: jax.Array,
    weights: jax.Array | None,
    offsets: jax.Array | None,
) -> jax.Array:
    kept = int(offsets is None)
    weights = None if weights is None else _flat(weights, kept)
    sums = _read(ops.pool, table, _flat(ids, kept), weights, offsets)
    if offsets is None:
        return _laid_out(sums, table, ids, ids.ndim - 1)
    return _laid_out(sums, table, offsets, 1)


def _pool_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    table, ids, weights, offsets = primals
    is_given = lambda x: not (x is None or isinstance(x, SymbolicZero | QuantizedTable))
    terms = []
    if is_given(tangents[0]):
        terms.append(weighted(dtypes.widen(_index(tangents[0], ids)), weights))
    if is_given(tangents[2]):
        terms.append(weighted(dtypes.widen(_gather(table, ids)), tangents[2]))
    pooled = _pool(*primals)
    if not terms:
        return pooled, jnp.zeros_like(pooled)
    tangent = _reduce_bags(jnp.sum, ids, offsets, functools.reduce(jnp.add, terms))
    return pooled, placement.like(tangent, jax.typeof(pooled))


_pool.defjvp(_pool_jvp, symbolic_zeros=True)
