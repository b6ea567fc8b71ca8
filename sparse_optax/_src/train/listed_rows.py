"""Stepping a waiting table's listed rows, and recording what the skipped rows miss."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from sparse_optax._src.base import dtypes, trees, warning
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import ring, waiting
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.catch_up.waiting import WaitingState, WaitingTable, key_of
from sparse_optax._src.engine import step
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.program_rule import TABLE, ProgramRule
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.rows import ops, rounding, shards
from sparse_optax._src.sparse.entries import Entries, Known
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state.flags import TrackChangesState
from sparse_optax._src.train.reading import RowWork

# `catch_up/missed.py` approximates the sum of Adam's missed steps. This is the largest
# relative error allowed in that fit. Adam with the usual betas stays near 1e-3.
_MOST_MISFIT = 3e-3


@rule
class _AfterMissed(Rule):
    """Catches rows up, and then steps them with the rule `listed`, if there is one.

    The slots are `last_step`, followed by the state arrays named in `names`.
    """

    listed: ProgramRule | None
    missed: Missed
    names: tuple[str, ...] = jax.tree.static()

    def with_arrays(self, dtype: DTypeLike) -> Self:
        return jax.tree.map(jnp.asarray, self)

    def __call__(self, rows: Rows, last_step: jax.Array, *slots: jax.Array) -> tuple:
        arrays = {PARAMS: rows.params} | dict(zip(self.names, slots, strict=True))
        caught_up = missed_lib.caught_up(self.missed, arrays, last_step, arrays)
        change, *old = caught_up.values()
        if self.listed is None:
            return change, last_step, *old
        rows = dataclasses.replace(rows, params=rows.params + change)
        update, *new = self.listed(rows, *old)
        return change + update, last_step * 0 + ring.following(self.missed)[0], *new


def _part(listed: ProgramRule | None, table: WaitingTable, slots: dict) -> step.Part:
    missed = table.missed._replace(misfit=None, is_restarted=None, holds_for=None)
    own = _AfterMissed(listed, missed, tuple(slots))
    return step.Part(own, [table.last_step, *slots.values()], None, missed.now, True)


def with_swept(leaf: Leaf, table: WaitingTable | None) -> Leaf:
    """Adds zero gradients for the rows whose turn it is to catch up (`ring.py`)."""
    if table is None:
        return leaf
    last_step, missed = jnp.asarray(table.last_step), table.missed
    swept = ring.swept(missed, last_step)
    if len(missed.now) > 1:  # a second ring is for frozen rows, which need no sweep
        is_frozen = ops.gather(last_step, swept, last_step.ndim) >= missed.length
        swept = jnp.where(is_frozen, -1, swept)
    return leaf.with_grad(leaf.grad.also_listing(swept))


def part_for(
    work: RowWork, slots: Sequence[jax.Array], table: WaitingTable | None
) -> step.Part:
    listed = ProgramRule.of(list(work.results.values()))
    if table is None:
        return step.Part(listed, slots, reads_table=TABLE in listed.program.inputs)
    return _part(listed, table, dict(zip(work.slots, slots, strict=True)))


def advanced(table: WaitingTable, work: RowWork) -> Missed:
    """Returns the table's record of missed steps, with this step added."""
    idle, missed = work.idle.evaluated(), jax.tree.map(jnp.asarray, table.missed)
    is_frozen = jnp.arange(missed.length * len(missed.now)) >= missed.length

    def after(missed: Missed) -> Missed:
        missed = missed_lib.advanced(missed, idle)
        return missed_lib.cleared(missed, is_frozen) if len(missed.now) > 1 else missed

    new = after(missed)
    if missed.misfit is None:
        return new
    decays = work.decays
    restarts_often = bool(decays and decays[1] < min(decays[0], 0.95))
    # If Adam's b2 is small, the fit's error grows fast, and most rows would have an
    # error near the limit, not just the rows that wait longest. So lower the limit.
    limit = _MOST_MISFIT / 10 if restarts_often else _MOST_MISFIT
    if decays and restarts_often and table.last_step.size >= warning.MANY_ROWS:
        warning.warn_dense(
            f"The optimizer of '{table.name}' forgets its second moment "
            f"({decays[1]:g}) sooner than its first ({decays[0]:g}). So all rows have "
            "to be brought up to date every few steps. Use sparse_optax.lazy to leave "
            "skipped rows alone, or mark the leaf False in `tables=`."
        )
    is_lost = missed_lib.largest_misfit(new) > limit
    new = jax.lax.cond(is_lost, lambda: after(missed_lib.cleared(missed)), lambda: new)
    # With a tiny `eps`, the error can exceed `limit` even after the ring is cleared.
    # Then make the factors NaN, so that rows are not silently wrong.
    is_spoiled = missed_lib.largest_misfit(new) > limit
    spoil = lambda x: jnp.where(is_spoiled, jnp.nan, x)
    return new._replace(factors=jax.tree.map(spoil, new.factors), is_restarted=is_lost)


def after_restarts(
    params: optax.Params, before: optax.OptState, after: optax.OptState
) -> tuple[optax.Params, optax.OptState]:
    """Catches up all rows of each table whose ring was cleared in this step."""
    earlier = iter(waiting.find_waiting(before))
    tables, restarts = {}, {}

    def finished(state: WaitingState) -> WaitingState:
        old, missed, times = next(earlier).missed, dict(state.missed), {}
        slots: dict[str, jax.Array] = {}
        for name, arrays, last_step, new in waiting.tables_in(params, state):
            if new.is_restarted is None:
                continue
            key = key_of(name)
            clock = state.clocks.get(key)
            arrays, times[name] = _catch_all_up(arrays, last_step, new, old[key], clock)
            tables[name], restarts[name] = arrays[PARAMS], new.is_restarted
            slots |= arrays
            missed[key] = new._replace(is_restarted=new.is_restarted & False)
        last_step = trees.changed(lambda name, _: times[name], times, state.last_step)
        inner_state = waiting.with_slots(state.inner_state, slots)
        return WaitingState(inner_state, last_step, missed, state.clocks)

    def noted(state: TrackChangesState) -> TrackChangesState:
        note = lambda name, changed: changed | restarts[name]
        return state._replace(changed=trees.changed(note, restarts, state.changed))

    after = flags.mapped(noted, TrackChangesState, waiting.map_waiting(finished, after))
    return boxes.with_params(params, tables) if tables else params, after


@jax.jit(inline=True)
def _catch_all_up(
    arrays: dict, last_step: jax.Array, after: Missed, before: Missed, clock: Any
) -> tuple[dict, jax.Array]:
    """Catches up all rows if this step cleared the ring (`after.is_restarted`)."""
    # Use the factors from before the ring was cleared. The rows that this step listed
    # are up to date, so clear the factors at the ring position that they point to.
    missed = missed_lib.cleared(before, ring.is_at(after, after.now))
    key = None if clock is None else rounding.subkey(rounding.step_key(0, clock), "all")

    def turn(number: jax.Array, carry: tuple) -> tuple[dict, jax.Array]:
        slots, last_step = dict(carry[0]), carry[1]
        array, ids = slots.pop(PARAMS), ring.swept_in(missed, last_step, number)
        zeros = dtypes.widen(jnp.zeros_like(ops.gather(array, ids, last_step.ndim)))
        grad = Entries(ids, zeros, last_step.shape, key, Known(unique=True))
        part = _part(None, WaitingTable("", {}, last_step, missed), slots)
        leaf = Leaf("", grad, array)
        update, (last_step, *new) = step.step_sparse([part], leaf, True)
        slots = dict(zip(slots, new, strict=True))
        return {PARAMS: update.added_to(array)} | slots, last_step

    # Loop zero times unless `after.is_restarted`, since a `cond` would copy the table.
    turns = jnp.where(after.is_restarted, missed.length, 0).astype(jnp.uint32)
    first = shards.vary(jnp.uint32(0), shards.varying_axes(turns))
    return jax.lax.fori_loop(first, turns, turn, (arrays, last_step))
