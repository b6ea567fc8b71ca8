"""Counting the keys that have no row yet, in a count-min sketch of one byte a cell."""

import jax
import jax.numpy as jnp

from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.keys import keys as keys_lib
from sparse_optax._src.keys.loops import Loops
from sparse_optax._src.rows import ops

MAX_COUNT = 255
_SEEDS = 1, 2
# Counting a key adds 1 to two cells. In a crowded sketch, `_aged` lowers 8 cells for
# each key in the batch, and at least 1024, so counts drain faster than they arrive.
_AGED_PER_KEY, _FEWEST_AGED = 8, 1024


def empty(capacity: int) -> tuple[jax.Array, jax.Array]:
    """Returns zeroed counters, and `hand`: the next one that `_aged` will lower."""
    size = min(max(7 * capacity // 2, 64), MAX_ROWS // 2)
    return jnp.zeros(size, jnp.uint8), jnp.zeros((), jnp.int32)


def counted(
    cells: jax.Array, hand: jax.Array, keys: jax.Array, loops: Loops
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Counts `keys` in the sketch. Returns `(cells, hand, estimated counts)`."""
    cells, hand = _aged(cells, hand, keys, loops)
    places = jnp.concatenate([keys_lib.hashed(keys, len(cells), x) for x in _SEEDS])
    places = jnp.where(jnp.tile(keys_lib.is_key(keys), len(_SEEDS)), places, -1)
    distinct, counts = ops.coalesce(places, jnp.ones(len(places), jnp.float32))
    counts += ops.gather(cells, distinct).astype(counts.dtype)
    cells = ops.scatter(cells, loops.due(distinct), jnp.minimum(counts, MAX_COUNT))
    seen = ops.gather(cells, places).reshape(len(_SEEDS), -1).min(0)
    hand, seen = loops.kept((hand, seen))
    return cells, hand, seen


def _aged(cells: jax.Array, hand: jax.Array, keys: jax.Array, loops: Loops) -> tuple:
    """Lowers the counts in a run of cells from index `hand`, if most are nonzero.

    Zeroing the cells would also forget frequent keys, which might then never get a row.
    """
    size = min(max(_AGED_PER_KEY * len(keys), _FEWEST_AGED), len(cells))
    window = (hand + jnp.arange(size, dtype=jnp.int32)) % len(cells)
    old = ops.gather(cells, window)
    is_crowded = 2 * jnp.count_nonzero(old) > size
    # A large batch can add more than this window drains, so then subtract more than 1.
    amount = 1 + keys_lib.is_key(keys).sum(dtype=jnp.int32) // max(size // 4, 1)
    cells = ops.scatter(
        cells, loops.due(window), jnp.maximum(old - is_crowded * amount, 0)
    )
    return cells, jnp.where(is_crowded, (hand + size) % len(cells), hand)
