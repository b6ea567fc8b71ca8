"""Evaluators for our row operations, and for a `where` between a table's versions."""

import dataclasses
from typing import TypeGuard

import jax.numpy as jnp

from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import dense_values, moving, values
from sparse_optax._src.rewrite.dense_values import Table
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.values import Sparse, Uniform, Value
from sparse_optax._src.rows import dispatch, last_row, ops, order, placement
from sparse_optax._src.rows.arrays import Mapped, listed_only, positions_of


def _is_stored(value: Value) -> TypeGuard[Table]:
    return isinstance(value, Table) and not value.deferred


def _row_operation(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    if not (traced := dispatch.traced(eqn)):
        return None
    if traced.is_plain_lookup:
        return _lookup(eqn, traced, operands)
    written = {i: operands[j] for i, j in traced.written.items()}
    tables = {i: x for i, x in written.items() if _is_stored(x)}
    if not (tables and interp.writes):
        return None
    position, inputs = traced.operands.ids, list(operands)
    aval = eqn.invars[position].aval
    ids = interp.awaited.ids_after(values.dense(operands[position]), aval)
    old = list(tables.values())
    inputs[position], versions = interp.writes.before_write(old, ids, traced.row_axes)
    saved = [x.overwritten[1] for x in versions if x.overwritten]
    for part in traced.operands.parts:
        ids = interp.awaited.ids_after(values.dense(inputs[part.ids]), aval)
        inputs[part.ids] = order.after(ids, *saved)
    results = interp.run_densely(eqn, *inputs)
    for (i, table), version in zip(tables.items(), versions, strict=True):
        dense_values.keep(table)
        results[i] = Table(values.dense(results[i]), table.name, version=version)
    return results


def _lookup(eqn: Eqn, traced: dispatch.RowEquation, operands: tuple) -> Results:
    at = traced.operands
    table, aval = operands[at.table], eqn.invars[at.table].aval
    if not dense_values.has_quicker_rows(table):
        return None
    ids, result = values.dense(operands[at.ids]), eqn.outvars[0].aval
    listed = Selection(aval.shape, tuple(range(traced.row_axes)), ids.ravel())
    optional = lambda i: None if i is None else values.dense(operands[i])
    weights, offsets = optional(at.weights), optional(at.offsets)
    is_sum = ids.ndim == 2 or offsets is not None
    # `at.parts`, if any, has the same ids and weights, still split over the devices.
    (part,) = at.parts or [at]
    near = values.dense(operands[part.ids])
    if is_sum and isinstance(mapped := moving.readable(table, listed), Mapped):
        sums = ops.pool(mapped, near, optional(part.weights), offsets)
        return [placement.like(sums, result)]
    if at.parts and not is_sum and traced.row_axes == 1:
        rows = moving.take_split(table, near)
        if rows is not None:
            return [placement.like(rows, result)]
    rows = listed_only(listed.ids, moving.take(table, aval, listed))
    if is_sum:
        rows = ops.pool(rows, positions_of(ids), weights, offsets)
    return [placement.like(rows, result)]


def _select(interp: Interpreter, eqn: Eqn, which: Value, *cases: Value) -> Results:
    """Evaluates `where(flag, new_table, old_table)` without keeping both in memory."""
    var = eqn.invars[0]
    is_one_choice = isinstance(which, Uniform) or not var.aval.ndim
    tables = [x for x in cases if _is_stored(x)]
    are_tables = len(tables) == len(cases)
    if not (interp.writes and is_one_choice and are_tables and var.aval.dtype == bool):
        return None
    flag = which.scalar if isinstance(which, Uniform) else values.dense(which)
    flag, (if_false, if_true) = jnp.asarray(flag), tables
    choose = interp.writes.choose
    return choose(flag, if_true, if_false) or choose(~flag, if_false, if_true)


def _without_last_row(interp: Interpreter, eqn: Eqn, operand: Value) -> Results:
    if values.is_zero(operand):
        return [operand]
    if not (isinstance(operand, Sparse) and operand.axes[0] == 0):
        return None
    return [dataclasses.replace(operand, entries=operand.entries.without_last_row())]


EVALUATORS: dict[str, Evaluator] = {
    dispatch.NAME: _row_operation,
    last_row.NAME: _without_last_row,
    "select_n": _select,
}
