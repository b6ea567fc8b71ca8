"""Correcting `last_step` where it misstates which steps a row has missed.

A frozen row has missed nothing, and nor has a table that was added to a saved run.
Also, tables with and without weight decay use separate rings. After the decay mask
changes, only a table's first row is sure to point into the table's new ring.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.catch_up import ring
from sparse_optax._src.exact import faults
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.history import History
from sparse_optax._src.exact.state import ExactState, with_masks, without_masks
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import FreezeRowsState

# A table's masks of frozen rows, one from each `freeze_rows` that applies to the table.
Masks = Sequence[jax.Array]


class Standing(NamedTuple):
    """Facts about a whole table, which `standing` reads from two of its rows."""

    is_new: jax.Array  # whether the table has never stepped, although its optimizer has
    ring: jax.Array  # the index of the first entry of the ring that the table uses


def standing(history: History, last_step: jax.Array, masks: Masks) -> Standing:
    """Finds whether a table has ever stepped, and which ring it uses, from two rows.

    `init` puts every row at position 0 of its ring. A table's first step always lists
    the second row of `ring.first_rows`, which moves it off 0. So if both rows are at 0
    while `history.now` is not, the table has never stepped.
    """
    ids = ring.first_rows(history, last_step)
    entries = _at(ids, last_step, last_step.shape)
    may_be_old = entries % history.length != 0
    for frozen in masks:
        may_be_old |= _at(ids, frozen, last_step.shape)
    anywhere = lambda x: shards.sum_over_shards(x.astype(jnp.uint32), history.now)
    is_old = anywhere(may_be_old[0] | may_be_old[1]) > 0
    is_new = ~is_old & (history.now[0] % history.length != 0) & (last_step.size > 0)
    return Standing(is_new, anywhere(entries[0] >= history.length) * history.length)


def _at(ids: jax.Array, array: jax.Array, row_dims: tuple[int, ...]) -> jax.Array:
    array = jnp.atleast_1d(array)
    return ops.gather(array, flags.ids_in(array, ids, row_dims), array.ndim)


def corrected(
    history: History,
    last_step: jax.Array,
    masks: Masks,
    pick: Callable[[jax.Array], jax.Array] = lambda array: array,
) -> jax.Array:
    own = standing(history, last_step, masks)
    return corrected_rows(history, own, pick(last_step), list(map(pick, masks)))


def corrected_rows(
    history: History, own: Standing, entries: jax.Array, masks: Masks
) -> jax.Array:
    """Marks frozen rows, and all rows of a newly added table, as up to date.

    `entries` holds some rows of `last_step`, and each of `masks` holds the same rows.
    """
    now = ring.up_to_date(history, entries)
    entries = jnp.where(own.is_new, now, entries)
    for frozen in masks:
        entries = jnp.where(per_entry(frozen, now), now, entries)
    return entries if len(history.now) == 1 else entries % history.length + own.ring


def mapped(
    change: Callable[..., jax.Array], opt_state: optax.OptState
) -> optax.OptState:
    """Sets each table's `last_step` to `change(name, history, last_step, masks)`."""

    def on_state(state: ExactState) -> ExactState:
        masks, names = state_lib.masks_by_name(state), trees.by_name(state.last_step)
        history = state_lib.history_of(state)
        own = lambda name, x: change(name, history, jnp.asarray(x), masks(name))
        return state._replace(last_step=trees.changed(own, names, state.last_step))

    tell = lambda x: FreezeRowsState(x.frozen, with_masks(x.inner_state, x.frozen))
    forget = lambda x: FreezeRowsState(x.frozen, without_masks(x.inner_state))
    told = flags.mapped(tell, FreezeRowsState, opt_state)
    return flags.mapped(forget, FreezeRowsState, state_lib.replaced(on_state, told))


def masks_of_tables(opt_state: optax.OptState) -> dict[str, Masks]:
    found: dict[str, Masks] = {}

    def noted(name: str, _: History, last_step: jax.Array, masks: Masks) -> jax.Array:
        found[name] = masks
        return last_step

    mapped(noted, opt_state)
    return found


def all_corrected(opt_state: optax.OptState) -> optax.OptState:
    return mapped(lambda _, *table: corrected(*table), opt_state)


@flags.on_new_masks.register
def _check_new_masks(state: ExactState, old: PyTree, new: PyTree) -> ExactState:
    """Refuses to freeze or thaw a row with missed steps, which would be miscounted."""
    old, new = trees.by_name(old), trees.by_name(new)
    is_data = lambda x: isinstance(x, jax.Array | np.ndarray | None)
    for name, last_step in trees.by_name(state.last_step).items():
        masks = old.get(name), new.get(name)
        # The state may hold shardings or shapes in place of arrays.
        if masks[0] is masks[1] or not all(map(is_data, (last_step, *masks))):
            continue
        fits = lambda x: x.dtype == bool and x.shape == last_step.shape[: x.ndim]  # noqa: B023
        if not all(map(fits, jax.tree.leaves(masks))):
            continue  # the next step raises a clearer error for a malformed mask
        was, will_be = (False if x is None else per_entry(x, last_step) for x in masks)
        history = state_lib.history_of(state)
        lags = last_step != ring.up_to_date(history, last_step)
        history = faults.refused_if(
            shards.sum_over_shards(jnp.sum(lags & (was != will_be)), history.now) > 0,
            history,
            f"Rows of '{name}' freeze or thaw while an exact optimizer has not brought "
            "them up to date. Call sparse_optax.exact.flush before you replace the "
            "masks.",
        )
        state = state_lib.with_history(state, history)
    return state
