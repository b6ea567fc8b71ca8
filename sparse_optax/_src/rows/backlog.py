"""The buffers in which `accumulate` keeps the ids and rows of its micro-batches.

After `m` micro-batches, the first `m` stretches of a buffer are in use, in any order.
That is part of the saved format. If every device had all of a large buffer, each
micro-batch would be gathered. So such a buffer is split like the table's rows. A new
stretch then goes in front and moves the others back, since devices can only pass rows
on in a pattern that is the same for every `m`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.rows import dispatch, exchange, ops, placement, shards, split
from sparse_optax._src.rows.arrays import Arrays
from sparse_optax._src.rows.backends import choice


def _is_worth_splitting(values: jax.Array, limit: int) -> bool:
    """Whether to split `values`, a buffer with `limit` rows for each micro-batch."""
    mesh, row_bytes = shards.mesh_of(values), split.bytes_of_row(values)
    if not split.may_be_split(mesh) or limit % mesh.size:
        return False
    # Every step sends the whole buffer on, and not just one micro-batch.
    batch, copies = [Arrays(ids=jax.ShapeDtypeStruct((limit,), jnp.int32))], len(values)
    on_accelerator = choice.expects_accelerator(choice.backend())
    sizes = mesh.size, mesh.size, row_bytes, copies // limit
    return split.pays(batch, *sizes, on_accelerator=on_accelerator)


def empty(
    table: jax.Array, length: int, limit: int, row_axes: int, dtype: jnp.dtype
) -> Arrays:
    """Returns buffers of `length` ids and rows, with `limit` for each micro-batch."""
    ids = jnp.full(length, -1, jnp.int32)
    values = jnp.zeros_like(ops.gather(table, ids, row_axes), dtype)
    has_whole_rows = not any(placement.partitions(jax.typeof(table))[1:])
    if not (has_whole_rows and _is_worth_splitting(values, limit)):
        return Arrays(ids=ids, values=values)
    return _split_like(table, jax.ShapeDtypeStruct(values.shape, dtype))


@jax.jit(static_argnums=1)
def _split_like(table: jax.Array, values: jax.ShapeDtypeStruct) -> Arrays:
    # Auto axes cannot be read from a tracer, but padding hands them on.
    for_each_row = ops.full_like(table, -1, jnp.int32, row_axes=1)
    ids = jax.lax.pad(for_each_row, jnp.int32(-1), [(0, len(values) - len(table), 0)])
    zeros = jnp.expand_dims((ids + 1).astype(values.dtype), range(1, values.ndim))
    spec = jax.typeof(ids).sharding
    sharding = spec if spec.mesh.explicit_axes else None
    return Arrays(
        ids=ids, values=jnp.broadcast_to(zeros, values.shape, out_sharding=sharding)
    )


def with_batch(
    held: Arrays, batch: Arrays, limit: int, number: jax.Array, divisor: ArrayLike
) -> Arrays:
    """Adds micro-batch `number` to the buffers `held`, with its rows over `divisor`."""
    ids = jnp.pad(batch.ids, (0, limit - batch.ids.size), constant_values=-1)
    rows = batch.values.astype(held.values.dtype) / divisor
    if not (split.is_split(held.values) or _is_worth_splitting(held.values, limit)):

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            old, new = shards.alike(old, new)
            return jax.lax.dynamic_update_slice_in_dim(old, new, number * limit, 0)

        return Arrays(ids=write(held.ids, ids), values=write(held.values, rows))
    divided = lambda x: x._replace(values=x.values.astype(rows.dtype) / divisor)
    fits = sum(x.ids.size for x in batch.parts) <= limit
    parts = tuple(map(divided, batch.parts)) if fits else ()
    given = Arrays(
        held.values, (held.ids,), values=rows, scalars=(ids, number), parts=parts
    )
    new = dispatch.run(_WithBatch(limit), given, Arrays(True, (True,)))
    return Arrays(ids=new.slots[0], values=new.table)


@dataclasses.dataclass(frozen=True)
class _WithBatch:
    """Writes a micro-batch to the buffers, which are its `table` and its one slot."""

    limit: int

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        shard, (ids, number), (held_ids,) = site.shard, given.scalars, given.slots
        owners = shard.row_mesh_axes
        # `ppermute` always numbers the devices in the order of the mesh's axes.
        is_in_order = owners == tuple(a for a in shard.batch_axes if a in owners)
        is_even = shard.exchanges and not self.limit % jax.lax.axis_size(
            shard.batch_axes
        )
        if is_even and is_in_order:
            new = self._own_stretch(site, given)
            values = _in_front(new.values, given.table, owners)
            return Arrays(values, (_in_front(new.ids, held_ids, owners),))
        start = jnp.maximum(number, 0) * self.limit
        places = shard.own_ids(
            start + jnp.arange(self.limit, dtype=jnp.int32), held_ids
        )
        values = site.kernels.scatter(
            given.table, places[: len(given.values)], given.values
        )
        return Arrays(values, (site.kernels.scatter(held_ids, places, ids),))

    def _own_stretch(self, site: dispatch.Site, given: Arrays) -> Arrays:
        """Returns this shard's share of the micro-batch, with a row for each id."""
        shard, own = site.shard, exchange.as_one(site.kernels, given.parts)
        missing = self.limit // jax.lax.axis_size(shard.batch_axes) - own.ids.size
        ids = jnp.pad(own.ids, (0, missing), constant_values=-1)
        new = Arrays(
            ids=ids, values=site.kernels.expanded(own._replace(ids=ids), missing)
        )
        return jax.tree.map(lambda x: exchange.from_replicas(shard, x), new)


def _in_front(new: jax.Array, held: jax.Array, axes: shards.Axes) -> jax.Array:
    """Returns `concatenate([new, held])[: len(held)]`. All are split along `axes`."""
    count, per_device = jax.lax.axis_size(axes), len(held) // len(new)
    me = jax.lax.axis_index(axes)
    # Cut the buffer into blocks of `len(new)` rows. Each shifts by `count` blocks: by
    # `devices` whole devices, or by one more for each device's last `blocks` blocks.
    devices, blocks = divmod(count, per_device)
    cut = len(held) - blocks * len(new)

    def moved(x: jax.Array, by: int) -> jax.Array:
        pairs = [(i, i + by) for i in range(count - by)]
        return (
            jax.lax.ppermute(x, axes, pairs) if pairs and x.size else jnp.zeros_like(x)
        )

    old = jnp.concatenate([moved(held[cut:], devices + 1), moved(held[:cut], devices)])
    result = jnp.split(old, per_device)
    for place in range(min(per_device, count)):
        pairs = [(i, i // per_device) for i in range(place, count, per_device)]
        arrived = jax.lax.ppermute(new, axes, pairs)
        result[place] = jnp.where(
            me * per_device + place < count, arrived, result[place]
        )
    return jnp.concatenate(result)
