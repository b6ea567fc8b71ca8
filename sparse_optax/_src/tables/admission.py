"""Counting the keys that have no row yet, in a count-min sketch of one byte a cell."""

import jax
import jax.numpy as jnp

from sparse_optax._src.ids import MAX_ROWS
from sparse_optax._src.rows import ops
from sparse_optax._src.tables import keys as keys_lib

MAX_COUNT = 255
_SEEDS = 1, 2
# A key fills two cells. Clearing four times that, half of them full, keeps ahead.
_CLEARED_PER_KEY, _FEWEST_CLEARED = 8, 1024


def empty(capacity: int) -> tuple[jax.Array, jax.Array]:
    """The cells, and the first of those that are next to be cleared."""
    size = min(max(7 * capacity // 2, 64), MAX_ROWS // 2)
    return jnp.zeros(size, jnp.uint8), jnp.zeros((), jnp.int32)


def counted(
    cells: jax.Array, hand: jax.Array, keys: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Counts `keys`. Also gives how often each has been seen, or somewhat more."""
    cells, hand = _with_room(cells, hand, len(keys))
    places = jnp.concatenate([keys_lib.hashed(keys, len(cells), x) for x in _SEEDS])
    places = jnp.where(jnp.tile(keys_lib.is_key(keys), len(_SEEDS)), places, -1)
    distinct, counts = ops.coalesce(places, jnp.ones(len(places), jnp.float32))
    counts += ops.gather(cells, distinct).astype(counts.dtype)
    cells = ops.scatter(cells, distinct, jnp.minimum(counts, MAX_COUNT))
    return cells, hand, ops.gather(cells, places).reshape(len(_SEEDS), -1).min(0)


def _with_room(cells: jax.Array, hand: jax.Array, num_keys: int) -> tuple:
    """Clears the oldest cells if they are crowded, or at last any key would pass."""
    size = min(max(_CLEARED_PER_KEY * num_keys, _FEWEST_CLEARED), len(cells))
    window = (hand + jnp.arange(size, dtype=jnp.int32)) % len(cells)
    old = ops.gather(cells, window)
    is_crowded = 2 * jnp.count_nonzero(old) > size
    cells = ops.scatter(cells, window, jnp.where(is_crowded, 0, old))
    return cells, jnp.where(is_crowded, (hand + size) % len(cells), hand)
