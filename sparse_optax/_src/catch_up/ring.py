"""The ring that gives each recent step an entry, and the sweep that keeps it short.

A row's `last_step` is the entry of the step that last listed the row. Entries are
reused after `length` steps, so no row may wait that long. So each step also lists one
slice of the table, with zero gradients. This is the *sweep*, and a slice is one *turn*.
"""

import math
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from sparse_optax._src.rows import shards


class Ring(Protocol):
    """One or more rings, end to end. `now[i]` is the latest step's entry in ring i."""

    @property
    def now(self) -> jax.Array: ...

    @property
    def length(self) -> int: ...

    def _replace(self, *, now: jax.Array) -> Self: ...


_Ring = TypeVar("_Ring", bound=Ring)


def length_for(num_rows: int) -> int:
    """Returns a length that balances the costs of updating the ring and of sweeping."""
    return 2 ** round(math.log2(max(min(4 * num_rows**0.5, num_rows / 32), 4)))


def following(ring: Ring) -> jax.Array:
    """Returns the value that `ring.now` will have after the next step."""
    position = ring.now % ring.length
    return ring.now - position + (position + 1) % ring.length


def is_at(ring: Ring, now: jax.Array) -> jax.Array:
    """Returns a mask over the entries of all rings, which is True at those in `now`."""
    entries = jnp.arange(ring.length * len(now), dtype=jnp.uint32)
    return entries % ring.length == now[0]


def up_to_date(ring: Ring, last_step: jax.Array) -> jax.Array:
    """Returns the `last_step` that the rows would have if they had missed nothing."""
    return last_step - last_step % ring.length + ring.now[0]


def swept_in(
    ring: Ring, last_step: jax.Array, turn: jax.Array, most: int | None = None
) -> jax.Array:
    """Returns the ids of slice number `turn` of the table, cut to `most` ids if given.

    Each step sweeps one slice. A table of one row has that row in every slice. In a
    `shard_map`, slices are cut from the whole table, not from each shard, so that a run
    may resume with another sharding.
    """
    split = shards.varying_axes(last_step) - shards.varying_axes(ring.now)
    axes = tuple(a for a in shards.mesh_of(last_step).axis_names if a in split)
    rows, parts = last_step.size, math.prod(map(jax.lax.axis_size, axes))
    count = -(-rows * parts // ring.length)
    ids = turn * (count if rows * parts > 1 else 0)
    ids += jnp.arange(most or count, dtype=jnp.uint32)
    if axes:
        ids -= jax.lax.axis_index(axes).astype(jnp.uint32) * rows
    return jnp.where(ids < rows, ids.astype(jnp.int32), -1)


def first_rows(ring: Ring, last_step: jax.Array) -> jax.Array:
    """Returns two ids: the first row of slice 0 and of slice 1 (see `swept_in`)."""
    return swept_in(ring, last_step, jnp.arange(2, dtype=jnp.uint32), 1)


def swept(ring: Ring, last_step: jax.Array) -> jax.Array:
    """Returns the ids that the next step sweeps, or padding if the ring is paused."""
    turn = following(ring)[0]
    return jnp.where(turn < ring.length, swept_in(ring, last_step, turn), -1)


def is_running(ring: Ring) -> jax.Array:
    return ring.now[0] < ring.length


def paused(ring: _Ring, is_paused: jax.Array) -> _Ring:
    """Stops the sweep if `is_paused`, for a step whose result will be discarded."""
    return ring._replace(now=jnp.where(is_paused, ring.length, ring.now))
