"""Evaluating `one_hot(ids, n) @ table` as a lookup, and its gradient as a `Sparse`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import one_hot
from sparse_optax._src.jaxpr.selection import Selection, without
from sparse_optax._src.rewrite import moving, values
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only


def _hot_ids(value: Value, aval: Aval, axis: int) -> jax.Array | None:
    """Returns the ids that `value` encodes as a one-hot along `axis`, or None."""
    if not (found := one_hot.find(value, aval.ndim, axis)):
        return None
    shape = [aval.shape[found.order.index(a)] for a in range(aval.ndim)]
    own = found.order[axis]
    if found.aval.ndim and found.aval.shape[own] != 1:
        first = Selection(found.aval.shape, (own,), jnp.zeros(1, jnp.int32))
        ids = jnp.moveaxis(moving.take(found.ids, found.aval, first), 0, own)
    else:
        ids = jnp.asarray(values.dense(found.ids))
    shape[own] = 1
    ids = jnp.broadcast_to(placement.sharded(ids, aval), shape).transpose(found.order)
    return ids_lib.pad_out_of_range(ids.squeeze(axis), aval.shape[axis])


def _rows(shape: tuple, ids: jax.Array, axis: int, batch: dict[int, int]) -> Selection:
    """Selects `ids` along `axis`. Batch axis `a` matches axis `batch[a]` of `ids`."""
    counter = lambda own: jax.lax.broadcasted_iota(jnp.int32, ids.shape, own).ravel()
    indices = {a: counter(own) for a, own in batch.items()}
    return Selection.at(shape, indices | {axis: ids.ravel()})


def _lookup(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Value], hot: int
) -> Results:
    (contracted, batch), other = eqn.params["dimension_numbers"], 1 - hot
    aval, table = eqn.invars[hot].aval, eqn.invars[other].aval
    if len(contracted[hot]) != 1:
        return None
    if (table.shape, axis := contracted[other][0]) not in interp.survey.lookups:
        return None
    if (ids := _hot_ids(operands[hot], aval, contracted[hot][0])) is None:
        return None
    own = without(range(aval.ndim), contracted[hot])
    leading = [own.index(a) for a in batch[hot]]
    paired = dict(zip(batch[other], leading, strict=True))
    listed = _rows(table.shape, ids, axis, paired)
    rows = listed_only(listed.ids, moving.take(operands[other], table, listed))
    rows = rows.reshape(ids.shape + rows.shape[1:])
    free = without(range(ids.ndim), leading), range(ids.ndim, rows.ndim)
    rows = rows.transpose(*leading, *free[hot], *free[other])
    result = eqn.outvars[0].aval
    return placement.like(rows.astype(result.dtype), result)


def _scatter(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Value], hot: int
) -> Results:
    (contracted, batch), other = eqn.params["dimension_numbers"], 1 - hot
    aval, result = eqn.invars[hot].aval, eqn.outvars[0].aval
    paired = [(*contracted[i], *batch[i]) for i in (hot, other)]
    free = without(range(aval.ndim), paired[0])
    if not (interp.is_backward and interp.may_be_sparse(result)) or len(free) != 1:
        return None
    if isinstance(operands[other], Sparse):
        return None
    if (ids := _hot_ids(operands[hot], aval, free[0])) is None:
        return None
    own, axis = sorted(paired[0]), len(batch[0]) if hot == 0 else result.ndim - 1
    listed = _rows(result.shape, ids, axis, dict(enumerate(map(own.index, batch[hot]))))
    rows = placement.sharded(values.dense(operands[other]), result)
    rows = jnp.moveaxis(rows, paired[1], list(map(own.index, paired[0])))
    rows = rows.reshape(listed.values_shape).astype(result.dtype)
    rows = placement.like_rows_of(rows, result, listed.axes)
    return Sparse.of(result, listed.ids, rows, axes=listed.axes)


def _product(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    for way, hot in ((_lookup, 0), (_lookup, 1), (_scatter, 0), (_scatter, 1)):
        if (result := way(interp, eqn, operands, hot)) is not None:
            return result
    return None


EVALUATORS: dict[str, Evaluator] = {"dot_general": _product}
