"""Converting a stock optimizer's state to a form in which rows can wait."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.catch_up.waiting import WaitingState, key_of, map_waiting
from sparse_optax._src.rows import ops
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import FreezeRowsState


def started(shapes: PyTree, params: PyTree, state: PyTree, step: ArrayLike) -> PyTree:
    """Wraps parts of the stock `state` in `WaitingState`s, where `shapes` has them."""
    tables = trees.by_name(params)

    def start(like: WaitingState, inner_state: PyTree) -> PyTree:
        expected, found = map(waiting.slots_in, (like.inner_state, inner_state))
        fits = lambda k: k in found and jnp.shape(found[k]) == expected[k].shape
        if not all(map(fits, expected)):
            return inner_state
        # The moments of a 16-bit table are kept in float32.
        in_float32 = (k for k, x in expected.items() if x.dtype == jnp.float32)
        wide = {k: dtypes.widen(found[k]) for k in in_float32}
        zeros = lambda tree: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)
        first = lambda name, x: ops.full_like(
            jnp.asarray(tables[name]), 0, x.dtype, row_axes=x.ndim
        )
        return WaitingState(
            waiting.with_slots(inner_state, wide),
            trees.changed(first, tables, like.last_step),
            {key: missed_lib.cleared(zeros(x)) for key, x in like.missed.items()},
            {key: jnp.asarray(step).astype(jnp.uint32) for key in like.clocks},
        )

    def frozen(state: FreezeRowsState) -> FreezeRowsState:
        masks = trees.by_name(state.frozen)
        inner_state = map_waiting(lambda x: _with_frozen(x, masks), state.inner_state)
        return FreezeRowsState(state.frozen, inner_state)

    return flags.mapped(frozen, FreezeRowsState, map_waiting(start, shapes, state))


def described(like: PyTree, params: PyTree, state: PyTree, step: PyTree) -> PyTree:
    """Adds `WaitingState`s to a stock `state` that holds shapes or shardings.

    `like` has the shapes and dtypes of the converted state. Each `last_step` is sharded
    like the rows of its table, and the other new arrays like `step`.
    """
    tables = trees.by_name(params)
    has_shapes = any(isinstance(x, jax.ShapeDtypeStruct) for x in tables.values())
    batch = getattr(step, "shape", ()) if has_shapes else ()

    def entry(array: jax.ShapeDtypeStruct, model: PyTree, axes: int | None) -> PyTree:
        if not has_shapes:
            return leading(model, axes)
        sharding = leading(getattr(model, "sharding", None), axes)
        return jax.ShapeDtypeStruct(batch + array.shape, array.dtype, sharding=sharding)

    def start(own: WaitingState, inner_state: PyTree) -> WaitingState:
        per_row = lambda name, x: entry(x, tables.get(name, step), len(batch) + x.ndim)
        last_step = trees.changed(per_row, trees.by_name(own.last_step), own.last_step)
        shared = jax.tree.map(lambda x: entry(x, step, None), (own.missed, own.clocks))
        return WaitingState(inner_state, last_step, *shared)

    is_one_for_all = jax.tree.structure(state).num_nodes == 1
    return state if is_one_for_all else map_waiting(start, like, state)


def leading(placement: PyTree, axes: int | None) -> PyTree:
    """Cuts a sharding down to its first `axes` axes. Returns other values unchanged."""
    if isinstance(placement, jax.NamedSharding):
        return placement.update(spec=leading(placement.spec, axes))
    return (
        jax.P(*tuple(placement)[:axes]) if isinstance(placement, jax.P) else placement
    )


def _with_frozen(state: WaitingState, masks: Mapping[str, ArrayLike]) -> WaitingState:
    """Gives frozen rows a second ring with no missed steps, so they never catch up."""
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

    last_step = trees.changed(on_second_ring, masks, state.last_step)
    return state._replace(last_step=last_step, missed=missed)
