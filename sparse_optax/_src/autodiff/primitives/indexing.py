"""Lookups of whole rows, and their transposes, where sparse gradients begin."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode as Mode

from sparse_optax._src import dtypes, jax_internals, jaxprs
from sparse_optax._src import ids as ids_lib
from sparse_optax._src.autodiff import placement, values
from sparse_optax._src.autodiff.interpreter import Evaluator, Interpreter, Shape
from sparse_optax._src.autodiff.primitives import arithmetic
from sparse_optax._src.autodiff.values import Bags, Repeated, Sparse, Table
from sparse_optax._src.entries import Known
from sparse_optax._src.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.arrays import listed_only, per_entry

_MODES = (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)


def written_shapes(jaxpr: Jaxpr) -> set[Shape]:
    """The shapes of the arrays in `jaxpr` that may be the gradient of a lookup."""
    shapes = set()
    for eqn in jaxprs.equations(jaxpr):
        if _writes_rows(eqn):
            shapes.add(eqn.outvars[0].aval.shape)
        elif eqn.primitive.name == "shard_map":
            local = written_shapes(eqn.params["jaxpr"])
            body, _ = jax_internals.open_up(eqn.params["jaxpr"])
            pairs = zip(body.outvars, eqn.outvars, strict=True)
            shapes |= {out.aval.shape for v, out in pairs if v.aval.shape in local}
    return shapes


def _is_one_row(window: Sequence[int], table: Aval) -> bool:
    has_rows = table.ndim and isinstance(table.shape[0], int) and table.size != 0
    fits = has_rows and table.shape[0] <= ids_lib.MAX_ROWS
    return bool(fits) and tuple(window) == (1, *table.shape[1:])


def _writes_rows(eqn: Eqn) -> bool:
    name, avals = eqn.primitive.name, [v.aval for v in eqn.invars]
    if name == "dynamic_update_slice":
        return _is_one_row(avals[1].shape, avals[0])
    if name == "pad":
        (before, after, _), *columns = eqn.params["padding_config"] or [(-1, -1, 0)]
        only_adds_rows = min(before, after) >= 0 and not np.any(columns)
        return only_adds_rows and _is_one_row(avals[0].shape, eqn.outvars[0].aval)
    if name != "scatter-add":
        return False
    dims = eqn.params["dimension_numbers"]
    if dims.operand_batching_dims or 0 not in dims.scatter_dims_to_operand_dims:
        return False
    sizes = (avals[2].shape[axis] for axis in dims.update_window_dims)
    inserted = dims.inserted_window_dims
    window = [1 if axis in inserted else next(sizes) for axis in range(avals[0].ndim)]
    return eqn.params["mode"] in _MODES and _is_one_row(window, avals[0])


def _row_ids(starts: Any, axes: Sequence[int], table: Aval, clip: bool) -> jax.Array:
    """Flat ids from XLA's start indices, whose last axis lists the table's `axes`.

    A window that sticks out of the table is moved inside if `clip`, else dropped.
    """
    starts = placement.sharded(jnp.asarray(values.dense(starts)), table)
    starts = starts.reshape(math.prod(starts.shape[:-1]), len(axes))
    starts = starts.astype(jnp.int32) if starts.dtype.itemsize < 4 else starts
    ids = starts[:, axes.index(0)]
    if clip:
        return jnp.clip(ids, 0, table.shape[0] - 1).astype(jnp.int32)
    ids = ids_lib.pad_out_of_range(ids, table.shape[0])
    for position, axis in enumerate(axes):
        if axis:
            ids = jnp.where(starts[:, position] == 0, ids, -1)
    return ids


def _single_id(start: Any, table: Aval) -> jax.Array:
    return _row_ids(jnp.reshape(values.dense(start), 1), (0,), table, clip=True)


def _entries_first(ndim: int, row_axes: Sequence[int]) -> list[int]:
    """The axes of a lookup's result that follow the ids, and then the others."""
    return [*(axis for axis in range(ndim) if axis not in row_axes), *row_axes]


def _scatter_add(
    interp: Interpreter, eqn: Eqn, operand: Any, starts: Any, updates: Any
) -> Any:
    aval = eqn.outvars[0].aval
    if not (interp.may_be_sparse(aval) and _writes_rows(eqn)):
        return None
    dims, clip = eqn.params["dimension_numbers"], eqn.params["mode"] == Mode.CLIP
    ids = _row_ids(starts, dims.scatter_dims_to_operand_dims, aval, clip)

    order = _entries_first(eqn.invars[2].aval.ndim, dims.update_window_dims)
    id_axes = order[: len(order) - len(dims.update_window_dims)]
    entries = jnp.transpose(values.dense(updates), order)

    def flat(entries: jax.Array, count: int) -> jax.Array:
        entries = shards.replicate_leading(entries, len(id_axes))
        return placement.like_rows_of(entries.reshape(count, *aval.shape[1:]), aval)

    outer = len(id_axes)
    while (
        outer and isinstance(updates, Repeated) and id_axes[outer - 1] in updates.axes
    ):
        outer -= 1
    pooled = None
    if ids.size != 0 and (bags := math.prod(entries.shape[:outer])) != ids.size:
        firsts = (slice(None),) * outer + (slice(1),) * (len(id_axes) - outer)
        pooled = flat(shards.replicate_leading(entries, len(id_axes))[firsts], bags)
    rows = Sparse(
        aval,
        ids,
        flat(entries, ids.size),
        Known(pooled=pooled),
        is_gradient=interp.is_backward,
    )
    return arithmetic.add(interp, eqn, operand, rows)


def _one_row(interp: Interpreter, aval: Aval, start: Any, row: Any) -> Sparse:
    row = placement.like_rows_of(jnp.asarray(values.dense(row)), aval)
    return Sparse(
        aval,
        _single_id(start, aval),
        row,
        Known(unique=True),
        is_gradient=interp.is_backward,
    )


def _dynamic_update_slice(
    interp: Interpreter, eqn: Eqn, operand: Any, row: Any, *starts: Any
) -> Sparse | None:
    aval = eqn.outvars[0].aval
    if interp.may_be_sparse(aval) and _writes_rows(eqn) and values.is_zero(operand):
        return _one_row(interp, aval, starts[0], row)
    return None


def _pad(interp: Interpreter, eqn: Eqn, row: Any, padding: Any) -> Sparse | None:
    aval = eqn.outvars[0].aval
    if interp.may_be_sparse(aval) and _writes_rows(eqn) and values.is_zero(padding):
        return _one_row(interp, aval, np.int32(eqn.params["padding_config"][0][0]), row)
    return None


def _read(table: Table, ids: jax.Array) -> jax.Array:
    """The rows at `ids`, cast as the whole table would have been."""
    rows = ops.gather(table.source, ids)
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return rows


def _gather(interp: Interpreter, eqn: Eqn, table: Any, starts: Any) -> Any:
    dims, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    if not (
        isinstance(table, Table)
        and _is_one_row(eqn.params["slice_sizes"], eqn.invars[0].aval)
        and mode in _MODES
        and 0 in dims.start_index_map
        and not dims.operand_batching_dims
    ):
        return None
    stored, result = jax.typeof(table.source), eqn.outvars[0].aval
    order = _entries_first(result.ndim, dims.offset_dims)
    shape = [result.shape[axis] for axis in order]
    fills = mode == Mode.FILL_OR_DROP
    fill = np.asarray(eqn.params["fill_value"] if fills else 0, result.dtype)

    with placement.on_mesh_of(stored):
        ids = _row_ids(starts, dims.start_index_map, stored, clip=not fills)
        rows = _read(table, ids)
        rows = rows if fill == 0 else listed_only(ids, rows, fill)
        rows = rows.reshape(shape).transpose(np.argsort(order).tolist())
    rows = placement.like(rows, result)

    axis = result.ndim - len(dims.offset_dims) - 1
    if axis < 0 or order != sorted(order) or table.casts or ids.size == 0:
        return rows

    def pool() -> jax.Array:
        with placement.on_mesh_of(stored):
            bags = ids.reshape(-1, shape[axis])
            sums = ops.pool(table.source, bags)
            if fill != 0:
                missing = per_entry((bags < 0).sum(1, dtype=sums.dtype), sums)
                filling = missing * fill.astype(dtypes.wide_dtype(fill.dtype))
                sums = jnp.where(missing > 0, sums + filling, sums)
            return sums.reshape(shape[:axis] + shape[axis + 1 :])

    return Bags(rows, axis, pool)


def _read_one_row(eqn: Eqn, table: Any, start: Any) -> jax.Array | None:
    result = eqn.outvars[0].aval
    if not (isinstance(table, Table) and _is_one_row(result.shape, eqn.invars[0].aval)):
        return None
    stored = jax.typeof(table.source)
    with placement.on_mesh_of(stored):
        row = _read(table, _single_id(start, stored))
    return placement.like(row, result)


def _dynamic_slice(interp: Interpreter, eqn: Eqn, table: Any, *starts: Any) -> Any:
    return _read_one_row(eqn, table, starts[0]) if starts else None


def _slice(interp: Interpreter, eqn: Eqn, table: Any) -> Any:
    starts = eqn.params["start_indices"]
    return _read_one_row(eqn, table, np.asarray(starts[0])) if starts else None


EVALUATORS: dict[str, Evaluator] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
}
