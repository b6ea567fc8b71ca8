"""The compiled parts of `read_rows`, `write_rows` and `reset_rows`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.trees import changed
from sparse_optax._src.catch_up import ring
from sparse_optax._src.exact import corrections, current, history
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.exact.history import History
from sparse_optax._src.jaxpr.graph import Graph, Node
from sparse_optax._src.rows import ops, placement
from sparse_optax._src.rows.arrays import Pooled
from sparse_optax._src.rows.order import replacing
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import TrackChangesState
from sparse_optax._src.tables import arguments, pending, row_call
from sparse_optax._src.tables import owners as owners_lib
from sparse_optax._src.tables.row_call import RowCall


@jax.jit(static_argnums=0)
def read(
    call: RowCall, params: optax.Params, opt_state: optax.OptState, ids: dict
) -> dict[str, PyTree]:
    owners, gather = call.owners(params, opt_state), functools.partial(call.gather, ids)
    shaped = lambda table, rows: rows.reshape(ids[table].shape + rows.shape[1:])
    waiting: dict[str, jax.Array] = {}

    def read_pending(number: str, table: str, held: pending.Held) -> pending.Held:
        for field, rows in held.read(row_call.flat(ids[table])).items():
            waiting[row_call.pending_name(number, table, field)] = shaped(table, rows)
        return held

    pending.visited(read_pending, call.tx, params, opt_state, call.row_dims)
    params = changed(gather, ids, params)
    state = changed(lambda name, x: gather(owners[name], x), owners, opt_state)
    state = pending.without_past_sums(state)
    if exact_state.find(state):
        # Catch the gathered rows up by flushing them as if they were whole tables.
        # Tables with no ids get flushed too, but those results are unused.
        def entries(
            table: str, past: History, last_step: jax.Array, masks: list
        ) -> jax.Array:
            if table not in ids:
                return last_step
            dims, own = call.row_dims[table], row_call.flat(ids[table])
            axes_of = lambda x: min(x.ndim, len(dims))
            pick = lambda x: ops.gather(x, flags.ids_in(x, own, dims), axes_of(x))
            return corrections.corrected(past, last_step, masks, pick)

        params, state = current.settled(params, corrections.mapped(entries, state))
        # Return `last_step` only at `ids`. A checkpoint of changed rows would otherwise
        # hold the whole array, and loading it would undo earlier calls of `write_rows`.
        last_steps = owners_lib.of_last_steps(state, ids)
        state = changed(lambda _, x: jnp.zeros_like(x), last_steps, state)
        owners = owners | last_steps
    params = changed(shaped, ids, params, keep=False)
    state = changed(lambda name, x: shaped(owners[name], x), owners, state, keep=False)
    rows = {"params": params, "opt_state": state}
    return rows | {"pending": waiting} if waiting else rows


@jax.jit(static_argnums=0)
def write(
    call: RowCall,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: dict,
    rows: dict,
) -> tuple:
    owners, lost = call.owners(params, opt_state), []

    def given(field: str, name: str, table: str, row_shape: tuple) -> jax.Array:
        name = "/".join(filter(None, (field, name)))
        shape = ids[table].shape + row_shape
        if name not in rows or rows[name].shape != shape:
            raise ValueError(
                f"write_rows: these ids need rows '{name}' of shape {shape}, but got "
                f"{rows[name].shape if name in rows else 'none'}. Pass what read_rows "
                "gave for the same optimizer and tables, with as many ids."
            )
        return row_call.flat(rows[name], ids[table].ndim)

    def rows_for(field: str, name: str, table: str, array: jax.Array) -> jax.Array:
        return given(field, name, table, array.shape[len(call.row_dims[table]) :])

    distinct = call.distinct(ids)

    def write_pending(number: str, table: str, held: pending.Held) -> pending.Held:
        held = held.without(distinct[table])
        name = functools.partial(row_call.pending_name, number, table)
        if f"pending/{name('values')}" in rows:
            held, count = held.with_rows(
                distinct[table],
                given("pending", name("is_listed"), table, ()).astype(bool),
                given("pending", name("values"), table, held.values.shape[1:]),
            )
            lost.append(count)
        return held

    tables = trees.by_name(params)
    new_params = {x: rows_for("params", x, x, tables[x]) for x in ids}
    state_rows = lambda name, x: rows_for("opt_state", name, owners[name], x)
    new_state = changed(state_rows, owners, opt_state)
    new_state = _with_averages(history.as_stored, new_state, new_params)
    state = pending.visited(write_pending, call.tx, params, opt_state, call.row_dims)
    put = lambda table, x: ops.scatter(x, distinct[table], new_params[table])
    params = changed(put, ids, params)
    state = _with_rows(call, state, owners, distinct, new_state)
    return params, state, sum(lost) if lost else None


@jax.jit(static_argnums=0)
def reset(
    call: RowCall,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: dict,
    values: dict,
) -> tuple:
    owners, distinct = call.owners(params, opt_state), call.distinct(ids)

    def new_rows(table: str, array: jax.Array) -> jax.Array:
        own, row_shape = ids[table], array.shape[len(call.row_dims[table]) :]
        if isinstance(picked := values.get(table), Pooled):
            return picked.values[picked.bags].astype(array.dtype)
        shape = values[table].shape if table in values else None
        if shape not in (own.shape + row_shape, row_shape, ()):
            raise ValueError(
                f"reset_rows: the values for {arguments.describe(table)} have shape "
                f"{shape}. Give {own.shape + row_shape}, or {row_shape} or a number "
                "for all ids."
            )
        rows = jnp.broadcast_to(values[table], own.shape + row_shape)
        return row_call.flat(rows, own.ndim).astype(array.dtype)

    new_params = trees.by_name(changed(new_rows, ids, params, keep=False))
    given = new_params | {k: x for k, x in values.items() if isinstance(x, Pooled)}
    put = lambda table, x: ops.scatter(x, distinct[table], given[table])
    params = changed(put, ids, params)
    fresh = _fresh(call.tx, params, owners)

    def fresh_rows(name: str, old: jax.Array) -> jax.Array:
        own, dims = distinct[owners[name]], call.row_dims[owners[name]]
        if not fresh[name].ndim:
            return jnp.full(own.shape + old.shape[len(dims) :], fresh[name])
        # Index with JAX, not `ops.gather`: XLA then fuses the lookup with `tx.init`,
        # and computes only these rows of the fresh state.
        aval = jax.typeof(fresh[name])
        spec = jax.P(None, *placement.partitions(aval)[len(dims) :])
        is_typed = aval.sharding.mesh.explicit_axes
        split = aval.sharding.update(spec=spec) if is_typed else None
        listed = fresh[name].at[ids_lib.unravel(own, dims)]
        return listed.get(mode="clip", wrap_negative_indices=False, out_sharding=split)

    drop = lambda _, table, held: held.without(distinct[table])
    opt_state = pending.visited(drop, call.tx, params, opt_state, call.row_dims)
    new_state = changed(fresh_rows, owners, opt_state)
    # Start moving averages from `new_params`. If we read the same rows back from the
    # table, XLA would copy the table.
    new_state = _with_averages(lambda _, __, rows: rows, new_state, new_params)
    return params, _with_rows(call, opt_state, owners, distinct, new_state)


@jax.jit(static_argnums=0)
def _init(tx: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    return tx.init(params)


def _fresh(
    tx: optax.GradientTransformation, params: optax.Params, names: Collection[str]
) -> dict[str, Any]:
    """Returns the named arrays of `tx.init(params)`, without computing the others.

    For an array that is filled with one number, it returns only that number.
    """

    def chosen(params: optax.Params) -> list[jax.Array]:
        state = trees.by_name(_init(tx, params))
        return [state[name] for name in names]

    traced = lambda given: jax_internals.without_dead_code(
        jax.make_jaxpr(chosen)(given)
    )
    # On a mesh, XLA would build sharded state whole, only to look up a few of its rows.
    # So leave the mesh out, unless the state is computed from the parameters.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        program = traced(trees.Shapes.of(params).tree())
    body, _ = jax_internals.open_up(program)
    read = (*body.outvars, *(x for eqn in body.eqns for x in eqn.invars))
    if not {*map(id, body.invars)}.isdisjoint(map(id, read)):
        program = traced(params)
    arrays = jax_internals.evaluate(program, *jax.tree.leaves(params))
    numbers = map(_filled_with, Graph(program).outputs)
    found = zip(names, arrays, numbers, strict=True)
    return {name: array if x is None else x for name, array, x in found}


def _filled_with(node: Node) -> np.ndarray | None:
    if node.literal is not None and not node.shape:
        return np.asarray(node.literal, node.aval.dtype)
    if node.name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    number = _filled_with(node.sources[0])
    return None if number is None else number.astype(node.aval.dtype)


def _with_averages(
    average_of: Callable, opt_state: optax.OptState, rows: dict
) -> optax.OptState:
    def replaced(state: exact_state.ExactState) -> exact_state.ExactState:
        past = exact_state.history_of(state)
        own = lambda table, x: average_of(past, x, rows[table])
        return state._replace(average=changed(own, rows, state.average))

    return exact_state.replaced(replaced, opt_state)


def _with_rows(
    call: RowCall,
    opt_state: optax.OptState,
    owners: dict,
    ids: dict,
    new: optax.OptState,
) -> optax.OptState:
    """Writes the state rows in `new` at `ids`, and marks the rows as up to date."""

    def marked(
        table: str, past: History, last_step: jax.Array, masks: list
    ) -> jax.Array:
        if table not in ids:
            return last_step
        old = call.gather(ids, table, last_step)
        now = ring.up_to_date(past, old)
        # A table that was added to a saved run is recognized by its `last_step`, so
        # `reset_rows` must leave that alone in such a table. `write_rows` always sets
        # it: a table whose rows are being restored from a checkpoint looks added too.
        if call.where == "reset_rows":
            is_new = corrections.standing(past, last_step, masks).is_new
            now = jnp.where(is_new, old, now)
        return ops.scatter(last_step, ids[table], replacing(ids[table], old, now))

    def noted(state: TrackChangesState) -> TrackChangesState:
        note = lambda table, x: flags.raised(x, ids[table], call.row_dims[table])
        return state._replace(changed=changed(note, ids, state.changed))

    rows = trees.by_name(new)
    put = lambda name, x: ops.scatter(x, ids[owners[name]], rows[name])
    opt_state = corrections.mapped(marked, changed(put, owners, opt_state))
    return flags.mapped(noted, TrackChangesState, opt_state)
