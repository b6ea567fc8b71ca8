"""Evaluators for broadcasts, casts, copies and reshardings."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import (
    Bags,
    Computed,
    Narrowed,
    Repeated,
    Table,
    Taken,
    WideSum,
)
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.primitives import arithmetic
from sparse_optax._src.rewrite.values import Patched, Sparse, Summands, Uniform, Value
from sparse_optax._src.rows import placement, split
from sparse_optax._src.rows.arrays import Arrays

_MOVES = ("copy", "pvary", "reshard", "sharding_constraint")


def _broadcast(interp: Interpreter, eqn: Eqn, operand: Value, *sizes: Value) -> Results:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if sizes or not after.ndim:
        return None
    if interp.has_table_shape(after) and placement.is_plain(after):
        if isinstance(operand, Uniform):
            return dataclasses.replace(operand, aval=after, origin=interp.blamed(eqn))
        if not before.ndim:
            return Uniform(after, values.dense(operand), None, interp.blamed(eqn))
        return None
    if not dtypes.is_inexact(after.dtype) or isinstance(operand, Sparse | Patched):
        return None
    repeated = operand.axes if isinstance(operand, Repeated) else ()
    changing = {
        int(axis)
        for i, axis in enumerate(eqn.params["broadcast_dimensions"])
        if before.shape[i] != 1 and i not in repeated
    }
    (array,) = jax_internals.bind(eqn, values.dense(operand))
    is_zero = values.is_zero(operand) or getattr(operand, "is_zero", False)
    return Repeated(array, frozenset(range(after.ndim)) - changing, is_zero)


def _empty(interp: Interpreter, eqn: Eqn) -> Uniform | None:
    aval = eqn.outvars[0].aval
    if aval.ndim or not dtypes.is_float(aval.dtype):
        return None
    return Uniform(aval, jax_internals.bind(eqn)[0], is_junk=True)


def _loses_nothing(before: Aval, after: Aval) -> bool:
    return before.dtype == after.dtype or before.dtype.itemsize < after.dtype.itemsize


def _convert_uniform(eqn: Eqn, operand: Uniform) -> Uniform | None:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if before.dtype != after.dtype and not dtypes.is_float(after.dtype):
        return None
    known = operand.constant
    constant = None if known is None else known.astype(after.dtype)
    if not after.ndim:
        return Uniform(after, jax_internals.bind(eqn, operand.scalar)[0], constant)
    if constant is not None:
        return values.filled(after, constant, operand.origin)
    scalar = placement.sharded(operand.scalar, after)
    return Uniform(after, jnp.asarray(scalar, after.dtype), None, operand.origin)


def _convert_rows(eqn: Eqn, rows: Sparse) -> Sparse:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if before == after:
        return rows
    if not _loses_nothing(before, after):  # sum repeats before losing precision
        rows = rows.coalesced()
    dtype = rows.values.dtype if before.dtype == after.dtype else after.dtype
    if rows.summands and before.update(dtype=after.dtype) == after:
        pieces, others = rows.summands
        cast_one = lambda x: x._replace(windows=x.windows.astype(dtype))
        cast = {key: cast_one(x) for key, x in pieces.items()}
        others = tuple(_convert_rows(eqn, x) for x in others)
        like = dataclasses.replace(rows, aval=after)
        return values.of_summands(like, [Summands(cast, others)])
    convert = lambda x: placement.like_rows_of(x, after, rows.axes).astype(dtype)
    parts = _parts_on(after.sharding.mesh, rows)
    rows = rows.map(convert, after)
    rows = rows.replaced(ids=placement.sharded(rows.ids, after))
    return rows.with_parts(x._replace(values=x.values.astype(dtype)) for x in parts)


def _parts_on(mesh: AbstractMesh, rows: Sparse) -> Sequence[Arrays]:
    """Returns the ids and values of `rows`, split over `mesh` (`Arrays.parts`)."""
    if mesh == rows.aval.sharding.mesh:
        return rows.entries.noted_parts
    parts = rows.entries.split_parts() if split.may_be_split(mesh) else ()
    return [split.evenly(x, mesh) for x in parts]


def _convert(interp: Interpreter, eqn: Eqn, operand: Value) -> Value | None:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if not isinstance(operand, values.Symbolic) or not placement.is_plain(after):
        return None
    if isinstance(operand, Uniform):
        return _convert_uniform(eqn, operand)
    if not dtypes.is_inexact(after.dtype):
        return None
    if before.dtype.kind == "c" and after.dtype.kind != "c":
        return None
    is_cast = eqn.primitive.name == "convert_element_type"
    convert = lambda array: jax_internals.bind(eqn, array)[0]
    match operand:
        case Sparse():
            return _convert_rows(eqn, operand)
        case Table(deferred=()) if before == after:
            return dataclasses.replace(operand, source=convert(operand.source))
        case Table():
            return dataclasses.replace(operand, deferred=(*operand.deferred, eqn))
        case WideSum(table, update) if is_cast and table.source.dtype == after.dtype:
            if _loses_nothing(after, before):
                return arithmetic.add_to_table(interp, eqn, table, update)
        case Narrowed():
            array = convert(operand.wide)
            wide = operand.wide if before.dtype != after.dtype else array
            array = array.astype(after.dtype)
            return dataclasses.replace(operand, array=array, wide=wide)
        case Bags() if not _loses_nothing(before, after):
            return None
        case Computed():
            array, made = convert(operand.array), Made(eqn, [operand])
            return Computed(array, operand.origin, operand.leak, made=made)
        case Taken() if is_cast:
            array = convert(operand.array)
            return Taken(array, operand.rows.astype(after.dtype), operand.bags)
        case Bags() | Repeated():
            return dataclasses.replace(operand, array=convert(operand.array))
    return None


def _device_put(interp: Interpreter, eqn: Eqn, *operands: Value) -> list[Value]:
    """Evaluates each operand separately, as one `device_put` moves a whole pytree."""
    results = []
    for i, operand in enumerate(operands):
        params = {name: x[i : i + 1] for name, x in eqn.params.items()}
        own = eqn.replace(
            invars=[eqn.invars[i]], outvars=[eqn.outvars[i]], params=params
        )
        # A move to another memory space, such as the host's, changes the aval. It must
        # run at once, whereas `_convert` would put it off until rows are looked up.
        keeps_type = own.invars[0].aval == own.outvars[0].aval
        result = _convert(interp, own, operand) if keeps_type else None
        results += interp.run_densely(own, operand) if result is None else [result]
    return results


EVALUATORS: dict[str, Evaluator] = {
    "broadcast_in_dim": _broadcast,
    "empty2": _empty,
    **dict.fromkeys(("convert_element_type", *_MOVES), _convert),
    "device_put": _device_put,
}
