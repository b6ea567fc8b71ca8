"""Storing and catching up the tables of a `TrainState` whose skipped rows wait."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PyTree, Shape, Size
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import ring
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.rows import ops, row_map
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.rows.order import replacing
from sparse_optax._src.state import boxes, layout

# `shown` runs in this named scope, so that its equations can be found in a traced step.
SCOPE = "sparse_optax_show"


@layout.register_fields(shared=["missed"])
class WaitingState(NamedTuple):
    """The state of a stock optimizer in a `TrainState`, some of whose rows wait.

    Attributes:
        inner_state: The stock optimizer's state. Each row is as its last step left it.
        last_step: A tree like the parameters. For each row of a waiting table, it has
            the ring entry of the row's last step. Other leaves have None.
        missed: The ring of each waiting table, under the key `key_of(name)`. Frozen
            rows use a second ring, whose entries leave a row unchanged.
        clocks: The steps taken by each 16-bit table, which seed its rounding.
    """

    inner_state: optax.OptState
    last_step: Any
    missed: dict[str, Missed]
    clocks: dict[str, Any]


def find_waiting(opt_state: optax.OptState) -> list[WaitingState]:
    return trees.nodes(WaitingState, opt_state)


def map_waiting(
    change: Callable[..., PyTree], opt_state: optax.OptState, *others: PyTree
) -> optax.OptState:
    return trees.map_nodes(change, WaitingState, opt_state, *others)


def vector_dims(shape: Shape) -> Shape:
    """Returns the axes' sizes that number rows, such as `(8, 100)` of `(8, 100, 16)`.

    In a `TrainState` the last axis holds the columns, unless it is the only axis.
    """
    return shape[:-1] or shape


def is_short(num_ids: Size, num_rows: int) -> bool:
    """Returns whether it is faster to catch up `num_ids` rows than the whole table."""
    return not isinstance(num_ids, int) or 4 * num_ids < num_rows


def key_of(table: str) -> str:
    """Returns a table's key in `WaitingState`, such as "params/users".

    The prefix keeps the key nonempty if the parameters are one array, whose name is "".
    """
    return f"{PARAMS}/{table}".rstrip("/")


def slots_in(inner_state: optax.OptState) -> dict[str, Any]:
    """Returns a state's leaves by the names that `Missed` uses, like "state/0/mu"."""
    return {f"state/{name}": x for name, x in trees.by_name(inner_state).items()}


def with_slots(state: optax.OptState, new: Mapping[str, jax.Array]) -> optax.OptState:
    """Returns `state`, with each leaf `name` replaced by `new["state/" + name]`."""
    named = {k.removeprefix("state/"): x for k, x in new.items() if k != PARAMS}
    return trees.changed(lambda name, _: named[name], named, state)


class WaitingTable(NamedTuple):
    """A table whose rows wait. `arrays` has the table and its waiting state arrays."""

    name: str
    arrays: dict[str, Any]
    last_step: jax.Array
    missed: Missed

    def caught_up(self, target: str) -> jax.Array:
        """Returns `target` caught up, in float32 or wider; a table as new minus old."""
        load = lambda x: per_entry(dtypes.widen(x), self.arrays[target])
        rows = {x: load(self.arrays[x]) for x in self.missed.arrays_for(target)}
        last_step = load(self.last_step)
        return missed_lib.caught_up(self.missed, rows, last_step, [target])[target]

    def shown(self, target: str) -> jax.Array:
        """Returns `target` caught up. A lookup in the result computes only its rows."""
        needed = self.missed.arrays_for(target) - {target}
        # State with one number a row may have shape `(rows, 1)`. Drop that last axis.
        flat = lambda x: (
            x.reshape(self.last_step.shape) if x.size == self.last_step.size else x
        )
        others = {name: flat(jnp.asarray(self.arrays[name])) for name in needed}
        own = {target: jnp.asarray(self.arrays[target])}
        rows = own, jnp.asarray(self.last_step), others
        show = _Show(self.last_step.shape if target == PARAMS else None)
        with jax.named_scope(SCOPE):
            return row_map.row_map(show, rows, jax.tree.map(jnp.asarray, self.missed))

    def shown_slots(self) -> dict[str, jax.Array]:
        return {x: self.shown(x) for x in self.missed.factors if x != PARAMS}


@dataclasses.dataclass(frozen=True)
class _Show:
    """Catches up rows of one array. `row_dims` is None for an optimizer state."""

    row_dims: tuple[int, ...] | None

    def __call__(self, rows: tuple, missed: Missed) -> jax.Array:
        own, last_step, others = rows
        ((target, array),) = own.items()

        def shown(array: jax.Array, turn: ArrayLike = 0) -> jax.Array:
            # `turn` is always 0. Adding it keeps XLA from hoisting the work out of the
            # loop below, where it would run even when no row has missed a step.
            table = WaitingTable("", others | {target: array}, last_step + turn, missed)
            new = table.caught_up(target)
            return (array + new if target == PARAMS else new).astype(array.dtype)

        if last_step.shape != self.row_dims:
            return shown(array)
        # Often no row of the table has missed a step. Skip the work then, with a loop
        # of 0 or 1 turns, since a `cond` would copy the table. Do so only on the CPU:
        # on a GPU the loop would wait for the host.
        lags = jnp.any(jnp.stack([x.any() for x in missed.factors[PARAMS].values()]))
        turns = jnp.uint32(0), lags.astype(jnp.uint32)
        once = lambda x: jax.lax.fori_loop(*turns, lambda turn, y: shown(y, turn), x)
        return jax.lax.platform_dependent(array, cpu=once, default=shown)


def tables_in(params: optax.Params, state: WaitingState) -> Iterator[WaitingTable]:
    arrays = slots_in(state.inner_state)
    tables = trees.by_name(params)
    for name, last_step in trees.by_name(state.last_step).items():
        missed = state.missed[key_of(name)]
        needed = set().union(*map(missed.arrays_for, missed.factors)) - {PARAMS}
        own = {PARAMS: tables[name]} | {x: arrays[x] for x in sorted(needed)}
        yield WaitingTable(name, own, last_step, missed)


def all_tables(params: optax.Params, opt_state: optax.OptState) -> list[WaitingTable]:
    return [
        table for state in find_waiting(opt_state) for table in tables_in(params, state)
    ]


def shown_params(params: optax.Params, opt_state: optax.OptState) -> optax.Params:
    shown = {x.name: x.shown(PARAMS) for x in all_tables(params, opt_state)}
    return boxes.with_params(params, shown) if shown else params


def _shown_inner(state: WaitingState, tables: Iterable[WaitingTable]) -> optax.OptState:
    slots = {k: x for table in tables for k, x in table.shown_slots().items()}
    return with_slots(state.inner_state, slots)


def shown_state(params: optax.Params, opt_state: optax.OptState) -> optax.OptState:
    """Returns the state that a dense run would hold now, with no `WaitingState`."""
    return map_waiting(lambda x: _shown_inner(x, tables_in(params, x)), opt_state)


def without_tables(
    state: WaitingState, params: optax.Params, names: Collection[str]
) -> WaitingState:
    """Catches up the named tables' state and drops their rings, for a dense step."""
    tables = (table for table in tables_in(params, state) if table.name in names)
    return state._replace(
        inner_state=_shown_inner(state, tables),
        last_step=trees.changed(lambda *_: None, names, state.last_step),
        missed={k: x for k, x in state.missed.items() if k not in map(key_of, names)},
    )


def with_tables_again(state: WaitingState, before: WaitingState) -> WaitingState:
    """Puts back the tables that `without_tables` took from `before`, as up to date."""
    times = trees.by_name(state.last_step)
    cleared = {k: missed_lib.cleared(x) for k, x in before.missed.items()}
    return state._replace(
        last_step=trees.changed(lambda name, _: times[name], times, before.last_step),
        missed=cleared | state.missed,
    )


def unwrapped(opt_state: optax.OptState) -> optax.OptState:
    """Replaces each `WaitingState` with its stock state, without catching rows up."""
    return map_waiting(lambda state: state.inner_state, opt_state)


def rewrapped(like: optax.OptState, opt_state: optax.OptState) -> optax.OptState:
    return map_waiting(lambda old, new: old._replace(inner_state=new), like, opt_state)


def with_fresh_rows(
    opt_state: optax.OptState, ids: Mapping[str, tuple[jax.Array, int]]
) -> optax.OptState:
    """Marks rows as up to date. `ids` maps a table's name to `(ids, row_axes)`."""

    def noted(state: WaitingState) -> WaitingState:
        def marked(name: str, last_step: jax.Array) -> jax.Array:
            own, row_axes = ids[name]
            old = ops.gather(last_step, own, row_axes)
            new = ring.up_to_date(state.missed[key_of(name)], old)
            return ops.scatter(last_step, own, replacing(own, old, new))

        return state._replace(last_step=trees.changed(marked, ids, state.last_step))

    return map_waiting(noted, opt_state)
