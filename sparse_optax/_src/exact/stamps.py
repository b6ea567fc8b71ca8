"""Which entry of the history is really a row's, where `last_step` alone misleads.

A frozen row has missed nothing, and nor has a table that was added to a saved run. A
table whose weight decay mask has changed is on the ring of its first row.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import trees as trees_lib
from sparse_optax._src.catch_up import ring
from sparse_optax._src.exact import faults
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.history import History
from sparse_optax._src.exact.state import ExactState
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import FreezeRowsState


class Standing(NamedTuple):
    """What the first rows of a table tell of them all.

    Attributes:
        is_new: Whether it is as `init` made it, although the history has moved on.
        ring: The first entry of its ring.
    """

    is_new: jax.Array
    ring: jax.Array


def standing(history: History, last_step: jax.Array, masks: Sequence[Any]) -> Standing:
    """The sweep lists the rows of its second turn as soon as `now` has left 0."""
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
    masks: Sequence[Any],
    pick: Callable[[jax.Array], jax.Array] = lambda array: array,
) -> jax.Array:
    """The true entries of all rows, or of those that `pick` takes from an array."""
    own, entries = standing(history, last_step, masks), pick(last_step)
    now = ring.up_to_date(history, entries)
    entries = jnp.where(own.is_new, now, entries)
    for frozen in masks:
        entries = jnp.where(per_entry(pick(frozen), now), now, entries)
    return entries if len(history.now) == 1 else entries % history.length + own.ring


def masks_by_name(state: ExactState) -> Callable[[str], list[jax.Array]]:
    """Gives the masks that freeze rows of a table, from its name."""
    trees = list(map(trees_lib.by_name, state_lib.masks_of(state)))
    return lambda name: [jnp.asarray(x[name]) for x in trees if name in x]


def mapped(change: Callable, opt_state: Any) -> Any:
    """`opt_state` with `change(name, history, last_step, masks)` for each table."""

    def on_state(state: ExactState) -> ExactState:
        masks, names = masks_by_name(state), trees_lib.by_name(state.last_step)
        history = state_lib.history_of(state)
        own = lambda name, x: change(name, history, jnp.asarray(x), masks(name))
        return state._replace(last_step=trees_lib.changed(own, names, state.last_step))

    def inside(step: Callable) -> Callable[[FreezeRowsState], FreezeRowsState]:
        return lambda x: FreezeRowsState(x.frozen, step(x))

    tell = inside(lambda x: state_lib.with_masks(x.inner_state, x.frozen))
    forget = inside(lambda x: state_lib.without_masks(x.inner_state))
    told = flags.mapped(tell, FreezeRowsState, opt_state)
    return flags.mapped(forget, FreezeRowsState, state_lib.replaced(on_state, told))


def all_corrected(opt_state: Any) -> Any:
    return mapped(lambda _, *table: corrected(*table), opt_state)


@flags.on_new_masks.register
def _check_new_masks(state: ExactState, old: Any, new: Any) -> ExactState:
    """Nothing records when a row froze or thawed, so it must have missed no step."""
    old, new = trees_lib.by_name(old), trees_lib.by_name(new)
    is_data = lambda x: isinstance(x, jax.Array | np.ndarray | None)
    for name, last_step in trees_lib.by_name(state.last_step).items():
        masks = old.get(name), new.get(name)
        # A tree like a state may hold shardings or shapes.
        if masks[0] is masks[1] or not all(map(is_data, (last_step, *masks))):
            continue
        fits = lambda x: x.dtype == bool and x.shape == last_step.shape[: x.ndim]  # noqa: B023
        if not all(map(fits, jax.tree.leaves(masks))):
            continue  # the next step names the fault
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
