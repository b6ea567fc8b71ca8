"""Reading, writing and resetting rows of tables together with their optimizer state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import ids as ids_lib
from sparse_optax._src import jax_internals
from sparse_optax._src.autodiff import earlier_reads, placement
from sparse_optax._src.catch_up import current, history, pairing, ring, stamps
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.catch_up.history import History
from sparse_optax._src.catch_up.pairing import changed
from sparse_optax._src.rows import flags, ops, shards
from sparse_optax._src.rows.arrays import replacing
from sparse_optax._src.rows.flags import TrackChangesState
from sparse_optax._src.tables import layout, pending

_NO_ROOM = (
    "write_rows: `accumulate` has no room for the pending gradients of {} rows. Write "
    "them before its next step, and not as copies; or drop them with "
    "`del rows['pending']`."
)


def read_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: Any,
    *,
    row_axes: Any = None,
) -> dict[str, Any]:
    """Some rows of the tables with their optimizer state, for `write_rows`.

    Under an exact optimizer the rows are brought up to date, so they may be written
    back at any later step.

    Args:
        tx: Any optimizer whose state follows the rows, stock optax included.
        params: Its parameters.
        opt_state: Its state.
        ids: A tree like `params` of integer arrays, which may leave out a leaf or have
            None for it. A negative id is padding, and reads zeros.
        row_axes: For a stack of tables, over how many leading axes the ids count. A
            number, or a prefix tree of them. By default that of the optimizer, or 1 if
            it keeps no state by row.

    Returns:
        A dict of plain arrays, which each begin with the shape of their table's ids.
        `"params"` and `"opt_state"` are trees like those, with None for all that is not
        such a row. Under `accumulate`, `"pending"` has the rows' waiting gradients.

    Examples:
        >>> table, tx = jnp.arange(5.0), so.adagrad(0.1, initial_accumulator_value=2.0)
        >>> rows = so.read_rows(tx, table, tx.init(table), [3, 1])
        >>> print(rows["params"], rows["opt_state"].accumulator)
        [3. 1.] [2. 2.]
    """
    call, ids = _checked("read_rows", tx, params, opt_state, ids, row_axes)
    return _noted(_read(call, params, opt_state, ids), ids, params)


def write_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: Any,
    rows: Mapping[str, Any],
    *,
    row_axes: Any = None,
) -> tuple[optax.Params, optax.OptState]:
    """Puts rows from `read_rows` at any ids, and returns `(params, opt_state)`.

    Padding is skipped, and an id that repeats gets the first of its rows. It works in
    place in a `jit` that `params` and `opt_state` are donated to. See `read_rows` for
    the arguments.

    Examples:
        >>> table, tx = jnp.arange(5.0), so.adagrad(0.1)
        >>> rows = so.read_rows(tx, table, state := tx.init(table), [3, 1])
        >>> print(so.write_rows(tx, table, state, [0, -1], rows)[0])
        [3. 1. 2. 3. 4.]
    """
    if not (isinstance(rows, Mapping) and "params" in rows):
        raise TypeError(
            f"write_rows needs the dict that read_rows gives, but got {type(rows)}. To "
            "set new values with fresh state, use reset_rows."
        )
    call, ids = _checked("write_rows", tx, params, opt_state, ids, row_axes)
    rows = _noted(pairing.by_name(rows), ids, params)  # they may come from these tables
    ids = _after_reads(ids, params)
    params, opt_state, lost = _write(call, params, opt_state, ids, rows)
    if lost is not None and jax_internals.is_traced(lost):
        report = lambda require, lost: require(lost == 0, _NO_ROOM, lost)
        jax_internals.check_under_checkify(report, lost)
    elif lost:
        raise ValueError(_NO_ROOM.format(lost))
    return params, opt_state


def reset_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: Any,
    values: Any,
    *,
    row_axes: Any = None,
) -> tuple[optax.Params, optax.OptState]:
    """Sets rows to `values`, with the state that `tx.init` would give them.

    They then train as rows that no batch has listed yet. State that all rows share,
    such as the count of steps, stays. A gradient that waits for them in `accumulate` is
    dropped. It returns `(params, opt_state)`, and is otherwise like `write_rows`.

    `values` is a tree like `ids`, with a row for each id, or one row or number for all.

    Examples:
        >>> table, tx = jnp.ones(3), so.adagrad(0.5)
        >>> grad = so.SparseGrad([0, 1], [2.0, 2.0], num_rows=3)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> table, state = so.reset_rows(tx, table, state, [1], 7.0)
        >>> print(table.round(2), state.accumulator)
        [0.5 7.  1. ] [4. 0. 0.]
    """
    call, ids = _checked("reset_rows", tx, params, opt_state, ids, row_axes)
    values = layout.for_tables(values, params, "reset_rows: `values`")
    for name in values.keys() - ids.keys():
        raise ValueError(
            f"reset_rows: {layout.describe(name)} has values but no ids. Give it both, "
            "or neither."
        )
    values = {name: jnp.asarray(x) for name, x in values.items()}
    return _reset(call, params, opt_state, _after_reads(ids, params), values)


@dataclasses.dataclass(frozen=True)
class _Call:
    """What is static in a call."""

    where: str
    tx: optax.GradientTransformation
    tables: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def row_dims(self) -> layout.RowDims:
        return dict(self.tables)

    def owners(self, params: Any, opt_state: Any) -> dict[str, str]:
        return layout.shared_owners(
            self.tx, params, opt_state, self.row_dims, self.where
        )

    def gather(self, ids: Mapping, table: str, array: jax.Array) -> jax.Array:
        return ops.gather(array, _flat(ids[table]), len(self.row_dims[table]))

    def on_pending(self, visit: Callable, params: Any, opt_state: Any) -> Any:
        return pending.visited(visit, self.tx, params, opt_state, self.row_dims)


def _checked(
    where: str, tx: Any, params: Any, opt_state: Any, ids: Any, row_axes: Any
) -> tuple[_Call, dict[str, jax.Array]]:
    current.refuse_caught_up(params, opt_state, where)
    ids = layout.for_tables(ids, params, f"{where}: `ids`")
    row_dims = layout.row_dims_of(params, opt_state, ids, row_axes, where)
    for name, dims in row_dims.items():
        what = f"{where}: ids for {layout.describe(name)}"
        own = ids_lib.as_integers(ids[name], what)
        ids[name] = ids_lib.checked(own, math.prod(dims))
    return _Call(where, tx, tuple(row_dims.items())), ids


def _noted(rows: dict, names: Iterable[str], params: Any) -> dict[str, Any]:
    for table in map(pairing.by_name(params).get, names):
        earlier_reads.noted(table, rows)
    return rows


def _after_reads(ids: dict, params: Any) -> dict[str, jax.Array]:
    tables = pairing.by_name(params)
    return {name: earlier_reads.awaited_by(x, tables[name]) for name, x in ids.items()}


def _flat(array: jax.Array, ndim: int | None = None) -> jax.Array:
    """`array` with its first `ndim` axes, or all, as one that each device has whole."""
    ndim = array.ndim if ndim is None else ndim
    return jax.lax.collapse(shards.replicate_leading(array, ndim), 0, ndim)


@jax.jit(static_argnums=0)
def _read(call: _Call, params: Any, opt_state: Any, ids: dict) -> dict[str, Any]:
    owners, gather = call.owners(params, opt_state), functools.partial(call.gather, ids)
    shaped = lambda table, rows: rows.reshape(ids[table].shape + rows.shape[1:])
    waiting: dict[str, jax.Array] = {}

    def read_pending(number: str, table: str, held: pending.Held) -> pending.Held:
        for field, rows in held.read(_flat(ids[table])).items():
            waiting[_pending_name(number, table, field)] = shaped(table, rows)
        return held

    call.on_pending(read_pending, params, opt_state)
    params = changed(gather, ids, params)
    state = changed(lambda name, x: gather(owners[name], x), owners, opt_state)
    state = pending.without_past_sums(state)
    times: dict[str, str] = {}
    if exact_state.find(state):
        # These rows are now tables of their own, and the rest is dead code.
        def entries(table: str, past: History, last_step: Any, masks: list) -> Any:
            if table not in ids:
                return last_step
            return stamps.corrected(past, last_step, masks, pick(table))

        def pick(table: str) -> Callable[[jax.Array], jax.Array]:
            dims, own = call.row_dims[table], _flat(ids[table])
            return lambda x: ops.gather(
                x, flags.ids_in(x, own, dims), min(x.ndim, len(dims))
            )

        params, state = current.settled(params, stamps.mapped(entries, state))
        # A delta that held `last_step` whole would undo the stamps of earlier ones.
        times = layout.times(state, ids)
        state = changed(lambda _, x: jnp.zeros_like(x), times, state)
    owners = owners | times
    return {
        "params": changed(shaped, ids, params, keep=False),
        "opt_state": changed(
            lambda name, x: shaped(owners[name], x), owners, state, keep=False
        ),
    } | ({"pending": waiting} if waiting else {})


def _pending_name(number: str, table: str, field: str) -> str:
    return ".".join(filter(None, (number, table.replace("/", "."), field)))


@jax.jit(static_argnums=0)
def _write(call: _Call, params: Any, opt_state: Any, ids: dict, rows: dict) -> tuple:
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
        return _flat(rows[name], ids[table].ndim)

    def rows_for(field: str, name: str, table: str, array: jax.Array) -> jax.Array:
        return given(field, name, table, array.shape[len(call.row_dims[table]) :])

    distinct = {table: distinct_ids(x) for table, x in ids.items()}

    def write_pending(number: str, table: str, held: pending.Held) -> pending.Held:
        held = held.without(distinct[table])
        name = functools.partial(_pending_name, number, table)
        if f"pending/{name('values')}" in rows:
            held, count = held.with_rows(
                distinct[table],
                given("pending", name("is_listed"), table, ()).astype(bool),
                given("pending", name("values"), table, held.values.shape[1:]),
            )
            lost.append(count)
        return held

    tables = pairing.by_name(params)
    new_params = {x: rows_for("params", x, x, tables[x]) for x in ids}
    new_state = changed(
        lambda name, x: rows_for("opt_state", name, owners[name], x), owners, opt_state
    )
    new_state = _with_averages(history.as_stored, new_state, new_params)
    state = call.on_pending(write_pending, params, opt_state)
    put = lambda table, x: ops.scatter(x, distinct[table], new_params[table])
    return (
        changed(put, ids, params),
        _with_rows(call, state, owners, distinct, new_state),
        sum(lost) if lost else None,
    )


@jax.jit(static_argnums=0)
def _reset(call: _Call, params: Any, opt_state: Any, ids: dict, values: dict) -> tuple:
    owners = call.owners(params, opt_state)
    distinct = {table: distinct_ids(x) for table, x in ids.items()}

    def new_rows(table: str, array: jax.Array) -> jax.Array:
        own, row_shape = ids[table], array.shape[len(call.row_dims[table]) :]
        shape = values[table].shape if table in values else None
        if shape not in (own.shape + row_shape, row_shape, ()):
            raise ValueError(
                f"reset_rows: the values for {layout.describe(table)} have shape "
                f"{shape}. Give {own.shape + row_shape}, or {row_shape} or a number "
                "for all ids."
            )
        rows = _flat(jnp.broadcast_to(values[table], own.shape + row_shape), own.ndim)
        return rows.astype(array.dtype)

    new_params = pairing.by_name(changed(new_rows, ids, params, keep=False))
    put = lambda table, x: ops.scatter(x, distinct[table], new_params[table])
    params = changed(put, ids, params)
    fresh = _fresh(call.tx, params, owners)

    def fresh_rows(name: str, _: jax.Array) -> jax.Array:
        # With a plain gather, and no kernel of ours, XLA computes only these rows.
        dims, aval = call.row_dims[owners[name]], jax.typeof(fresh[name])
        spec = jax.P(None, *placement.partitions(aval)[len(dims) :])
        is_typed = aval.sharding.mesh.explicit_axes
        split = aval.sharding.update(spec=spec) if is_typed else None
        listed = fresh[name].at[ids_lib.unravel(distinct[owners[name]], dims)]
        return listed.get(mode="clip", wrap_negative_indices=False, out_sharding=split)

    drop = lambda _, table, held: held.without(distinct[table])
    opt_state = call.on_pending(drop, params, opt_state)
    new_state = changed(fresh_rows, owners, opt_state)
    # Read from the table, these would make XLA copy it before its next step.
    new_state = _with_averages(lambda _, __, rows: rows, new_state, new_params)
    return params, _with_rows(call, opt_state, owners, distinct, new_state)


@jax.jit(static_argnums=0)
def _init(tx: optax.GradientTransformation, params: Any) -> Any:
    return tx.init(params)


def _fresh(tx: Any, params: Any, names: Collection[str]) -> dict[str, jax.Array]:
    """These arrays of `tx.init(params)`, which is traced once for all tables."""

    def chosen(params: Any) -> list[jax.Array]:
        state = pairing.by_name(_init(tx, params))
        return [state[name] for name in names]

    program = jax_internals.without_dead_code(jax.make_jaxpr(chosen)(params))
    arrays = jax_internals.evaluate(program, *jax.tree.leaves(params))
    return dict(zip(names, arrays, strict=True))


def _with_averages(average_of: Callable, opt_state: Any, rows: dict) -> Any:
    """`opt_state` with `average_of(history, average, rows)` for each moving average."""

    def replaced(state: Any) -> Any:
        past = exact_state.history_of(state)
        own = lambda table, x: average_of(past, x, rows[table])
        return state._replace(average=changed(own, rows, state.average))

    return exact_state.replaced(replaced, opt_state)


def distinct_ids(ids: jax.Array) -> jax.Array:
    """`ids` as a vector, with padding for each repeat."""
    if not (flat := _flat(ids)).size:
        return flat
    return ops.coalesce(flat, jnp.zeros_like(flat, jnp.float32))[0]


def _with_rows(
    call: _Call, opt_state: Any, owners: dict, ids: dict, new_state: Any
) -> Any:
    """Writes the rows that `new_state` has for `owners`, as up-to-date ones."""

    def stamped(table: str, past: History, last_step: jax.Array, masks: list) -> Any:
        if table not in ids:
            return last_step
        old = call.gather(ids, table, last_step)
        new = ring.up_to_date(past, old)
        # A stamp would hide from the next step that the table is new. But a run may
        # look so too, between taking the history of a delta and writing its rows.
        if call.where == "reset_rows":
            new = jnp.where(stamps.standing(past, last_step, masks).is_new, old, new)
        return ops.scatter(last_step, ids[table], replacing(ids[table], old, new))

    def noted(state: TrackChangesState) -> TrackChangesState:
        note = lambda table, x: flags.raised(x, ids[table], call.row_dims[table])
        return state._replace(changed=changed(note, ids, state.changed))

    rows = pairing.by_name(new_state)
    put = lambda name, x: ops.scatter(x, ids[owners[name]], rows[name])
    opt_state = stamps.mapped(stamped, changed(put, owners, opt_state))
    return flags.mapped(noted, TrackChangesState, opt_state)
