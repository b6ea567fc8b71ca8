"""The compiled part of `read_rows`."""

import functools

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.trees import changed
from sparse_optax._src.exact import corrections, current
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.exact.history import History
from sparse_optax._src.rows import ops
from sparse_optax._src.state import flags
from sparse_optax._src.tables import owners as owners_lib
from sparse_optax._src.tables import pending, row_call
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

    call.on_pending(read_pending, params, opt_state)
    params = changed(gather, ids, params)
    state = changed(lambda name, x: gather(owners[name], x), owners, opt_state)
    state = pending.without_past_sums(state)
    if exact_state.find(state):
        # Flush the gathered rows as if they were whole tables. What is computed for the
        # other tables is dead code.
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
        # Return `last_step` as rows too. Else a checkpoint of changed rows would hold
        # all of `last_step`, and loading it would undo earlier calls of `write_rows`.
        last_steps = owners_lib.of_last_steps(state, ids)
        state = changed(lambda _, x: jnp.zeros_like(x), last_steps, state)
        owners = owners | last_steps
    params = changed(shaped, ids, params, keep=False)
    state = changed(lambda name, x: shaped(owners[name], x), owners, state, keep=False)
    rows = {"params": params, "opt_state": state}
    return rows | {"pending": waiting} if waiting else rows
