"""Sums of looked-up rows and their gradients, without an array of all the rows."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode as Mode

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.selection import without
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import (
    Annotated,
    Bags,
    Computed,
    Repeated,
    Taken,
    Weighted,
)
from sparse_optax._src.rewrite.interpreter import Interpreter, Results
from sparse_optax._src.rewrite.values import Value
from sparse_optax._src.rows import ops, placement, shards, split
from sparse_optax._src.rows.arrays import Arrays, Mapped, Pooled, per_entry


def looked_up(
    rows: jax.Array,
    table: jax.Array | Mapped,
    ids: jax.Array,
    axis: int,
    fill: np.ndarray,
) -> Bags:
    """Wraps `rows` as `Bags`. `rows` is `table[ids]`, with `fill` where an id is -1."""

    def pool(weights: jax.Array | None) -> jax.Array:
        stored = table.operands.table if isinstance(table, Mapped) else table
        with placement.on_mesh_of(jax.typeof(ids)):
            bags = ids.reshape(-1, rows.shape[axis])
        with placement.on_mesh_of(aval := jax.typeof(stored)):
            may_pay = split.suits_lookup(aval, Arrays(ids=bags), 1)
            bags = (
                split.on_all_devices(bags, aval.sharding.mesh)
                if may_pay
                else placement.sharded(bags, aval)
            )
            weights = None if weights is None else weights.reshape(bags.shape)
            sums = ops.pool(table, bags, weights)
            if fill != 0 or weights is not None:
                each = fill.astype(sums.dtype) * (1 if weights is None else weights)
                sums += per_entry(jnp.where(bags < 0, each, 0).sum(1), sums)
            return split.reshaped(sums, without(rows.shape, [axis]))

    return Bags(rows, axis, pool)


def _sum(interp: Interpreter, eqn: Eqn, operand: Value) -> Results:
    result = eqn.outvars[0].aval
    if not (isinstance(operand, Bags) and placement.is_plain(result)):
        return None
    if tuple(eqn.params["axes"]) != (operand.axis,):
        return None
    sums = operand.pool(operand.weights)
    if jnp.finfo(sums.dtype).bits < jnp.finfo(result.dtype).bits:
        return None
    return placement.like(sums.astype(result.dtype), result)


def _is_on_one_device(eqn: Eqn) -> bool:
    return all(var.aval.sharding.mesh.empty for var in (*eqn.invars, *eqn.outvars))


def _without_repeats(value: Value) -> jax.Array | None:
    """Returns `value` as an array, cut to length 1 on the axes where it is constant."""
    if not isinstance(value, Repeated):
        return _as_array(value)
    axes = range(value.array.ndim)
    return value.array[tuple(slice(1 if a in value.axes else None) for a in axes)]


def _for_each_id(weights: jax.Array, batch_shape: tuple) -> jax.Array | None:
    """Returns one weight for each id, or None if the weights vary within a row."""
    if math.prod(weights.shape[len(batch_shape) :]) != 1:
        return None
    leading = weights.reshape(weights.shape[: len(batch_shape)])
    return jnp.broadcast_to(leading, batch_shape).ravel()


def _multiply(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    result = eqn.outvars[0].aval
    # Skip 16-bit floats: JAX rounds each product, which our weighted sums would not do.
    if not dtypes.is_float(result.dtype) or dtypes.is_16_bit(result.dtype):
        return None
    if interp.has_table_shape(result) or not _is_on_one_device(eqn):
        return None
    types = ((x.aval.ndim, x.aval.dtype) for x in eqn.invars)
    if any(own != (result.ndim, result.dtype) for own in types):
        return None
    for rows, other in operands, operands[::-1]:
        if not isinstance(rows, Bags | Repeated | Taken | Weighted):
            continue
        may_weigh = interp.is_backward or isinstance(rows, Bags)
        if rows.array.shape != result.shape or not may_weigh:
            continue
        if (weights := _without_repeats(other)) is None or weights.shape[-1] != 1:
            continue
        (array,) = jax_internals.bind(eqn, *map(values.dense, operands))
        if isinstance(rows, Weighted):
            return Weighted(array, rows.shared, rows.weights * weights)
        if not isinstance(rows, Bags):
            return Weighted(array, rows, weights)
        weights = _for_each_id(weights, result.shape[: rows.axis + 1])
        if weights is not None:
            weights *= 1 if rows.weights is None else rows.weights
            return dataclasses.replace(rows, array=array, weights=weights)
    return None


def _take(interp: Interpreter, eqn: Eqn, source: Value, indices: Value) -> Results:
    """Marks a gather in the backward pass as `Taken`.

    The gradient of a `segment_sum` is such a gather, and can stay one row for each bag.
    """
    access, result = Access.of(eqn), eqn.outvars[0].aval
    if not (interp.is_backward and access and access.is_of_whole_rows):
        return None
    if isinstance(source, Computed) and not source.leak:
        # `source` has a table's length, but no sparse gradient went into it.
        source = source.array
    if (rows := _as_array(source)) is None or interp.has_table_shape(result):
        return None
    is_plain = access.indexed == (0,) and access.order == sorted(access.order)
    is_longer = isinstance(access.count, int) and access.count > len(rows)
    if not (is_plain and is_longer and _is_on_one_device(eqn)):
        return None
    if not dtypes.is_float(result.dtype):
        return None
    indices = values.dense(indices)
    (array,) = jax_internals.bind(eqn, rows, indices)
    bags = access.starts([None, indices], access.aval)[0]
    if eqn.params["mode"] == Mode.FILL_OR_DROP:
        bags = jnp.where(bags < 0, len(rows), bags)
        filling = jnp.full_like(rows[:1], eqn.params["fill_value"])
        rows = jnp.concatenate([rows, filling])
    return Taken(array, rows, bags)


def _as_array(value: Value) -> jax.Array | None:
    value = value.array if isinstance(value, Annotated) else value
    return None if isinstance(value, values.Symbolic) else jnp.asarray(value)


def pooled(access: Access, windows: Value) -> Pooled | None:
    """Returns the rows that `access` writes as one row per bag, or None if unable."""
    aval, axes = access.aval, access.axes
    row_shape = without(aval.shape, axes)
    if without(access.window, axes) != row_shape:
        return None
    if isinstance(windows, Repeated):
        return _once_for_each_bag(access, windows)
    if access.order != sorted(access.order):
        return None
    if isinstance(windows, Taken):
        fits = windows.bags.size == access.count and windows.rows.shape[1:] == row_shape
        return Pooled(windows.rows, windows.bags) if fits else None
    if isinstance(windows, Weighted):
        shared = pooled(access, windows.shared)
        weights = _for_each_id(windows.weights, access.batch_shape)
        if shared and weights is not None:
            return shared._replace(weights=weights)
    return None


def _once_for_each_bag(access: Access, windows: Repeated) -> Pooled | None:
    aval, axes = access.aval, access.axes
    outer = ndim = len(access.batch_shape)
    while outer and access.order[outer - 1] in windows.axes:
        outer -= 1
    count = math.prod(access.batch_shape[:outer])
    if access.count in (0, count):
        return None
    array = shards.replicate_leading(jnp.transpose(windows.array, access.order), ndim)
    firsts = array[(slice(None),) * outer + (slice(1),) * (ndim - outer)]
    firsts = firsts.reshape(count, *without(aval.shape, axes))
    return Pooled(placement.like_rows_of(firsts, aval, axes))


EVALUATORS = {"gather": _take, "mul": _multiply, "reduce_sum": _sum}
