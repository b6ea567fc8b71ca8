"""Evaluators for lookups, and for their transposes, which create sparse gradients."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode as Mode
from jax.sharding import AxisType

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.jaxpr import accesses
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.rewrite import moving, values
from sparse_optax._src.rewrite.dense_values import Computed, Table
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.primitives import arithmetic, bags
from sparse_optax._src.rewrite.values import Pieces, Sparse, Summands, Value
from sparse_optax._src.rows import placement, split
from sparse_optax._src.rows.arrays import Arrays, listed_only
from sparse_optax._src.sparse.entries import Known


def written_shapes(jaxpr: Jaxpr) -> set[Shape]:
    """Returns the shapes of the arrays that `jaxpr` writes or adds whole rows to."""
    shapes = set()
    for eqn in jaxprs.equations(jaxpr):
        access = Access.of(eqn) if eqn.primitive.name in kinds.WRITES else None
        if access and access.is_of_whole_rows:
            shapes.add(access.aval.shape)
        elif eqn.primitive.name == "shard_map":
            local = written_shapes(eqn.params["jaxpr"])
            body, _ = jax_internals.open_up(eqn.params["jaxpr"])
            pairs = zip(body.outvars, eqn.outvars, strict=True)
            shapes |= {out.aval.shape for v, out in pairs if v.aval.shape in local}
    return shapes


def _is_lookup(interp: Interpreter, access: Access) -> bool:
    return (access.aval.shape, access.axes[-1]) in interp.survey.lookups


def _access_to_write(interp: Interpreter, eqn: Eqn) -> Access | None:
    access = Access.of(eqn)
    if not (access and access.axes and interp.may_be_sparse(access.aval)):
        return None
    if interp.is_backward and _is_lookup(interp, access):
        return access
    shape = access.aval.shape
    is_other = (shape, 0) in interp.survey.others and not _is_lookup(interp, access)
    is_plain = access.is_of_whole_rows and shape in interp.table_shapes
    return access if is_plain and not is_other else None


def _written(
    interp: Interpreter, access: Access, operands: tuple, windows: Value
) -> Sparse:
    """Returns a `Sparse` that holds `windows` at the places where `access` writes."""
    aval, axes = access.aval, access.axes
    starts = _starts(access, operands, aval)
    ids, array = access.rows(starts).ids, jnp.asarray(values.dense(windows))
    flat = access.flattened(array)
    entries = accesses.pasted(flat, starts, aval.shape, axes)
    entries = placement.like_rows_of(entries, aval, axes)
    is_scatter = access.eqn.primitive.name == "scatter-add"
    known = Known(not is_scatter, bags.pooled(access, windows))
    is_gradient = interp.is_backward
    rows = Sparse.of(aval, ids, entries, known, axes=axes, is_gradient=is_gradient)
    if flat.shape == entries.shape or not _is_on_each_device(aval):
        return _with_split_parts(rows, access, operands, array)
    if (key := interp.survey.row_keys.get(access.eqn.outvars[0])) is None:
        return rows
    corners = jnp.stack(accesses.corners(starts, aval.ndim, axes), -1)
    pieces = Pieces(ids[None], corners[None], flat[None])
    return rows.with_summands(Summands({key: pieces}))


def _is_on_each_device(aval: Aval) -> bool:
    return not (aval.sharding.mesh.explicit_axes or aval.sharding.mesh.auto_axes)


def _starts(access: Access, operands: tuple, aval: Aval) -> dict[int, jax.Array]:
    is_start = lambda var: jnp.issubdtype(var.aval.dtype, jnp.integer)
    pairs = enumerate(zip(operands, access.eqn.invars, strict=True))
    given = [values.dense(x) if i and is_start(var) else None for i, (x, var) in pairs]
    return access.starts(given, aval)


def _scatter_add(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    operand, _, updates = operands
    is_stored = isinstance(operand, Table) and interp.writes is not None
    if not (interp.is_backward or is_stored) and isinstance(operand, Computed | Table):
        return None  # computed densely, so that a later lookup can move before it
    if isinstance(updates, Sparse) or not (access := _access_to_write(interp, eqn)):
        return None
    rows = _written(interp, access, operands, updates)
    return arithmetic.add(interp, eqn, operand, rows)


def _one_window(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Returns a `Sparse` for a `pad` or `dynamic_update_slice` into zeros."""
    first, second = operands[:2]
    window, around = (first, second) if eqn.primitive.name == "pad" else (second, first)
    if isinstance(window, Sparse) or not values.is_zero(around):
        return None
    if not (access := _access_to_write(interp, eqn)):
        return None
    rows = _written(interp, access, operands, window)
    # Pass on any leak, as `window` may be the dense gradient of one table in a stack.
    return dataclasses.replace(rows, leak=getattr(window, "leak", None))


def _read_sparse(access: Access, array: Sparse, operands: tuple) -> jax.Array | None:
    """Looks up rows in a `Sparse`. The gradient of `t.at[ids].set(x)` needs this."""
    axes, eqn = array.selection.without_unit_axes().axes, access.eqn
    is_few = any(access.window[axis] < access.aval.shape[axis] for axis in axes)
    if eqn.primitive.name == "slice" or not (is_few and access.spans_rows_of(axes)):
        return None
    window = [access.window[axis] for axis in axes]
    if eqn.primitive.name == "dynamic_slice" and math.prod(window) > 1:
        return None  # `linear.py` keeps a slice of several rows sparse
    result = eqn.outvars[0].aval
    listed = access.covered(_starts(access, operands, array.aval), axes)
    rows = moving.take(array, array.aval, listed)
    if eqn.params.get("mode") == Mode.FILL_OR_DROP:
        rows = listed_only(listed.ids, rows, eqn.params["fill_value"])
    rows = rows.reshape(access.count, *window, *rows.shape[1:])
    rows = jnp.moveaxis(rows, range(1, 1 + len(axes)), [1 + axis for axis in axes])
    rows = rows.reshape([result.shape[axis] for axis in access.order])
    return placement.like(rows.transpose(np.argsort(access.order).tolist()), result)


def _on_auto_axes(access: Access) -> Aval | None:
    """Returns the table's type on an all-Auto mesh, if the ids may stay sharded.

    Under Auto axes, sharded ids can be checked and flattened without an all-gather.
    """
    aval, mesh = access.aval, access.aval.sharding.mesh
    if not (
        split.may_be_split(mesh) and access.is_of_whole_rows and access.batch_shape
    ):
        return None
    auto = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    return aval.update(sharding=jax.NamedSharding(auto, jax.P()))


def _read_split(access: Access, array: Value, operands: tuple) -> jax.Array | None:
    """Looks up rows without all-gathering the ids, or returns None if it cannot."""
    if not (aval := _on_auto_axes(access)):
        return None
    with placement.on_mesh_of(aval):
        ids = access.rows(_starts(access, operands, aval)).ids
    rows = moving.take_split(array, ids)
    return None if rows is None else placement.sharded(rows, aval)


def _with_split_parts(
    rows: Sparse, access: Access, operands: tuple, windows: jax.Array
) -> Sparse:
    """Gives `rows` a second copy of its ids and values, which is not all-gathered."""
    mesh = access.aval.sharding.mesh
    if not (mesh.explicit_axes and (aval := _on_auto_axes(access))):
        return rows
    with placement.on_mesh_of(aval):
        ids = access.rows(_starts(access, operands, aval)).ids
        flat = access.flattened(placement.sharded(windows, aval))
        if (pooled := rows.known.pooled) and pooled.is_plain:
            flat = flat.reshape(len(pooled.values), -1, *flat.shape[1:])[:, 0]
    parts = [Arrays(ids=ids, values=flat)]
    return rows.with_parts(split.evenly(x, mesh) for x in parts if split.may_pay(parts))


def _read(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    array, access = operands[0], Access.of(eqn)
    if access and isinstance(array, Sparse):
        return _read_sparse(access, array, operands)
    if not (access and access.axes and isinstance(array, values.Symbolic)):
        return None
    is_plain = isinstance(array, Table) and access.is_of_whole_rows
    if not (is_plain or _is_lookup(interp, access)):
        return None
    if _is_on_each_device(access.aval) and moving.is_elementwise(array):
        access = dataclasses.replace(access, splits_rows=True)
    result = eqn.outvars[0].aval
    stored = jax.typeof(array.source) if isinstance(array, Table) else access.aval
    fills = eqn.params.get("mode") == Mode.FILL_OR_DROP
    fill = np.asarray(eqn.params["fill_value"] if fills else 0, result.dtype)
    shape = [result.shape[axis] for axis in access.order]

    rows = _read_split(access, array, operands)
    stored = stored if rows is None else jax.typeof(rows)
    with placement.on_mesh_of(stored):
        starts = _starts(access, operands, stored)
        listed = access.rows(starts)
        if rows is None:
            rows = moving.take(array, stored.update(dtype=result.dtype), listed)
        rows = access.cut(rows, starts)
        is_zero_already = fill == 0 and isinstance(array, Table)
        if fills and not is_zero_already:
            rows = listed_only(listed.ids, rows, fill)
        rows = rows.reshape(shape).transpose(np.argsort(access.order).tolist())
    rows = placement.like(rows, result)

    axis = len(access.batch_shape) - 1
    if axis < 0:  # one slice, like `stack[i]`: remember it, as a lookup may follow
        return interp.computed(rows, result, eqn, operands=operands)
    is_in_order = access.order == sorted(access.order) and listed.ids.size != 0
    if not (access.is_of_whole_rows and is_in_order and listed.axes == (0,)):
        return rows
    if (table := moving.readable(array, listed)) is None:
        return rows
    return bags.looked_up(rows, table, listed.ids, axis, fill)


def _wrap_around(interp: Interpreter, eqn: Eqn, ids: Value, size: Value) -> Results:
    """Hides the constant in `ids + len(table)`, with which JAX wraps negative ids.

    XLA would otherwise compile a separate kernel for each length of table.
    """
    is_ids = isinstance(ids, jax.Array) and ids.ndim and ids.dtype == jnp.int32
    if not (is_ids and isinstance(size, values.Uniform) and size.constant is not None):
        return None
    if size.aval.ndim or int(size.constant) not in interp.survey.table_lengths:
        return None
    hidden = ids_lib.as_operand(int(size.constant), values.dense(ids))
    return None if isinstance(hidden, int) else interp.run_densely(eqn, ids, hidden)[0]


EVALUATORS: dict[str, Evaluator] = {
    "add": _wrap_around,
    **dict.fromkeys(kinds.READS, _read),
    **dict.fromkeys(("dynamic_update_slice", "pad"), _one_window),
    "scatter-add": _scatter_add,
}
