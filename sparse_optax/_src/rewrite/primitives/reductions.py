"""Reductions over the rows of a sparse array."""

import math

import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.rewrite.interpreter import Interpreter, Results
from sparse_optax._src.rewrite.values import Patched, Sparse, Value
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only

# For each primitive: the reduction, its binary operation, and its identity element.
_EXTREMES: dict[str, tuple] = {
    "reduce_max": (jnp.max, jnp.maximum, -np.inf),
    "reduce_min": (jnp.min, jnp.minimum, np.inf),
    "reduce_or": (jnp.any, jnp.logical_or, False),
    "reduce_and": (jnp.all, jnp.logical_and, True),
}


def _sum(interp: Interpreter, eqn: Eqn, operand: Value) -> Results:
    axes, result = tuple(eqn.params["axes"]), eqn.outvars[0].aval
    if not placement.is_plain(result):
        return None
    if not isinstance(operand, Patched) or not set(operand.patches.axes) <= set(axes):
        return None
    rows = operand.patches
    own = rows.selection.positions_of(axes)
    total = dtypes.widen(listed_only(rows.ids, rows.values)).sum((0, *own))
    per_row = math.prod(rows.values.shape[axis] for axis in own)
    unlisted = (rows.selection.num_rows - (rows.ids >= 0).sum()).astype(total.dtype)
    rest = unlisted * (operand.constant.item() * per_row)
    total += jnp.where(unlisted > 0, rest, 0)
    return placement.like(total.astype(result.dtype), result)


def _extreme(interp: Interpreter, eqn: Eqn, operand: Value) -> Results:
    axes, result = tuple(eqn.params["axes"]), eqn.outvars[0].aval
    if not isinstance(operand, Sparse | Patched):
        return None
    rows = operand if isinstance(operand, Sparse) else operand.patches
    if not set(rows.axes) <= set(axes):
        return None
    if isinstance(operand, Sparse):
        operand = Patched(operand.coalesced(), np.zeros((), result.dtype), eqn)
    reduce, combine, identity = _EXTREMES[eqn.primitive.name]
    if isinstance(identity, bool) != (result.dtype == bool):
        return None
    rows = operand.patches
    rows = rows.padded(jax_internals.larger_size(rows.ids.size, 1))
    entries = listed_only(rows.ids, rows.values, identity)
    listed = reduce(entries, (0, *rows.selection.positions_of(axes)))
    lists_all = (rows.ids >= 0).sum() == rows.selection.num_rows
    extreme = jnp.where(lists_all, listed, combine(listed, operand.constant))
    return placement.like(extreme.astype(result.dtype), result)


EVALUATORS = {"reduce_sum": _sum, **dict.fromkeys(_EXTREMES, _extreme)}
