"""Moving a lookup before the work that made its table: `f(t)[ids]` is `f(t[ids])`.

The interpreter still emits the whole `f(t)`, which is dropped as dead code unless
something else reads it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals, kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.jaxpr import recursion, rowwise
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.recursion import Recursive
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Computed, Table, Version, WideSum
from sparse_optax._src.rewrite.values import Sparse, Uniform, Value
from sparse_optax._src.rows import ops, placement, row_map, split
from sparse_optax._src.rows.arrays import Arrays, Mapped, listed_only, per_entry

# Moving a lookup before `t[1:] - t[:-1]` gives two lookups in `t`, and each such layer
# doubles them. An array that would get more lookups than this is computed whole.
_MAX_LOOKUPS_PER_ARRAY = 8


@dataclasses.dataclass(frozen=True)
class Given:
    """An operand of `compute` whose selected rows the caller has already taken."""

    rows: jax.Array


def take(value: Value, aval: Aval, rows: Selection) -> jax.Array:
    """Returns the listed rows of `value`. The row for an id of -1 may hold anything."""
    with placement.on_mesh_of(aval):
        return recursion.run(functools.partial(_take, {}), value, aval, rows)


def compute(made: Made, rows: Selection) -> jax.Array | None:
    """Computes only `rows` of the result of `made`, or None if `made` mixes rows."""

    def start(*request: Any) -> Recursive:
        # `request` is empty at first. In recursive calls it asks for an operand's rows.
        return _take(visits, *request) if request else _through(None, made, rows)

    visits: dict[Computed, int] = {}
    with placement.on_mesh_of(made.eqn.outvars[0].aval):
        taken = recursion.run(start)
    return None if taken is None else taken.reshape(rows.values_shape)


def is_elementwise(value: Value) -> bool:
    """Whether `take` can compute part of a row of `value` without the rest of it."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        match value:
            case Computed(made=Made() as made):
                if made.name not in kinds.ELEMENTWISE and made.name != row_map.NAME:
                    return False
                pending += made.operands
            case Sparse() | WideSum() | Table(version=Version(is_transient=True)):
                return False
    return True


def _take(
    visits: dict[Computed, int], value: Value | Given, aval: Aval, rows: Selection
) -> Recursive:
    """Implements `take`. To recurse, it yields `(value, aval, rows)`."""
    shape, rows = rows.values_shape, rows.without_unit_axes()
    taken = None
    match value:
        case Given():
            return value.rows.reshape(shape).astype(aval.dtype)
        case Uniform():
            taken = jnp.broadcast_to(placement.sharded(value.scalar, aval), shape)
        case Sparse() if value.selection.without_unit_axes().axes == rows.axes:
            unique = value.coalesced()
            taken = ops.gather(unique.values, _last_matches(rows.ids, unique.ids))
        case Table():
            taken = yield from _of_table(value, rows)
        case WideSum(table, update):
            taken = (yield table, aval, rows) + (yield update, aval, rows)
        case Computed(made=Made() as made) if _is_worth_moving(made, rows):
            key, trace = (rows.axes, id(rows.ids)), jax_internals.current_trace()
            if key not in value.taken or value.taken[key][0] != trace:
                visits[value] = visits.get(value, 0) + 1
                if visits[value] <= _MAX_LOOKUPS_PER_ARRAY:
                    taken = yield from _through(value, made, rows)
                value.taken[key] = trace, rows.ids, taken
            taken = value.taken[key][2]
    if taken is None:
        taken = _read(values.dense(value), rows)
    return taken.reshape(shape).astype(aval.dtype)


def readable(value: Value, rows: Selection) -> jax.Array | Mapped | None:
    """Returns `value` in a form that `rows.ops` reads in one pass, if it has one."""
    if isinstance(value, Table):
        return None if value.casts or value.version.is_transient else value.source
    made = value.made if isinstance(value, Computed) else None
    return _mapped(made, rows) if made and _is_worth_moving(made, rows) else None


def take_split(value: Value, ids: jax.Array) -> jax.Array | None:
    """Looks up a vector of `ids` on an Explicit mesh, without all-gathering the ids.

    The rows come back split over all devices. Returns None if that cannot be cheaper,
    or if `value` is not a stored table, a waiting table or a cast of either.
    """
    casts: list[np.dtype] = []
    while (made := getattr(value, "made", None)) and made.name in kinds.CASTS:
        value = made.operands[0]
        casts.insert(0, made.eqn.outvars[0].aval.dtype)
    table: Any = None
    if isinstance(value, Table) and not value.version.is_transient:
        table, casts = value.source, value.casts + casts
        value.version.is_looked_up = True
    elif isinstance(value, Computed) and value.made:
        table = readable(value, Selection(value.array.shape, (0,), ids))
    if table is None:
        return None
    aval = jax.typeof(table.operands.table if isinstance(table, Mapped) else table)
    mesh = aval.sharding.mesh
    if not (mesh.explicit_axes and split.suits_lookup(aval, Arrays(ids=ids), 1)):
        return None
    with placement.on_mesh_of(aval):
        rows = ops.gather(table, split.on_all_devices(ids, mesh))
        return functools.reduce(lambda x, dtype: x.astype(dtype), casts, rows)


def _mapped(made: Made, rows: Selection) -> Mapped | None:
    """Returns `made` as a `Mapped`, if it works row by row on stored arrays only."""
    if made.name != row_map.NAME or rows.axes != tuple(range(len(rows.axes))):
        return None
    tables = [x for x in made.operands if isinstance(x, Table)]
    if any(x.deferred or x.version.is_transient for x in tables):
        return None
    pairs = zip(made.operands, row_map.operand_axes(made.eqn, 0), strict=True)
    if not all(axis is None or isinstance(x, Table | jax.Array) for x, axis in pairs):
        return None
    for table in tables:
        table.version.is_looked_up = True
    arrays = [
        x.source if isinstance(x, Table) else values.dense(x) for x in made.operands
    ]
    return row_map.as_mapped(made.eqn, list(map(jnp.asarray, arrays)), len(rows.axes))


def _is_worth_moving(made: Made, rows: Selection) -> bool:
    is_row_map = made.name == row_map.NAME
    if is_row_map and waiting.SCOPE in jax_internals.scope_names(made.eqn):
        return waiting.is_short(rows.ids.size, rows.num_rows)
    return rows.is_short


def _read(array: jax.Array, rows: Selection) -> jax.Array:
    leading = tuple(range(rows.axes[-1] + 1))
    # A lookup in `concatenate([a, b])` reads both `a` and `b`, with padding for the ids
    # that lie in the other. Use a gather that XLA can fuse with the join of the rows.
    gather = ops.fusible_gather if rows.is_mostly_padding else ops.gather
    taken = gather(jnp.asarray(array), rows.refined(leading).ids, len(leading))
    return taken if rows.axes == leading else rows.unrefine(taken, leading)


def _of_table(table: Table, rows: Selection) -> Recursive:
    stored, version = jax.typeof(table.source), table.version
    version.is_looked_up = True
    with placement.on_mesh_of(stored):
        rows = dataclasses.replace(rows, ids=placement.sharded(rows.ids, stored))
        if not version.is_transient:
            taken = _read(table.source, rows)
    if version.is_transient:
        before = dtypes.widen((yield version.before, stored, rows))
        taken = (before + (yield version.update, stored, rows)).astype(stored.dtype)
    return functools.reduce(lambda x, dtype: x.astype(dtype), table.casts, taken)


def _last_matches(ids: jax.Array, among: jax.Array) -> jax.Array:
    """Returns the last position of each of `ids` in `among`, or -1 if it is absent."""
    if among.size == 0:
        return jnp.full_like(ids, -1)
    order = jnp.argsort(among, stable=True)
    last = order[jnp.searchsorted(among[order], ids, side="right") - 1]
    return jnp.where((among[last] == ids) & (ids >= 0), last, -1).astype(jnp.int32)


@jax.custom_jvp
def with_derivative_of(quick: jax.Array, slow: jax.Array) -> jax.Array:
    """Returns `quick`, but differentiates as `slow`, which must have the same value."""
    return quick


@with_derivative_of.defjvp
def _take_the_slow_derivative(primals: tuple, tangents: tuple) -> tuple:
    return with_derivative_of(*primals), tangents[1]


def _through(value: Computed | None, made: Made, rows: Selection) -> Recursive:
    """Computes `rows` of `made`'s result from rows of its operands. None if unable."""
    eqn, name, params = made.eqn, made.name, made.eqn.params
    aval = eqn.outvars[made.result].aval
    if value and name in kinds.CUSTOM_DERIVATIVES:  # the operand is the body's result
        taken = yield made.operands[0], aval, rows
        if not dtypes.is_inexact(aval.dtype):
            return taken
        pair = rowwise.alike(eqn, [taken, _read(value.array, rows)])
        return with_derivative_of(*pair)
    if name == "reshape" and params["dimensions"] is None:
        source = eqn.invars[0].aval
        kept = rowwise.reshaped_axes(aval.shape, rows.axes, source.shape)
        if kept is None:
            return None
        taken = yield made.operands[0], source, Selection(source.shape, kept, rows.ids)
        return placement.sharded(taken, aval)
    # For `table.at[ids].get(out_sharding=...)`, JAX first reshards the table to a mesh
    # of Auto axes. Read the rows on the original mesh, and reshard only those.
    if name in kinds.IDENTITIES and _changes_mesh(eqn):
        source = eqn.invars[0].aval
        rows = dataclasses.replace(rows, ids=placement.sharded(rows.ids, source))
        return placement.sharded(take(made.operands[0], source, rows), aval)
    if value and (mapped := _mapped(made, rows)):
        taken = ops.gather(mapped, placement.sharded(rows.ids, aval), len(rows.axes))
        return placement.sharded(taken, aval)
    if name == "iota":
        return _rows_of_iota(params["dimension"], rows)

    if name in kinds.SHIFTING and not any(isinstance(x, Given) for x in made.operands):
        # `t[k]` first slices out `t[k:k + 1]`. Index its axis of length 1 too, so
        # that `t[k][ids]` reads its rows from table `k` alone, not from all of `t`.
        rows = rows.with_unit_axes()
    links = {a: rowwise.operand_axes(eqn, made.result, a) for a in rows.axes}
    if None in links.values():
        return (yield from _overwritten(made, rows))
    operands, lists = [], []
    is_joined = name == "concatenate" and params["dimension"] in rows.axes
    is_thin = rows.is_mostly_padding or (is_joined and len(made.operands) > 2)
    for i, (operand, var) in enumerate(zip(made.operands, eqn.invars, strict=True)):
        own_axes = {a: link[i] for a, link in links.items() if link}
        axes = {a: b for a, b in own_axes.items() if b is not None}
        spans = {a: rowwise.span(made, i, a, values.dense) for a in axes}
        shifts = {a: span.to_operand for a, span in spans.items() if span}
        own = rows.carried(var.aval.shape, axes, shifts) if axes else None
        own = own and dataclasses.replace(own, is_mostly_padding=is_thin)
        taken = (yield operand, var.aval, own) if own else values.dense(operand)
        operands.append(taken)
        lists.append(own)
    return _on_lists(made._replace(operands=operands), lists, rows)


def _changes_mesh(eqn: Eqn) -> bool:
    return eqn.invars[0].aval.sharding.mesh != eqn.outvars[0].aval.sharding.mesh


def _on_lists(made: Made, lists: list, rows: Selection) -> jax.Array:
    """Runs `made.eqn` on operands that have been cut down to the rows it needs.

    `lists[i]` is the `Selection` taken from operand `i`, or None if that is whole.
    """
    name, params, operands = made.name, made.eqn.params, made.operands

    def where_listed(i: int, inside: jax.Array, outside: jax.Array) -> jax.Array:
        flags = per_entry(lists[i].ids >= 0, inside)
        flags, inside, outside = rowwise.alike(made.eqn, [flags, inside, outside])
        return jnp.where(flags, inside, outside)

    if name in kinds.IDENTITIES or (name == "split" and params["axis"] in rows.axes):
        return operands[0]
    if name == "concatenate" and params["dimension"] in rows.axes:
        choose = lambda others, i: where_listed(i, operands[i], others)
        return functools.reduce(choose, range(1, len(operands)), operands[0])
    listed = [own.axes if own else () for own in lists]
    result = rowwise.bind_on_entries(made, listed, rows.axes, rows.ids.size)
    if name == "pad":
        return where_listed(0, result, operands[1])
    if name == "dynamic_update_slice":
        return where_listed(1, result, operands[0])
    return result


def _rows_of_iota(axis: int, rows: Selection) -> jax.Array:
    if axis not in rows.axes:
        (position,) = rows.positions_of([axis])
        return jax.lax.broadcasted_iota(jnp.int32, rows.values_shape, position)
    return jax.lax.broadcast_in_dim(rows.indices()[axis], rows.values_shape, [0])


def writes_whole_rows(made: Made, axes: tuple[int, ...]) -> Access | None:
    access = Access.of(made.eqn) if made.name in ("scatter", "scatter-add") else None
    return access if access and access.spans_rows_of(axes) else None


def _overwritten(made: Made, rows: Selection) -> Recursive:
    """Computes `rows` of `array.at[ids].set(...)` or `.add(...)`, or returns None."""
    if not (access := writes_whole_rows(made, rows.axes)):
        return None
    aval, (indices, updates) = access.aval, map(values.dense, made.operands[1:])
    ids = access.covered(access.starts([None, indices], aval), rows.axes).ids
    windows = placement.sharded(jnp.transpose(updates, access.order), aval)
    windows = windows.reshape(access.count, *access.window)
    row_axes = [1 + a for a in rows.axes]
    windows = jnp.moveaxis(windows, row_axes, range(1, 1 + len(row_axes)))
    written = windows.reshape(ids.size, *rows.values_shape[1:])

    old = yield made.operands[0], aval, rows
    if made.name == "scatter-add":
        ids, written = ops.coalesce(ids, written)
    matches = _last_matches(rows.ids, ids)
    new, old = rowwise.alike(made.eqn, [ops.gather(written, matches), old])
    return old + new if made.name == "scatter-add" else listed_only(matches, new, old)
