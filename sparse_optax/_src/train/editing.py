"""The row functions, for a run whose rows wait."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import trees
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.catch_up.waiting import WaitingState
from sparse_optax._src.rows import ops
from sparse_optax._src.tables import arguments, editing, row_call
from sparse_optax._src.train.run import Run


def _listed(run: Run, ids: Any, row_axes: Any) -> dict[str, tuple[jax.Array, int]]:
    """The ids of each waiting table, and how many axes they count over."""
    ids, tables = (
        arguments.for_tables(ids, run.params, "ids"),
        waiting.all_tables(run.params, run.opt_state),
    )
    row_dims = arguments.row_dims_of(
        run.params, waiting.unwrapped(run.opt_state), ids, row_axes, "ids"
    )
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


def read(run: Run, ids: Any, row_axes: Any) -> dict[str, Any]:
    plain = waiting.unwrapped(run.opt_state)
    rows = editing.read_rows(run.tx, run.params, plain, ids, row_axes=row_axes)
    listed = _listed(run, ids, row_axes)

    def of_rows(state: WaitingState, own: Any) -> WaitingState:
        """The rows are now tables of their own."""
        gather = lambda name, x: ops.gather(jnp.asarray(x), *listed[name])
        last_step = trees.changed(gather, listed, state.last_step, keep=False)
        return state._replace(inner_state=own, last_step=last_step)

    state = waiting.map_waiting(of_rows, run.opt_state, rows["opt_state"])
    return rows | dict(
        params=waiting.shown_params(rows["params"], state),
        opt_state=waiting.shown_state(rows["params"], state),
    )


def write(run: Run, ids: Any, rows: Mapping[str, Any], row_axes: Any) -> Run:
    return _edited(editing.write_rows, run, ids, rows, row_axes)


def reset(run: Run, ids: Any, values: Any, row_axes: Any) -> Run:
    return _edited(editing.reset_rows, run, ids, values, row_axes)


def _edited(edit: Any, run: Run, ids: Any, new: Any, row_axes: Any) -> Run:
    plain = waiting.unwrapped(run.opt_state)
    params, plain = edit(run.tx, run.params, plain, ids, new, row_axes=row_axes)
    listed = {
        k: (row_call.distinct_ids(x), axes)
        for k, (x, axes) in _listed(run, ids, row_axes).items()
    }
    state = waiting.with_fresh_rows(waiting.rewrapped(run.opt_state, plain), listed)
    return dataclasses.replace(run, params=params, opt_state=state)
