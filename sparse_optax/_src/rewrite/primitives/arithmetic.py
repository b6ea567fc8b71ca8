"""Element-wise arithmetic on sparse arrays, and adding them to tables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Computed, Narrowed, Table, WideSum
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter
from sparse_optax._src.rewrite.values import Patched, Sparse, Uniform
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only
from sparse_optax._src.rows.programs import constants

_KEEP_UPDATES = ("clamp", "div", "max", "min", "mul", "neg", "select_n")


def add(interp: Interpreter, eqn: Eqn, left: Any, right: Any) -> Any:
    """`left + right`, one of which is `Sparse`, with the type of `eqn`'s result."""
    aval = eqn.outvars[0].aval
    other, rows = (left, right) if isinstance(right, Sparse) else (right, left)
    if values.is_zero(other):
        return rows
    if isinstance(other, Sparse):
        if (total := values.sum_of(aval, left, right)) is not None:
            # Or sums on the way back through many layers would grow with each.
            is_full = any(x.is_compact for x in (left, right))
            return total.compacted() if is_full else total
        other = Computed(other.dense(), interp.blamed(eqn), interp.leak_of(other, eqn))
    if isinstance(other, Table):
        if len(other.deferred) == len(other.casts) == 1:
            return WideSum(other, rows)
        table = Table(other.dense(), other.name) if other.deferred else other
        return add_to_table(interp, eqn, table, rows)

    array = values.dense(other)
    if array is rows.known.table:  # a table that the step computed: no warning
        return interp.computed(array + rows.as_sparse_grad(), aval, eqn)
    leak = interp.leak_of(other, eqn) or interp.new_leak(
        rows, getattr(other, "origin", None) or interp.blamed(eqn)
    )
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


def _with_its_stamp(update: Computed, table: Table, aval: Aval) -> Any:
    """An update that has turned dense, with all its rows listed if it had a stamp."""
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


def _add_or_subtract(interp: Interpreter, eqn: Eqn, left: Any, right: Any) -> Any:
    def as_update(value: Any, other: Any) -> Any:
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
    is_sparse = isinstance(left, Sparse), isinstance(right, Sparse)
    if not any(is_sparse):
        return _elementwise(interp, eqn, left, right)

    other = right if is_sparse[0] else left
    is_constant = isinstance(other, Uniform) and other.constant is not None
    if isinstance(other, Patched) or (is_constant and not values.is_zero(other)):
        return _elementwise(interp, eqn, left, right)

    if eqn.primitive.name == "sub" and is_sparse[1]:
        right = _scaled(right, jnp.negative, right.aval)
    elif eqn.primitive.name == "sub" and not values.is_zero(right):
        right = interp.computed(-values.dense(right), eqn.invars[1].aval, eqn)
    return add(interp, eqn, left, right)


def _scaled(rows: Sparse, scale: Callable, aval: Aval) -> Sparse:
    rows = rows.coalesced_if_free().map(scale, aval)
    entries = rows.values
    if rows.known.unique:  # which promises zeros in the padding, even times NaN
        entries = listed_only(rows.ids, entries)
    return rows.replaced(values=entries)


def _scale(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
    """A product with a scalar is linear, so repeats can stay as they are."""
    aval = eqn.outvars[0].aval
    scalars = [_scalar(x, v.aval) for x, v in zip(operands, eqn.invars, strict=True)]
    for i, rows in enumerate(operands[:1] if eqn.primitive.name == "div" else operands):
        others = scalars[:i] + scalars[i + 1 :]
        if isinstance(rows, Sparse) and all(x is not None for x in others):
            if not interp.may_be_sparse(aval):
                return None
            if others and not rows.is_gradient:
                break
            if others and rows.values.dtype == jnp.float16:
                rows = (
                    rows.coalesced()
                )  # each repeat could vanish where the sum does not
            return _scaled(
                rows, functools.partial(_bind_at, eqn, others, i, rows.axes), aval
            )
    return _elementwise(interp, eqn, *operands)


def _bind_at(
    eqn: Eqn, others: list, position: int, axes: tuple, entries: jax.Array
) -> jax.Array:
    operands = [*others[:position], entries, *others[position:]]
    return _bind_on_entries(eqn, operands, entries.shape, axes)


def _bind_on_entries(
    eqn: Eqn, operands: Sequence[Any], shape: tuple, axes: tuple
) -> jax.Array:
    aval = eqn.outvars[0].aval
    whole = _in_one_dtype([jnp.broadcast_to(x, shape) for x in operands])
    return jax_internals.bind(
        eqn, *(placement.like_rows_of(x, aval, axes) for x in whole)
    )[0]


def _in_one_dtype(arrays: list[Any]) -> list[Any]:
    """Widens the 16-bit operands of an equation if others are kept wide."""
    has_wide = any(x.dtype == jnp.float32 for x in arrays)
    return list(map(dtypes.widen, arrays)) if has_wide else arrays


def _scalar(value: Any, aval: Aval) -> Any:
    """The one element of `value`, or None if there may be several."""
    if isinstance(value, Uniform):
        return value.scalar
    return None if aval.ndim else values.dense(value)


def _unlisted(value: Any, aval: Aval) -> Any:
    """What `value` holds in the rows that are not listed, or None if unknown."""
    if isinstance(value, Sparse):
        return np.zeros((), aval.dtype)
    return value.constant if isinstance(value, Uniform | Patched) else None


def _unlisted_result(eqn: Eqn, operands: Sequence[Any]) -> Any:
    name = eqn.primitive.name
    known = [_unlisted(x, v.aval) for x, v in zip(operands, eqn.invars, strict=True)]
    if name == "select_n" and all(x is not None and x == known[1] for x in known[1:]):
        return known[1]
    return constants.result_of(eqn, known)


def _aligned(operands: Sequence[Any]) -> list[Sparse] | None:
    """`operands` without repeats, over one list of ids. None if there is none."""
    if len({getattr(x, "patches", x).axes for x in operands}) > 1:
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


def _on_narrowed(interp: Interpreter, eqn: Eqn, operands: Sequence[Any]) -> Any:
    """Computes in float32. A sum is finished at once, as it may be a new parameter."""
    aval, name = eqn.outvars[0].aval, eqn.primitive.name
    if not dtypes.is_float(aval.dtype):
        return None
    is_sum = name in ("add", "add_any", "sub")

    def array_of(x: Any) -> jax.Array:
        if not isinstance(x, Narrowed):
            return jnp.asarray(values.dense(x))
        return x.finished if is_sum else x.wide

    leak = next(filter(None, [interp.leak_of(x, eqn) for x in operands]), None)
    (wide,) = jax_internals.bind(eqn, *_in_one_dtype(list(map(array_of, operands))))
    result = wide.astype(aval.dtype), interp.blamed(eqn), leak
    if is_sum:
        return Computed(*result)
    first, *others = (x for x in operands if isinstance(x, Narrowed))
    # A square or an absolute value is a measure of the update, not an update.
    is_update = name in _KEEP_UPDATES and not (others and name in ("mul", "div"))
    is_update &= first.wide.shape == wide.shape
    return Narrowed(*result, wide, first.finish if is_update else None)


def _elementwise(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
    aval = eqn.outvars[0].aval
    if any(isinstance(x, Narrowed) for x in operands):
        return _on_narrowed(interp, eqn, operands)
    if not (dtypes.is_inexact(aval.dtype) or aval.dtype == bool):
        return None
    if aval.ndim and not (interp.has_table_shape(aval) and placement.is_plain(aval)):
        return None
    scalars = [_scalar(x, v.aval) for x, v in zip(operands, eqn.invars, strict=True)]
    arrays = [x for x, scalar in zip(operands, scalars, strict=True) if scalar is None]
    if not all(isinstance(x, Sparse | Patched) for x in arrays):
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

    ids, listed = terms[0].ids, (rows.values for rows in terms)
    inputs = [next(listed) if scalar is None else scalar for scalar in scalars]
    entries = _bind_on_entries(eqn, inputs, terms[0].values.shape, terms[0].axes)
    rows = values.derived(terms, aval, ids, listed_only(ids, entries), unique=True)
    if constant == 0 and aval.dtype != bool:
        return rows
    origins = (x.origin for x in operands if getattr(x, "origin", None))
    return Patched(rows, constant, next(origins, interp.blamed(eqn)))


def _unless_broadcasting(evaluator: Evaluator) -> Evaluator:
    """Axes of length 1 stretch, which would give `Sparse` more rows or columns."""

    def checked_evaluator(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
        shapes = {var.aval.shape for var in eqn.invars} - {()}
        return evaluator(interp, eqn, *operands) if len(shapes) <= 1 else None

    return checked_evaluator


EVALUATORS = {
    **dict.fromkeys(constants.FUNCTIONS, _unless_broadcasting(_elementwise)),
    **dict.fromkeys(("add", "add_any", "sub"), _unless_broadcasting(_add_or_subtract)),
    **dict.fromkeys(("mul", "div", "neg"), _unless_broadcasting(_scale)),
}
