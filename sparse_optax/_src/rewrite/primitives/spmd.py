"""Evaluators for `shard_map` and `psum`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.selection import without
from sparse_optax._src.rewrite import boundaries, ordering, values
from sparse_optax._src.rewrite.boundaries import Exit
from sparse_optax._src.rewrite.forms import Parts
from sparse_optax._src.rewrite.interpreter import Interpreter, Results
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.sparse.entries import Known


def _with_common_ids(rows: Sparse, axes: tuple[str, ...]) -> Sparse:
    """Gives every device the ids of all devices along the mesh axes `axes`.

    A device keeps its own values, and gets rows of zeros for the other devices' ids.
    """
    if not axes:
        return rows
    ids = shards.gather_from_all(rows.ids, axes)
    count = jax.lax.axis_size(axes)
    is_own = jnp.repeat(jnp.arange(count), rows.ids.size) == jax.lax.axis_index(axes)
    entries = jnp.concatenate([rows.values] * count)
    entries = jnp.where(per_entry(is_own, entries), entries, 0)
    return values.derived([rows], rows.aval, ids, entries)


def _on_all_devices(stamp: jax.Array | None) -> jax.Array | None:
    axes = () if stamp is None else tuple(sorted(shards.varying_axes(stamp)))
    return jax.lax.pmax(stamp, axes) if axes else stamp


def _psum(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Sums a sparse array over devices, by joining all the devices' lists of rows."""
    axes = eqn.params["axes"]
    if len(operands) != 1 or not isinstance(rows := operands[0], Sparse):
        return None
    if eqn.params.get("axis_index_groups") or any(isinstance(a, int) for a in axes):
        return None

    join = functools.partial(shards.gather_from_all, axis_name=tuple(axes))
    joined = rows.map(join, eqn.outvars[0].aval)
    # `map` gathered `pooled.values` from all devices, but not its `bags` or `weights`.
    # So `pooled` is still right only if it has neither.
    pooled = joined.known.pooled
    return joined.replaced(
        ids=join(rows.ids),
        known=Known(pooled=pooled if pooled and pooled.is_plain else None),
        stamp=_on_all_devices(rows.stamp),
    )


def _shard_map(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    params, (body, _) = eqn.params, jax_internals.open_up(eqn.params["jaxpr"])
    if not interp.has_work_in(eqn):
        return None
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
    local = {v.aval.shape for whole, v in pairs if interp.has_table_shape(whole.aval)}
    # The body cannot close over sharded results from outside, so its writes must not
    # wait for them. It therefore starts with an empty `Awaited`.
    shapes = interp.table_shapes | local
    inner = dataclasses.replace(interp, table_shapes=shapes, awaited=ordering.Awaited())
    exits = boundaries.exits(interp, eqn)

    def send(exit: Exit, spec: jax.P, value: Value) -> Parts:
        if not isinstance(value, Sparse) or not interp.may_be_sparse(exit.aval):
            return Parts(exit.send_array(value))
        split = [placement.axis_names(x) for x in spec.partitions]
        split += [()] * (value.aval.ndim - len(split))
        column_axes = placement.axis_names(*without(split, value.axes))
        if value.axes != (0,) and any(split):
            return Parts(exit.send_array(value))
        if params["check_vma"]:
            differing = shards.varying_axes(value.ids)
            column_axes = tuple(name for name in column_axes if name in differing)
        value = _with_common_ids(value, column_axes)
        exit.send_rows(value)
        ids = value.ids
        if split[0]:
            first = jax.lax.axis_index(split[0]) * value.aval.shape[0]
            ids = jnp.where(ids >= 0, ids + first, -1)
        return Parts(value.values, ids, stamp=_on_all_devices(value.stamp))

    def receive(exit: Exit, result: Parts) -> Value:
        if result.ids is None:
            return exit.receive_array(result.values)
        ids = placement.sharded(result.ids, exit.aval)
        rows = exit.receive_rows(result._replace(ids=ids))
        entries = placement.like_rows_of(rows.values, exit.aval, rows.axes)
        return rows.replaced(values=entries)

    def per_shard(*arrays: jax.Array) -> list[Parts]:
        inputs = map(boundaries.inside, operands, arrays)
        return list(map(send, exits, params["out_specs"], inner.run(body, *inputs)))

    parts_spec = lambda spec: Parts(spec, jax.P(*spec.partitions[:1]), stamp=jax.P())
    results = jax.shard_map(
        per_shard,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(map(parts_spec, params["out_specs"])),
        axis_names=jaxprs.manual_axes(eqn),
        check_vma=params["check_vma"],
    )(*(boundaries.entering(interp, eqn, x) for x in operands))
    return list(map(receive, exits, results))


EVALUATORS = {"psum": _psum, "psum_invariant": _psum, "shard_map": _shard_map}
