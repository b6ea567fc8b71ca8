"""Rounding float32 values to 16-bit storage.

A uint32 key says how: it is `PLAIN`, `NEAREST`, or the seed of the random bits for
stochastic rounding. `backends/native/storage.h` must compute the same bits.
"""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows import shards
from sparse_optax._src.rows.shards import Shard

PLAIN = np.uint32(0)  # round to nearest, and overflow to infinity, as a cast does
NEAREST = np.uint32(1)  # round to nearest, but saturate, as stochastic rounding does

_ROW_STRIDE = np.uint32(0x9E3779B1)
_COLUMN_STRIDE = np.uint32(0x85EBCA77)
_FLOAT16_MAX = 65504.0
# The smallest magnitudes that a cast makes infinite.
_OVERFLOWS_AT = {"float16": 65520.0, "bfloat16": (2 - 2**-8) * 2.0**127}


@jax.jit(inline=True)
def mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def step_key(seed: ArrayLike, clock: jax.Array) -> jax.Array:
    """Returns the uint32 key from which all random bits of one step derive."""
    if isinstance(seed, int):
        seed = np.uint32(seed % 2**32)
    return mix(mix(jnp.asarray(seed).astype(jnp.uint32)) + clock)


def subkey(key: jax.Array, name: str) -> jax.Array:
    """Derives from `key` the key for the leaf or array called `name`."""
    return mix(key ^ np.uint32(zlib.crc32(name.encode())))


def skip_rows(key: jax.Array, rows: jax.Array) -> jax.Array:
    """Shifts `key`, so that row i gets the random bits that row `rows + i` had."""
    return jnp.where(key > NEAREST, key + rows.astype(jnp.uint32) * _ROW_STRIDE, key)


def _noise(key: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns 16 random bits per element, in shape `rows.shape + columns.shape`."""
    per_row = mix(key + rows.astype(jnp.uint32) * _ROW_STRIDE)
    x = per_row.reshape(rows.shape + (1,) * columns.ndim)
    x += columns[None] * _COLUMN_STRIDE
    return ((x ^ (x >> 15)) * np.uint32(0x846CA68B)) >> 16


def _round_to_bfloat16(x: jax.Array, key: jax.Array, bits: jax.Array) -> jax.Array:
    raw = jax.lax.bitcast_convert_type(x, jnp.uint32)
    size = raw & np.uint32(0x7FFFFFFF)
    bits = jnp.where(key > NEAREST, bits, 0x7FFF + ((size >> 16) & 1))
    # The minimum stops at the largest finite value. The maximum keeps inf and NaN.
    rounded = jnp.maximum(size, jnp.minimum(size + bits, np.uint32(0x7F7FFFFF)))
    raw = (raw ^ size | rounded) & np.uint32(0xFFFF0000)
    return jax.lax.bitcast_convert_type(raw, jnp.float32)


def _round_to_float16(x: jax.Array, key: jax.Array, bits: jax.Array) -> jax.Array:
    size = jnp.minimum(jnp.abs(x), _FLOAT16_MAX)
    exponent = jax.lax.bitcast_convert_type(size, jnp.int32) >> 23
    # The gap between neighbours stops shrinking at 2^-24, in the subnormals.
    exponent = jnp.maximum(exponent, 127 - 14) - 10
    gap = jax.lax.bitcast_convert_type(exponent << 23, jnp.float32)
    gaps = size * jax.lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    at_random = jnp.floor(gaps + (bits >> 3).astype(jnp.float32) * 2.0**-13)
    gaps = jnp.where(key > NEAREST, at_random, jnp.round(gaps))
    return jnp.where(jnp.isfinite(x), jnp.copysign(gaps * gap, x), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_with_bits(
    dtype: np.dtype, x: jax.Array, key: jax.Array, bits: jax.Array
) -> jax.Array:
    """Rounds `x` to values that `dtype` holds. Uses random `bits` if `key` is a seed.

    It uses bit operations, because XLA may drop a cast to 16 bits and back.
    """
    overflows = (key == PLAIN) & (jnp.abs(x) >= _OVERFLOWS_AT[dtype.name])
    x = jnp.where(overflows, x * jnp.inf, x)
    round_to = _round_to_bfloat16 if dtype == jnp.bfloat16 else _round_to_float16
    return round_to(x, key, bits)


@round_with_bits.defjvp
def _round_jvp(dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple:
    return round_with_bits(dtype, *primals), tangents[0]


def round_rows(
    rows: jax.Array, dtype: DTypeLike, key: Any, ids: jax.Array, shard: Shard
) -> jax.Array:
    """Rounds the `rows` at `ids`, so that a cast to `dtype` then loses nothing.

    With no key, the rounding is left to that cast. Stochastic rounding goes up with a
    chance equal to the fraction lost.
    """
    if key is None or not dtypes.is_16_bit(dtype):
        return rows
    bits = _noise(key, ids, shard.columns(rows.shape[1:]))
    return round_with_bits(jnp.dtype(dtype), rows.astype(jnp.float32), key, bits)


@jax.jit(inline=True)
def rounded_update(
    update: jax.Array, stored: jax.Array, key: jax.Array, ids: jax.Array | None = None
) -> jax.Array:
    """Returns `round(stored + update) - stored`, for the rows `ids` or for all rows."""
    old = jnp.atleast_1d(dtypes.widen(stored))
    shard = shards.manual_shard([shards.Role.TABLE], [old])
    if ids is None:
        ids = shard.first_row(old) + jnp.arange(len(old), dtype=jnp.int32)
    new = round_rows(old + update, stored.dtype, key, ids, shard)
    change = jnp.where(jnp.isinf(old), update, new - old)
    return jnp.where(key == PLAIN, update, change.reshape(stored.shape))
