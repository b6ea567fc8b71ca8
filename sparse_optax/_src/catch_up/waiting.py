"""The dense run's parameters and state, from those of a `TrainState`, and back."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import ring
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.rows import ops, row_map
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.rows.order import replacing
from sparse_optax._src.state import boxes, layout

# Around the work of showing a waiting array, so that `sparsify` can tell what is left.
SCOPE = "sparse_optax_show"


@layout.register_fields(shared=["missed"])
class WaitingState(NamedTuple):
    """The state of a stock optimizer in a `TrainState`, some of whose rows wait.

    Attributes:
        inner_state: The optimizer's own. A row of it is as its last step left it.
        last_step: A tree like the parameters. A table that waits has an entry of its
            ring for each vector along its last axis, and other leaves have None.
        missed: By the `key_of` each such table. Frozen rows have a second ring, in
            which nothing happens.
        clocks: Likewise for each 16-bit table, the steps taken, to seed its rounding.
    """

    inner_state: optax.OptState
    last_step: Any
    missed: dict[str, Missed]
    clocks: dict[str, Any]


def is_waiting(node: Any) -> bool:
    return isinstance(node, WaitingState)


def find_waiting(opt_state: optax.OptState) -> list[WaitingState]:
    return trees.nodes(WaitingState, opt_state)


def map_waiting(
    change: Callable[..., Any], opt_state: optax.OptState, *others: Any
) -> Any:
    """`opt_state` with `change(state, *their parts)` for each `WaitingState` in it."""
    return trees.map_nodes(change, WaitingState, opt_state, *others)


def vector_dims(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that number the rows of a table in a `TrainState`.

    A row is a vector along the last axis, or one number of a table with one axis.
    """
    return shape[:-1] or shape


def is_short(num_ids: Any, num_rows: int) -> bool:
    """Whether catching up this many rows, one by one, beats going over the table."""
    return not isinstance(num_ids, int) or 4 * num_ids < num_rows


def key_of(table: str) -> str:
    """A table's name may be empty, which a key in a checkpoint cannot be."""
    return f"{PARAMS}/{table}".rstrip("/")


def slots_in(inner_state: Any) -> dict[str, Any]:
    """The leaves of an optimizer's state, by the names that `Missed` has for them."""
    return {f"state/{name}": x for name, x in trees.by_name(inner_state).items()}


def with_slots(inner_state: Any, new: Mapping[str, Any]) -> Any:
    named = {
        name.removeprefix("state/"): x for name, x in new.items() if name != PARAMS
    }
    return trees.changed(lambda name, _: named[name], named, inner_state)


class WaitingTable(NamedTuple):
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
            table = WaitingTable("", others | {target: array}, last_step + turn, missed)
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


def tables_in(params: Any, state: WaitingState) -> Iterator[WaitingTable]:
    arrays = slots_in(state.inner_state)
    tables = trees.by_name(params)
    for name, last_step in trees.by_name(state.last_step).items():
        missed = state.missed[key_of(name)]
        needed = set().union(*map(missed.arrays_for, missed.factors)) - {PARAMS}
        own = {PARAMS: tables[name]} | {x: arrays[x] for x in sorted(needed)}
        yield WaitingTable(name, own, last_step, missed)


def all_tables(params: Any, opt_state: Any) -> list[WaitingTable]:
    return [
        table for state in find_waiting(opt_state) for table in tables_in(params, state)
    ]


def shown_params(params: Any, opt_state: Any) -> Any:
    shown = {x.name: x.shown(PARAMS) for x in all_tables(params, opt_state)}
    return boxes.with_params(params, shown) if shown else params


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
        last_step=trees.changed(lambda *_: None, names, state.last_step),
        missed={k: x for k, x in state.missed.items() if k not in map(key_of, names)},
    )


def with_tables_again(state: WaitingState, before: WaitingState) -> WaitingState:
    """The inverse of `without_tables`. No row of those has missed anything."""
    times = trees.by_name(state.last_step)
    cleared = {k: missed_lib.cleared(x) for k, x in before.missed.items()}
    return state._replace(
        last_step=trees.changed(lambda name, _: times[name], times, before.last_step),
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


def with_fresh_rows(opt_state: Any, ids: Mapping[str, tuple[jax.Array, int]]) -> Any:
    """Notes that rows have missed nothing. Each table has ids, and their `row_axes`."""

    def noted(state: WaitingState) -> WaitingState:
        def stamped(name: str, last_step: jax.Array) -> jax.Array:
            own, row_axes = ids[name]
            old = ops.gather(last_step, own, row_axes)
            new = ring.up_to_date(state.missed[key_of(name)], old)
            return ops.scatter(last_step, own, replacing(own, old, new))

        return state._replace(last_step=trees.changed(stamped, ids, state.last_step))

    return map_waiting(noted, opt_state)
