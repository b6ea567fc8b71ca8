"""The dense run's parameters and state, from those of a `TrainState`, and back."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import pairing, ring
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.catch_up.state import WaitingState, find_waiting, map_waiting
from sparse_optax._src.rows import flags, ops, row_map
from sparse_optax._src.rows.arrays import per_entry, replacing
from sparse_optax._src.rows.flags import FreezeRowsState

# Around the work of showing a waiting array, so that `sparsify` can tell what is left.
SCOPE = "sparse_optax_show"


def is_short(num_ids: Any, num_rows: int) -> bool:
    """Whether catching up this many rows, one by one, beats going over the table."""
    return not isinstance(num_ids, int) or 4 * num_ids < num_rows


def key_of(table: str) -> str:
    """A table's name may be empty, which a key in a checkpoint cannot be."""
    return f"{PARAMS}/{table}".rstrip("/")


def slots_in(inner_state: Any) -> dict[str, Any]:
    """The leaves of an optimizer's state, by the names that `Missed` has for them."""
    return {f"state/{name}": x for name, x in pairing.by_name(inner_state).items()}


def with_slots(inner_state: Any, new: Mapping[str, Any]) -> Any:
    named = {
        name.removeprefix("state/"): x for name, x in new.items() if name != PARAMS
    }
    return pairing.changed(lambda name, _: named[name], named, inner_state)


class Table(NamedTuple):
    """A table that waits. `arrays` has it, and the state that waits with it."""

    name: str
    arrays: dict[str, Any]
    last_step: jax.Array
    missed: Missed

    def caught_up(self, *targets: str) -> dict[str, jax.Array]:
        """These arrays in float32 or wider. For the table, its change."""
        first = self.arrays[targets[0]]
        load = lambda x: per_entry(dtypes.widen(x), first)
        needed = set().union(*map(self.missed.arrays_for, targets))
        arrays = {name: load(self.arrays[name]) for name in needed}
        return missed_lib.caught_up(self.missed, arrays, load(self.last_step), targets)

    def shown(self, target: str) -> jax.Array:
        """An array as the dense run has it. A lookup in that costs only its rows."""
        needed = self.missed.arrays_for(target) - {target}
        # State with one number for each row may keep a last axis of length 1.
        flat = lambda x: (
            x.reshape(self.last_step.shape) if x.size == self.last_step.size else x
        )
        others = {name: flat(jnp.asarray(self.arrays[name])) for name in needed}
        rows = (
            {target: jnp.asarray(self.arrays[target])},
            jnp.asarray(self.last_step),
            others,
        )
        show = _Show(self.last_step.shape if target == PARAMS else None)
        with jax.named_scope(SCOPE):
            return row_map.row_map(show, rows, jax.tree.map(jnp.asarray, self.missed))

    def shown_slots(self) -> dict[str, jax.Array]:
        """The arrays of its state that missed steps change, as `shown` has them."""
        return {x: self.shown(x) for x in self.missed.factors if x != PARAMS}


@dataclasses.dataclass(frozen=True)
class _Show:
    """`row_dims` are those of the table, if that is the array to show."""

    row_dims: tuple[int, ...] | None

    def __call__(self, rows: tuple, missed: Missed) -> jax.Array:
        ((target, array),), last_step, others = rows[0].items(), *rows[1:]

        def shown(array: jax.Array, turn: Any = 0) -> jax.Array:
            # Unless it depends on the turn, which is 0, XLA takes work out of the loop.
            table = Table("", others | {target: array}, last_step + turn, missed)
            new = table.caught_up(target)[target]
            return (array + new if target == PARAMS else new).astype(array.dtype)

        if last_step.shape != self.row_dims:
            return shown(array)
        # A table that takes the dense step has missed nothing. A loop of no turns then
        # costs nothing, where a `cond` would copy. A GPU would wait for either.
        lags = jnp.any(jnp.stack([x.any() for x in missed.factors[PARAMS].values()]))
        turns = jnp.uint32(0), lags.astype(jnp.uint32)
        once = lambda x: jax.lax.fori_loop(*turns, lambda turn, y: shown(y, turn), x)
        return jax.lax.platform_dependent(array, cpu=once, default=shown)


def tables_in(params: Any, state: WaitingState) -> Iterator[Table]:
    arrays = slots_in(state.inner_state)
    tables = pairing.by_name(params)
    for name, last_step in pairing.by_name(state.last_step).items():
        missed = state.missed[key_of(name)]
        needed = set().union(*map(missed.arrays_for, missed.factors)) - {PARAMS}
        own = {PARAMS: tables[name]} | {x: arrays[x] for x in sorted(needed)}
        yield Table(name, own, last_step, missed)


def all_tables(params: Any, opt_state: Any) -> list[Table]:
    return [
        table for state in find_waiting(opt_state) for table in tables_in(params, state)
    ]


def shown_params(params: Any, opt_state: Any) -> Any:
    shown = {x.name: x.shown(PARAMS) for x in all_tables(params, opt_state)}
    return pairing.with_params(params, shown) if shown else params


def shown_state(params: Any, opt_state: Any) -> Any:
    """The state of the stock run, with no `WaitingState` in it."""

    def shown(state: WaitingState) -> Any:
        new = {
            slot: array
            for table in tables_in(params, state)
            for slot, array in table.shown_slots().items()
        }
        return with_slots(state.inner_state, new)

    return map_waiting(shown, opt_state)


def without_tables(
    state: WaitingState, params: Any, names: Collection[str]
) -> WaitingState:
    """For a dense step, from these tables as they are shown."""
    slots = {
        slot: array
        for table in tables_in(params, state)
        if table.name in names
        for slot, array in table.shown_slots().items()
    }
    return state._replace(
        inner_state=with_slots(state.inner_state, slots),
        last_step=pairing.changed(lambda *_: None, names, state.last_step),
        missed={k: x for k, x in state.missed.items() if k not in map(key_of, names)},
    )


def with_tables_again(state: WaitingState, before: WaitingState) -> WaitingState:
    """The inverse of `without_tables`. No row of those has missed anything."""
    times = pairing.by_name(state.last_step)
    cleared = {k: missed_lib.cleared(x) for k, x in before.missed.items()}
    return state._replace(
        last_step=pairing.changed(lambda name, _: times[name], times, before.last_step),
        missed=cleared | state.missed,
    )


def unwrapped(opt_state: Any) -> Any:
    """The stock run's kind of state, whose rows still wait."""
    return map_waiting(lambda state: state.inner_state, opt_state)


def rewrapped(like: Any, opt_state: Any) -> Any:
    """The inverse of `unwrapped`. One leaf, such as a sharding, may stand for all."""
    if jax.tree.structure(opt_state).num_nodes == 1:
        return opt_state
    return map_waiting(lambda old, new: old._replace(inner_state=new), like, opt_state)


def started(shapes: Any, params: Any, opt_state: Any, step: Any) -> Any:
    """A stock run's `opt_state`, with the `WaitingState`s that `shapes` outlines."""
    tables = pairing.by_name(params)

    def start(like: WaitingState, inner_state: Any) -> Any:
        expected, found = slots_in(like.inner_state), slots_in(inner_state)
        fits = lambda name: (
            name in found and jnp.shape(found[name]) == expected[name].shape
        )
        if not (like.missed or like.clocks) or not all(map(fits, expected)):
            return inner_state
        # The moments of a 16-bit table are kept in float32.
        wide = {
            k: dtypes.widen(found[k])
            for k, x in expected.items()
            if x.dtype == jnp.float32
        }
        zeros = lambda tree: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)
        first = lambda name, x: ops.full_like(
            jnp.asarray(tables[name]), 0, x.dtype, row_axes=x.ndim
        )
        return WaitingState(
            with_slots(inner_state, wide),
            pairing.changed(first, tables, like.last_step),
            {key: missed_lib.cleared(zeros(x)) for key, x in like.missed.items()},
            {key: jnp.asarray(step).astype(jnp.uint32) for key in like.clocks},
        )

    def frozen(state: FreezeRowsState) -> FreezeRowsState:
        masks = pairing.by_name(state.frozen)
        return FreezeRowsState(
            state.frozen,
            map_waiting(lambda x: _with_frozen(x, masks), state.inner_state),
        )

    return flags.mapped(frozen, FreezeRowsState, map_waiting(start, shapes, opt_state))


def _with_frozen(state: WaitingState, masks: Mapping[str, Any]) -> WaitingState:
    missed = dict(state.missed)

    def on_second_ring(name: str, last_step: jax.Array) -> jax.Array:
        own, mask = missed[key_of(name)], jnp.asarray(masks[name])
        if mask.shape != last_step.shape[: mask.ndim]:
            raise ValueError(
                f"freeze_rows: the mask for '{name}' has shape {mask.shape}, but the "
                f"table has {last_step.shape} rows. Give one boolean for each row."
            )
        if len(own.now) == 1:
            twice = jax.tree.map(lambda x: jnp.tile(x, 2) if x.ndim else x, own)
            missed[key_of(name)] = twice._replace(now=jnp.uint32([0, own.length]))
        return jnp.where(per_entry(mask, last_step), own.length, last_step)

    last_step = pairing.changed(on_second_ring, masks, state.last_step)
    return state._replace(last_step=last_step, missed=missed)


def with_fresh_rows(opt_state: Any, ids: Mapping[str, tuple[jax.Array, int]]) -> Any:
    """Notes that rows have missed nothing. Each table has ids, and their `row_axes`."""

    def noted(state: WaitingState) -> WaitingState:
        def stamped(name: str, last_step: jax.Array) -> jax.Array:
            own, row_axes = ids[name]
            old = ops.gather(last_step, own, row_axes)
            new = ring.up_to_date(state.missed[key_of(name)], old)
            return ops.scatter(last_step, own, replacing(own, old, new))

        return state._replace(last_step=pairing.changed(stamped, ids, state.last_step))

    return map_waiting(noted, opt_state)
