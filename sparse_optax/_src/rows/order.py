"""Making the write of some rows wait for the reads of the same array.

XLA writes in place only if it can see that every read of the old array comes first, and
otherwise copies the array. Some releases drop an optimization barrier too early, so we
make the write's ids depend on the reads by arithmetic that does not change the ids.
"""

import jax
import jax.numpy as jnp

from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.rows.arrays import listed_only


def after(ids: jax.Array, *reads: jax.Array, written: object = 0) -> jax.Array:
    """Returns `ids` unchanged, but XLA must compute all of `reads` before them.

    In a `shard_map`, a read is ignored if it varies along a mesh axis along which
    neither `ids` nor `written` varies. `written` is the array that `ids` will write to.
    """
    may_vary = shards.varying_axes(ids) | shards.varying_axes(written)
    for read in reads:
        is_finished = placement.is_plain(jax.typeof(read))
        if is_finished and shards.varying_axes(read) <= may_vary:
            total = placement.sharded(summary(read), jax.typeof(ids))
            ids = each_after(ids, jnp.isnan(total))
    return ids


def summary(read: jax.Array) -> jax.Array:
    """Returns one float that depends on every element of `read`."""
    with placement.on_mesh_of(jax.typeof(read)):
        return jnp.sum(jnp.real(read), dtype=jnp.float32)


def each_after(ids: jax.Array, flags: jax.Array) -> jax.Array:
    """Returns `ids` unchanged, but XLA must compute `flags[i]` before `ids[i]`."""
    return jnp.minimum(ids, MAX_ROWS - flags.astype(ids.dtype))


def replacing(ids: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns `new`, made to depend on the gathered rows `old` that it will overwrite.

    XLA copies a table unless it can see that the read comes before the write.
    """
    return listed_only(ids, new.astype(old.dtype), old)
