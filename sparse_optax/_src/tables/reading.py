"""The compiled part of `read_rows`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base.trees import changed
from sparse_optax._src.exact import current, stamps
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.exact.history import History
from sparse_optax._src.rows import ops
from sparse_optax._src.state import flags
from sparse_optax._src.tables import owners as owners_lib
from sparse_optax._src.tables import pending, row_call
from sparse_optax._src.tables.row_call import RowCall


@jax.jit(static_argnums=0)
def read(call: RowCall, params: Any, opt_state: Any, ids: dict) -> dict[str, Any]:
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
    times: dict[str, str] = {}
    if exact_state.find(state):
        # These rows are now tables of their own, and the rest is dead code.
        def entries(table: str, past: History, last_step: Any, masks: list) -> Any:
            if table not in ids:
                return last_step
            return stamps.corrected(past, last_step, masks, pick(table))

        def pick(table: str) -> Callable[[jax.Array], jax.Array]:
            dims, own = call.row_dims[table], row_call.flat(ids[table])
            return lambda x: ops.gather(
                x, flags.ids_in(x, own, dims), min(x.ndim, len(dims))
            )

        params, state = current.settled(params, stamps.mapped(entries, state))
        # A delta that held `last_step` whole would undo the stamps of earlier ones.
        times = owners_lib.times(state, ids)
        state = changed(lambda _, x: jnp.zeros_like(x), times, state)
    owners = owners | times
    return {
        "params": changed(shaped, ids, params, keep=False),
        "opt_state": changed(
            lambda name, x: shaped(owners[name], x), owners, state, keep=False
        ),
    } | ({"pending": waiting} if waiting else {})
