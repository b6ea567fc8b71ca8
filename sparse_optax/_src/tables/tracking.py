"""Noting which rows have been written, so that a checkpoint can hold only those."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.rows import ops, rounding, shards
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state import row_axes as row_axes_lib
from sparse_optax._src.state.flags import TrackChangesState


def track_changes(
    tx: optax.GradientTransformation, *, row_axes: PrefixTree = None
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx`, so that it notes which rows are written, for `take_changes`.

    Put it around the whole optimizer. It keeps a byte for each row. It notes the rows
    written by steps, and by `write_rows`, `reset_rows`, `resize` and `exact.flush`.

    Args:
        tx: The transformation. A stock one runs as in `chain`.
        row_axes: For a stack of tables, how many leading axes number the rows. A
            number, or a prefix tree of numbers.

    Examples:
        >>> table, tx = jnp.zeros(100), so.track_changes(so.adagrad(0.1))
        >>> grad = so.SparseGrad([70, 3, 70], jnp.ones(3), num_rows=100)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> print(so.take_changes(state)[0])
        [ 3 70]
    """
    inner, row_axes = as_stage(tx), row_axes_lib.checked(row_axes)

    def init_fn(params: optax.Params) -> TrackChangesState:
        def unchanged(param: jax.Array, count: int) -> jax.Array | None:
            if not (param := jnp.asarray(param)).ndim:
                return None
            return ops.full_like(param, False, bool, row_axes=count)

        inner_state = inner.init(params)
        counts = row_axes_lib.for_each_leaf(row_axes, params)
        changed = boxes.for_each_param(unchanged, params, counts)
        return TrackChangesState(changed, inner_state)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> stages.Stepped:
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        flat = leaves.flatten(updates)
        held = flat.arrays_in(state.changed, "changed")
        noted = list(map(_noted, flat, held))
        changed = flat.put_into(state.changed, noted)
        return updates, TrackChangesState(changed, inner_state)

    return stages.wrapper(
        stages.stage(init_fn, update_fn, takes_final=True),
        lambda change, x: track_changes(change(tx, x.inner_state), row_axes=row_axes),
    )


def _noted(leaf: Leaf, changed: jax.Array | None) -> jax.Array | None:
    if changed is None:
        return None
    changed = jnp.asarray(changed)
    if changed.shape != leaf.grad.shape[: changed.ndim]:
        raise ValueError(
            f"{leaf.where} has shape {leaf.grad.shape}, but track_changes has state "
            f"for {changed.shape} rows. Change a table's size with sparse_optax.resize."
        )
    if not leaf.is_sparse:
        return changed | True
    return flags.raised(changed, leaf.grad.ids, leaf.grad.row_dims)


def take_changes(
    opt_state: optax.OptState, *, size: int | None = None
) -> tuple[PyTree, optax.OptState]:
    """Returns the ids of the rows written since the last call, and clears their marks.

    It reads one byte for each row of the tables.

    Args:
        opt_state: The state of `track_changes`.
        size: If given, each table gets this many ids, padded with -1. That shape is
            fixed, as `jit` needs. If more rows have changed, each is equally likely to
            be picked, and the rest wait for the next call.

    Returns:
        `(ids, opt_state)`. `ids` is a tree like the parameters, for `read_rows`, with
        ascending ids. A leaf with a dense gradient lists all its rows, and a scalar has
        None.

    Examples:
        >>> table, tx = jnp.zeros(100), so.track_changes(so.sgd(0.1))
        >>> table, state = so.reset_rows(tx, table, tx.init(table), [5, 9, 1], 1.0)
        >>> for _ in range(2):
        ...     ids, state = so.take_changes(state, size=2)
        ...     print(ids)
        [1 5]
        [ 9 -1]
    """
    found: list[TrackChangesState] = []
    others = flags.mapped(found.append, TrackChangesState, opt_state)
    unseen = trees.nodes(optax.MaskedNode, [x.changed for x in found])
    is_outside = unseen or any(map(jnp.ndim, jax.tree.leaves(others)))
    if len(found) != 1 or is_outside or _has_later_stage(opt_state):
        raise ValueError(
            f"take_changes: opt_state has {len(found)} states of track_changes, or has "
            "leaves outside it or stages after it, whose changes it would miss. Put "
            "one track_changes around the whole optimizer, and pass its state."
        )
    changed = found[0].changed
    if size is None and not jax_internals.is_traced(changed):
        ids = jax.tree.map(
            lambda x: np.flatnonzero(jax_internals.on_host(x)).astype(np.int32), changed
        )
        left = jax.tree.map(lambda x: x & False, changed)
    elif isinstance(size, numbers.Integral) and size > 0:
        offset = _random_offset(found[0])
        ids = jax.tree.map(lambda x: _some_changed(x, size, offset), changed)
        lowered = lambda x, own: ops.scatter(x, own, jnp.zeros(size, bool))
        left = jax.tree.map(lowered, changed, ids)
    else:
        raise ValueError(
            f"take_changes: size is {size!r}. Give a positive Python integer, or leave "
            "it out and call this outside jit."
        )
    taken = lambda state: state._replace(changed=left)
    return ids, flags.mapped(taken, TrackChangesState, opt_state)


def _has_later_stage(opt_state: optax.OptState) -> bool:
    """Returns whether any stage follows `track_changes` in a chain (a plain tuple)."""
    is_tracking = lambda x: isinstance(x, TrackChangesState)
    tracks = lambda x: bool(trees.nodes(TrackChangesState, x))
    is_chain = lambda x: type(x) is tuple and tracks(x[:-1])
    stops = lambda x: is_tracking(x) or is_chain(x)
    return any(map(is_chain, jax.tree.leaves(opt_state, stops)))


def _random_offset(state: TrackChangesState) -> jax.Array:
    """Hashes the state's counters into a uint32 that differs from step to step."""
    is_integer = lambda x: jnp.issubdtype(jnp.result_type(x), jnp.integer)
    inner = jax.tree.leaves(state.inner_state)
    counters = [x for x in inner if not jnp.ndim(x) and is_integer(x)]
    counters = counters or list(map(jnp.sum, jax.tree.leaves(state.changed)))
    return rounding.mix(sum(jnp.uint32(x) for x in (0, *counters)))


def _some_changed(changed: jax.Array, size: int, offset: jax.Array) -> jax.Array:
    """Returns the ids of up to `size` changed rows, padded with -1.

    It starts at the `offset`th changed row and wraps around. With a fixed start, rows
    that change often could fill every result, and later rows would never be taken.
    """
    whole = shards.replicate_leading(jnp.asarray(changed), changed.ndim).ravel()
    ranks = jnp.cumsum(whole, dtype=jnp.int32) - 1
    count = jnp.sum(whole, dtype=jnp.int32)
    first = (offset % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)
    is_taken = whole & ((ranks - first) % jnp.maximum(count, 1) < size)
    return jnp.flatnonzero(is_taken, size=size, fill_value=-1).astype(jnp.int32)
