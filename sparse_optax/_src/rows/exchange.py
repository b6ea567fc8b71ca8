"""Sending each listed row's id, or its gradient, only to the device that owns the row.

Shapes are static, so a device can send a fixed number of ids (`room`) to each owner at
once: a few more than evenly spread ids need. Ids that do not fit go in later *rounds*.
The first round runs outside the loop, as it is nearly always the only one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.rows import repeats, split
from sparse_optax._src.rows.arrays import Arrays, per_entry
from sparse_optax._src.rows.backends import choice, xla
from sparse_optax._src.rows.shards import Axes, Shard, as_axes

_PADDING = np.uint32(2**32 - 1)  # the sort key of id -1, so that padding sorts last
_GOLDEN_RATIO = 0.6180339887
_Carry = TypeVar("_Carry")


def planned(
    shard: Shard, mesh: Any, given: Arrays, wanted: Arrays, is_joint: bool
) -> Shard:
    """Returns `shard`, set to share out the batch in the way that moves fewest bytes.

    The choice is whether devices gather the batch, or send each id to its row's owner.
    `given` holds only the operands' types and shardings. `is_joint` says that the
    operation can share its collectives with others.
    """
    if not given.parts:
        return shard
    firsts = (x.sharding.spec[:1] for x in jax.tree.leaves(given.parts))
    split_over = next((as_axes(x[0]) for x in firsts if any(x)), ())
    owners = shard.row_mesh_axes if given.stored else mesh.axis_names
    size = lambda axes: math.prod(mesh.shape[axis] for axis in axes)
    may_exchange = split_over and size(owners) > 1 and not shard.column_mesh_axes
    pays = functools.partial(
        split.pays,
        given.parts,
        mesh.size,
        size(owners),
        on_accelerator=choice.expects_accelerator(choice.backend()),
    )
    if given.values is None:
        # If the table is replicated, each replica looks up its own part of the batch.
        kept = tuple(
            a for a in split_over if a not in (*owners, *shard.column_mesh_axes)
        )
        shard = dataclasses.replace(shard, batch_axes=kept)
        row_bytes = split.bytes_of_row(given.table, shard.row_axes)
        is_cheaper = may_exchange and pays(row_bytes, groups=size(kept))
        gathers = tuple(a for a in split_over if a not in kept)
    elif wanted.ids or wanted.values:
        return shard  # the caller reads the update, so every device needs all of it
    else:
        row_bytes, copies = split.bytes_of_row(given.values), mesh.size // size(owners)
        is_cheaper = may_exchange and pays(row_bytes, copies)
        is_small = given.ids is not None and split.is_small(given.parts, row_bytes)
        gathers = split_over if is_small else ()
    if is_cheaper:
        return dataclasses.replace(shard, batch_axes=mesh.axis_names, exchanges=True)
    if is_joint and gathers and not shard.column_mesh_axes:
        return dataclasses.replace(shard, batch_axes=split_over, gathers=gathers)
    return shard


def bytes_of_a_round(shard: Shard, mesh: Any, given: Arrays) -> int:
    """Returns what a device receives in each round. `given` holds only types."""
    owners = math.prod(mesh.shape[x] for x in owner_axes(shard, given.stored))
    num_ids = sum(math.prod(x.ids.shape) for x in given.parts) // mesh.size
    room = split.room_for(num_ids, owners)
    if given.values is None:
        return owners * room * (4 + split.bytes_of_row(given.table, shard.row_axes))
    sums = given.values.update(dtype=dtypes.widened_dtype(given.values.dtype))
    senders = owners + (mesh.size if owners < mesh.size else 0)  # see `from_replicas`
    return senders * room * (4 + split.bytes_of_row(sums))


def owner_axes(shard: Shard, stored: list[jax.Array]) -> Axes:
    """Returns the mesh axes along which devices own different ids."""
    return shard.row_mesh_axes if stored else shard.batch_axes


class _Owners:
    """The devices that own rows. `keys_of` gives each id a *key* that sorts by owner.

    Each round of an exchange sends an interval of an owner's keys. Keys are scrambled,
    so that every sender has some in each interval, even if its ids are consecutive.

    Attributes:
        starts: The first key of each owner, followed by the end of the last one's keys.
    """

    def __init__(self, shard: Shard, stored: list[jax.Array]) -> None:
        self._shard = shard
        self.axes = owner_axes(shard, stored)
        self.count = jax.lax.axis_size(self.axes)
        # With no table, ids are only summed, so any device may own an id, provided that
        # all copies of that id go to the same device.
        self._dims = stored[0].shape[: shard.row_axes] if stored else None
        self._bits = (math.prod(self._dims) - 1).bit_length() if self._dims else 31
        self._factor = int(2**self._bits * _GOLDEN_RATIO) | 1
        span = 2**self._bits if self._dims else -(-(2**31) // self.count)
        self.starts = np.arange(self.count + 1, dtype=np.uint32) * np.uint32(span)

    def _times(self, x: jax.Array, factor: int) -> jax.Array:
        return x.astype(jnp.uint32) * np.uint32(factor) & np.uint32(2**self._bits - 1)

    def keys_of(self, ids: jax.Array) -> jax.Array:
        own, owner = ids, jnp.zeros_like(ids)
        if self._dims:
            indices = ids_lib.unravel(ids, self._shard.row_dims)
            counts = [
                jax.lax.axis_size(x) if x else 1 for x in self._shard.leading_axes
            ]
            shards, rows = zip(*map(jnp.divmod, indices, self._dims), strict=True)
            own, owner = ids_lib.ravel(rows, self._dims), ids_lib.ravel(shards, counts)
        keys = owner.astype(jnp.uint32) << self._bits | self._times(own, self._factor)
        return jnp.where((ids >= 0) & (owner >= 0), keys, _PADDING)

    def own_ids(self, keys: jax.Array, is_listed: jax.Array) -> jax.Array:
        """Undoes `keys_of`, but numbers the rows from 0 on each owning device."""
        ids = self._times(keys, pow(self._factor, -1, 2**self._bits))
        return jnp.where(is_listed, ids.astype(jnp.int32), -1)

    def swapped(self, x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, self.axes, 0, 0, tiled=True)


def _first_at_least(keys: jax.Array, bounds: jax.typing.ArrayLike) -> jax.Array:
    return jnp.searchsorted(keys, bounds, method="scan_unrolled").astype(jnp.int32)


def _at(keys: jax.Array, places: jax.Array) -> jax.Array:
    return keys.at[places].get(mode="fill", fill_value=int(_PADDING))


def as_owner(shard: Shard) -> Shard:
    """Returns `shard`, set up for ids that have already been sent to their owners."""
    return dataclasses.replace(
        shard, batch_axes=(), exchanges=False, ids_are_local=True
    )


def as_one(kernels: xla.Kernels, parts: Sequence[Arrays]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    values = jnp.concatenate([kernels.expanded(x) for x in parts])
    return Arrays(ids=jnp.concatenate([x.ids for x in parts]), values=values)


def gathered(kernels: xla.Kernels, shard: Shard, given: Arrays) -> Arrays:
    """Returns `given` with the whole batch, which is gathered from its `parts`.

    XLA would gather it too, but with collectives that other tables cannot share.
    """
    gather = lambda x: jax.lax.all_gather(x, shard.gathers, tiled=True)
    whole = as_one(kernels, jax.tree.map(gather, given.parts))
    ids = whole.ids if given.idle is None else jnp.concatenate([whole.ids, given.idle])
    return given._replace(
        ids=ids, values=whole.values, weights=whole.weights, bags=None
    )


def from_replicas(shard: Shard, x: jax.Array) -> jax.Array:
    """Concatenates `x` over the devices that hold the same rows of the table."""
    others = (axis for axis in shard.batch_axes if axis not in shard.row_mesh_axes)
    replicas = tuple(axis for axis in others if jax.lax.axis_size(axis) > 1)
    return jax.lax.all_gather(x, replicas, tiled=True) if replicas else x


def own_share(shard: Shard, rows: jax.Array) -> jax.Array:
    """Returns this device's rows, out of those for a batch that was `gathered`."""
    count = len(rows) // jax.lax.axis_size(shard.gathers)
    start = jax.lax.axis_index(shard.gathers) * count
    return jax.lax.dynamic_slice_in_dim(rows, start, count)


def fetched(
    kernels: xla.Kernels,
    shard: Shard,
    given: Arrays,
    read: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Fetches the row of each of this device's ids from the device that owns the row.

    Owners call `read` on the ids that they get. A repeated id is sent only once. The
    result has one row for each of `ids.ravel()`, with zeros for padding.
    """
    owners, ids = _Owners(shard, given.stored), given.ids.ravel()
    room, keys = split.room_for(ids.size, owners.count), owners.keys_of(ids)
    in_order, order = repeats.sort(keys)
    is_new = repeats.run_starts(in_order)
    ranks = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    distinct = kernels.scatter(
        jnp.full_like(keys, _PADDING), jnp.where(is_new, ranks, -1), in_order
    )
    starts = _first_at_least(distinct, owners.starts)
    # For each id: the device that holds its row, and its rank among the ids sent there.
    owner = (keys // owners.starts[1]).astype(jnp.int32)
    owner = jnp.where(keys == _PADDING, 0, owner)
    place = kernels.scatter(jnp.zeros_like(ranks), order, ranks) - starts[owner]
    turn = jnp.where(keys == _PADDING, -1, place // room)

    def in_round(number: jax.Array | int) -> jax.Array:
        places = starts[:-1, None] + number * room + jnp.arange(room)[None]
        asked = owners.own_ids(_at(distinct, places), places < starts[1:, None])
        rows = owners.swapped(read(owners.swapped(asked.ravel())))
        own = jnp.where(turn == number, owner * room + place % room, -1)
        return kernels.gather(rows, own)

    def later(number: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.where(per_entry(turn == number, rows), in_round(number), rows)

    last = jax.lax.pmax(turn.max(), shard.batch_axes)
    return jax.lax.fori_loop(np.int32(1), last + 1, later, in_round(0))


def delivered(
    kernels: xla.Kernels,
    shard: Shard,
    given: Arrays,
    work: Callable[[jax.Array, jax.Array, _Carry], _Carry],
    carry: _Carry,
) -> _Carry:
    """Sends gradients to their owners, which run `carry = work(ids, values, carry)`.

    Each device first sums its own repeats. All gradients of a row arrive in the same
    round, at every copy of the table. The `ids` that `work` gets may outnumber the
    `values`: the extra ids at the end are the owner's share of `given.idle`.
    """
    owners = _Owners(shard, given.stored)
    own = as_one(kernels, given.parts)
    ids, sums = kernels.distinct(own, unique=False, in_any_order=True)
    room, ends = split.room_for(ids.size, owners.count), owners.starts[1:]
    keys, order = repeats.sort(owners.keys_of(ids))

    def sent(x: jax.Array) -> jax.Array:
        x = owners.swapped(x)
        return from_replicas(shard, x) if given.stored else x

    def in_round(state: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
        """Sends each owner a batch of keys from `lows[owner]` up, `room` at most."""
        lows, carry = state
        starts = _first_at_least(keys, lows)
        highs = jnp.minimum(_at(keys, starts + room), ends)
        highs = jax.lax.pmin(highs, shard.batch_axes)
        places = starts[:, None] + jnp.arange(room)[None]
        offered = _at(keys, places)
        is_sent = offered < highs[:, None]
        ids = sent(owners.own_ids(offered, is_sent).ravel())
        sources = jnp.where(is_sent, order.at[places].get(mode="clip"), -1)
        values = sent(kernels.gather(sums, sources.ravel()))
        if given.idle is not None:
            idle, me = owners.keys_of(given.idle), jax.lax.axis_index(owners.axes)
            is_due = (lows[me] <= idle) & (idle < highs[me])
            ids = jnp.concatenate([ids, owners.own_ids(idle, is_due)])
        return highs, work(ids, values, carry)

    first = in_round((jnp.asarray(owners.starts[:-1]), carry))
    return jax.lax.while_loop(lambda state: (state[0] < ends).any(), in_round, first)[1]
