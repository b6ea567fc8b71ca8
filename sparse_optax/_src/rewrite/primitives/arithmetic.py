"""Element-wise arithmetic on sparse arrays, and adding them to tables."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr.selection import Axes
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Computed, Narrowed, Table, WideSum
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.values import Patched, Sparse, Uniform, Value
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only
from sparse_optax._src.rows.programs import constants

# If a `Narrowed` update goes through one of these primitives, as in `-0.1 * update`,
# the result still counts as an update, and keeps the `finish` that rounds it.
_KEEP_UPDATES = ("clamp", "div", "max", "min", "mul", "neg", "select_n")


def add(interp: Interpreter, eqn: Eqn, other: Value, rows: Sparse) -> Value:
    aval = eqn.outvars[0].aval
    if values.is_zero(other):
        return rows
    if isinstance(other, Sparse):
        if (both := values.sum_of(aval, other, rows)) is not None:
            # Sum repeats, or the list would grow with each layer of the backward pass.
            return both.compacted() if other.is_compact or rows.is_compact else both
        other = Computed(other.dense(), interp.blamed(eqn), interp.leak_of(other, eqn))
    if isinstance(other, Table):
        if len(other.deferred) == len(other.casts) == 1:
            return WideSum(other, rows)
        table = Table(other.dense(), other.name) if other.deferred else other
        return add_to_table(interp, eqn, table, rows)

    array = values.dense(other)
    if array is rows.known.table:  # `table + update` is meant to be dense: no `Leak`
        return interp.computed(array + rows.as_sparse_grad(), aval, eqn)
    origin = getattr(other, "origin", None) or interp.blamed(eqn)
    leak = interp.leak_of(other, eqn) or interp.new_leak(rows, origin)
    if jnp.shape(array) != aval.shape:
        return Computed(array + rows.dense(), leak.origin, leak)
    total = jnp.asarray(array) + rows.as_sparse_grad()
    return Computed(placement.like(total, aval), leak.origin, leak)


def add_to_table(interp: Interpreter, eqn: Eqn, table: Table, update: Sparse) -> Table:
    """Adds `update` to the stored array, in place and in the stored dtype."""
    if update.known.applied is None:
        update = interp.awaited.before(interp.late_reads.before(update))
    if interp.writes:
        return interp.writes.add(eqn, dataclasses.replace(table, deferred=()), update)
    return Table(table.source + update.as_sparse_grad(), table.name)


def _with_its_stamp(update: Computed, table: Table, aval: Aval) -> Value:
    """Restores the stamp (rounding key) that a 16-bit table's update lost when dense.

    Only a `Sparse` can hold a stamp, so the result is a `Sparse` that lists all rows.
    """
    leak = update.leak
    if not leak or leak.rows.stamp is None or not dtypes.has_16_bits(table.source):
        return update
    if leak.has_left_body:
        raise ValueError(
            f"sparsify: the update of {table.name}, which is {table.source.dtype}, "
            "turns dense inside a branch or a loop, after a sparse_optax stage. It "
            "could not be stored as that stage asks. List the stages in "
            "sparse_optax.chain."
        )
    ids = placement.sharded(jnp.arange(aval.shape[0], dtype=jnp.int32), aval)
    rows = placement.like_rows_of(update.array, aval)
    return values.derived([leak.rows], aval, ids, rows, (0,), unique=True)


def _add_or_subtract(
    interp: Interpreter, eqn: Eqn, left: Value, right: Value
) -> Results:
    def as_update(value: Value, other: Value) -> Value:
        if not isinstance(other, Table):
            return value
        if isinstance(value, Patched):
            value = Computed(value.dense(), value.origin, interp.leak_of(value, eqn))
        if not (isinstance(value, Computed) and value.leak):
            return value
        if (shape := eqn.outvars[0].aval.shape) not in value.leak.tables.values():
            value.leak.tables[other.name] = shape
        return _with_its_stamp(value, other, eqn.outvars[0].aval)

    left, right = as_update(left, right), as_update(right, left)
    is_sub = eqn.primitive.name == "sub"
    if isinstance(right, Sparse) and not _is_offset(left):
        rows = _scaled(right, jnp.negative, right.aval) if is_sub else right
        return add(interp, eqn, left, rows)
    if isinstance(left, Sparse) and not _is_offset(right):
        if is_sub and not values.is_zero(right):
            right = interp.computed(-values.dense(right), eqn.invars[1].aval, eqn)
        return add(interp, eqn, right, left)
    return _elementwise(interp, eqn, left, right)


def _is_offset(value: Value) -> bool:
    """Whether `value` is a nonzero constant, or is constant in all its skipped rows."""
    is_constant = isinstance(value, Uniform) and value.constant is not None
    return isinstance(value, Patched) or (is_constant and not values.is_zero(value))


def _scaled(rows: Sparse, scale: Callable, aval: Aval) -> Sparse:
    rows = rows.coalesced_if_free().map(scale, aval)
    if rows.known.unique:  # the padding must stay zero, even if the scale is NaN
        return rows.replaced(values=listed_only(rows.ids, rows.values))
    return rows


def _scale(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Scales a `Sparse` by a scalar. That is linear, so repeats need not be summed."""
    aval, name = eqn.outvars[0].aval, eqn.primitive.name
    scalars, arrays = _split(eqn, operands)
    is_by_array = name == "div" and scalars[1] is None
    if len(arrays) != 1 or not isinstance(rows := arrays[0], Sparse) or is_by_array:
        return _elementwise(interp, eqn, *operands)
    if not interp.may_be_sparse(aval):
        return None
    if name != "neg" and not rows.is_gradient:
        return _elementwise(interp, eqn, *operands)
    if name != "neg" and rows.values.dtype == jnp.float16:
        rows = rows.coalesced()  # sum repeats first: each term alone may underflow
    return _scaled(rows, lambda x: _on_entries(eqn, scalars, [x], rows.axes), aval)


def _on_entries(eqn: Eqn, scalars: list, entries: list, axes: Axes) -> jax.Array:
    """Runs `eqn` on the listed rows, `entries`, which fill the Nones in `scalars`."""
    aval, shape, remaining = eqn.outvars[0].aval, entries[0].shape, iter(entries)
    operands = (next(remaining) if x is None else x for x in scalars)
    whole = _in_one_dtype([jnp.broadcast_to(x, shape) for x in operands])
    placed = (placement.like_rows_of(x, aval, axes) for x in whole)
    return jax_internals.bind(eqn, *placed)[0]


def _in_one_dtype(arrays: list[jax.Array]) -> list[jax.Array]:
    has_wide = any(x.dtype == jnp.float32 for x in arrays)
    return list(map(dtypes.widen, arrays)) if has_wide else arrays


def _split(eqn: Eqn, operands: Sequence[Value]) -> tuple[list, list[Value]]:
    """Returns `(scalars, arrays)`. `scalars` has None in place of each array."""
    scalars, arrays = [], []
    for x, var in zip(operands, eqn.invars, strict=True):
        if isinstance(x, Uniform):
            scalars.append(x.scalar)
        elif var.aval.ndim:
            scalars.append(None)
            arrays.append(x)
        else:
            scalars.append(values.dense(x))
    return scalars, arrays


def _unlisted(value: Value, aval: Aval) -> np.ndarray | None:
    """Returns the constant that fills the skipped rows of `value`, if it is known."""
    if isinstance(value, Sparse):
        return np.zeros((), aval.dtype)
    return value.constant if isinstance(value, Uniform | Patched) else None


def _unlisted_result(eqn: Eqn, operands: Sequence[Value]) -> np.ndarray | None:
    name = eqn.primitive.name
    known = [_unlisted(x, v.aval) for x, v in zip(operands, eqn.invars, strict=True)]
    if name == "select_n" and all(x is not None and x == known[1] for x in known[1:]):
        return known[1]
    return constants.result_of(eqn, known)


def _aligned(operands: Sequence[Sparse | Patched]) -> list[Sparse] | None:
    """Puts `operands` on one shared list of unique ids. Returns None if it cannot."""
    if len({(x if isinstance(x, Sparse) else x.patches).axes for x in operands}) > 1:
        return None
    terms = [x.coalesced() if isinstance(x, Sparse) else x.patches for x in operands]
    if all(rows.ids is terms[0].ids for rows in terms):
        return terms
    if any(isinstance(x, Patched) for x in operands):
        return None

    def over_all_ids(kept: Sparse) -> Sparse:
        parts = [r if r is kept else r.map(jnp.zeros_like, r.aval) for r in terms]
        return values.concatenate(kept.aval, *parts).coalesced()

    return [over_all_ids(rows) for rows in terms]


def _on_narrowed(interp: Interpreter, eqn: Eqn, operands: Sequence[Value]) -> Results:
    """Runs `eqn` on unrounded updates, but rounds them first if `eqn` is a sum."""
    aval, name = eqn.outvars[0].aval, eqn.primitive.name
    if not dtypes.is_float(aval.dtype):
        return None
    is_sum = name in ("add", "add_any", "sub")

    def array_of(x: Value) -> jax.Array:
        if not isinstance(x, Narrowed):
            return jnp.asarray(values.dense(x))
        return x.finished if is_sum else x.wide

    leak = next(filter(None, [interp.leak_of(x, eqn) for x in operands]), None)
    (wide,) = jax_internals.bind(eqn, *_in_one_dtype(list(map(array_of, operands))))
    result = wide.astype(aval.dtype), interp.blamed(eqn), leak
    if is_sum:
        return Computed(*result)
    first, *others = (x for x in operands if isinstance(x, Narrowed))
    # `u * u` or `abs(u)` of an update `u` is not added to a table, so is not rounded.
    is_update = name in _KEEP_UPDATES and not (others and name in ("mul", "div"))
    is_update &= first.wide.shape == wide.shape
    return Narrowed(*result, wide, first.finish if is_update else None)


def _elementwise(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    aval = eqn.outvars[0].aval
    if any(isinstance(x, Narrowed) for x in operands):
        return _on_narrowed(interp, eqn, operands)
    if not (dtypes.is_inexact(aval.dtype) or aval.dtype == bool):
        return None
    if aval.ndim and not (interp.has_table_shape(aval) and placement.is_plain(aval)):
        return None
    scalars, others = _split(eqn, operands)
    arrays = [x for x in others if isinstance(x, Sparse | Patched)]
    if len(arrays) < len(others):
        return None
    if not arrays and any(getattr(x, "constant", None) is None for x in operands):
        return None
    if (constant := _unlisted_result(eqn, operands)) is None:
        return None
    if not aval.ndim:
        return Uniform(aval, jax_internals.bind(eqn, *scalars)[0], constant)
    if not arrays:
        return values.filled(aval, constant, interp.blamed(eqn))
    if (terms := _aligned(arrays)) is None:
        return None

    ids = terms[0].ids
    entries = _on_entries(eqn, scalars, [x.values for x in terms], terms[0].axes)
    rows = values.derived(terms, aval, ids, listed_only(ids, entries), unique=True)
    if constant == 0 and aval.dtype != bool:
        return rows
    origins = filter(None, (getattr(x, "origin", None) for x in operands))
    return Patched(rows, constant, next(origins, interp.blamed(eqn)))


def _unless_broadcasting(evaluator: Evaluator) -> Evaluator:
    """Wraps `evaluator` to return None if the non-scalar operands differ in shape."""

    def checked_evaluator(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
        shapes = {var.aval.shape for var in eqn.invars} - {()}
        return evaluator(interp, eqn, *operands) if len(shapes) <= 1 else None

    return checked_evaluator


EVALUATORS = {
    **dict.fromkeys(constants.FUNCTIONS, _unless_broadcasting(_elementwise)),
    **dict.fromkeys(("add", "add_any", "sub"), _unless_broadcasting(_add_or_subtract)),
    **dict.fromkeys(("mul", "div", "neg"), _unless_broadcasting(_scale)),
}
