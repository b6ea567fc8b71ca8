"""`read_rows`, `write_rows` and `reset_rows` for a `Run`, whose rows may be waiting."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.catch_up.waiting import WaitingState
from sparse_optax._src.rows import ops
from sparse_optax._src.rows.arrays import Pooled
from sparse_optax._src.tables import arguments, compiled, editing, row_call
from sparse_optax._src.train.run import Run


def _listed(run: Run, ids: PrefixTree, row_axes: PrefixTree) -> dict[str, tuple]:
    """Maps the name of each waiting table in `ids` to `(its ids, its row_axes)`."""
    ids = arguments.for_tables(ids, run.params, "ids")
    tables = waiting.all_tables(run.params, run.opt_state)
    plain = waiting.unwrapped(run.opt_state)
    row_dims = arguments.row_dims_of(run.params, plain, ids, row_axes, "ids")
    found = {}
    for table in (x for x in tables if x.name in ids):
        if len(dims := row_dims[table.name]) > table.last_step.ndim:
            raise ValueError(
                f"row_axes is {len(dims)} for '{table.name}', whose rows would be "
                f"single numbers. Pass at most {table.last_step.ndim}."
            )
        own = ids_lib.as_integers(ids[table.name], "ids")
        found[table.name] = ids_lib.pad_out_of_range(own, math.prod(dims)), len(dims)
    return found


def read(run: Run, ids: PrefixTree, row_axes: PrefixTree) -> dict[str, PyTree]:
    return run.reading(lambda own: _read(own, ids, row_axes))


def _read(run: Run, ids: PrefixTree, row_axes: PrefixTree) -> dict[str, PyTree]:
    plain = waiting.unwrapped(run.opt_state)
    rows = editing.read_rows(run.tx, run.params, plain, ids, row_axes=row_axes)
    listed = _listed(run, ids, row_axes)

    def of_rows(state: WaitingState, own: PyTree) -> WaitingState:
        gather = lambda name, x: ops.gather(jnp.asarray(x), *listed[name])
        last_step = trees.changed(gather, listed, state.last_step, keep=False)
        return state._replace(inner_state=own, last_step=last_step)

    state = waiting.map_waiting(of_rows, run.opt_state, rows["opt_state"])
    return rows | dict(
        params=waiting.shown_params(rows["params"], state),
        opt_state=waiting.shown_state(rows["params"], state),
    )


def edited(
    edit: Callable[..., tuple], run: Run, ids: PrefixTree, new: PyTree, axes: PrefixTree
) -> Run:
    """Applies `edit` (`write_rows` or `reset_rows`), and marks the rows up to date."""
    return run.writing(lambda own: _edited(edit, own, ids, new, axes))


def _edited(
    edit: Callable[..., tuple], run: Run, ids: PrefixTree, new: PyTree, axes: PrefixTree
) -> Run:
    plain = waiting.unwrapped(run.opt_state)
    params, plain = edit(run.tx, run.params, plain, ids, new, row_axes=axes)
    listed = _listed(run, ids, axes)
    listed = {k: (row_call.distinct_ids(x), n) for k, (x, n) in listed.items()}
    return _with_edits(run, params, plain, listed)


def _with_edits(run: Run, params: PyTree, plain: PyTree, listed: dict) -> Run:
    state = waiting.with_fresh_rows(waiting.rewrapped(run.opt_state, plain), listed)
    return run._replace(params=params, opt_state=state)


def reset_clean(run: Run, ids: dict[str, jax.Array], values: dict[str, Pooled]) -> Run:
    """Resets rows, by their tables' names. See `RowCall.is_clean` for the `ids`."""

    def reset(own: Run) -> Run:
        tables, given = trees.by_name(own.params), waiting.unwrapped(own.opt_state)
        dims = tuple((name, tables[name].shape[:1]) for name in ids)
        call = row_call.RowCall("reset_rows", own.tx, dims, is_clean=True)
        late = editing.after_reads(ids, own.params)
        params, plain = compiled.reset(call, own.params, given, late, values)
        return _with_edits(own, params, plain, {k: (x, 1) for k, x in ids.items()})

    return run.writing(reset) if ids else run
