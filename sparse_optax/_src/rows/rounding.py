"""Rounding float32 values to 16-bit storage.

A uint32 key selects the rounding: it is `PLAIN`, `NEAREST`, or else a seed for
stochastic rounding. The random bits must never change, as resumed runs depend on them.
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
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.rows.shards import Shard

PLAIN = np.uint32(0)  # round to nearest, and overflow to infinity, as a cast does
NEAREST = np.uint32(1)  # round to nearest, but saturate, as stochastic rounding does

_ROW_STRIDE = np.uint32(0x9E3779B1)
_COLUMN_STRIDE = np.uint32(0x85EBCA77)
_FLOAT16_MAX, _BFLOAT16_MAX = 65504.0, (2 - 2**-7) * 2.0**127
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
    return mix(key ^ np.uint32(zlib.crc32(name.encode())))


def skip_rows(key: jax.Array, rows: jax.Array) -> jax.Array:
    """Shifts `key`, so that row i gets the random bits that row `rows + i` had."""
    return jnp.where(key > NEAREST, key + rows.astype(jnp.uint32) * _ROW_STRIDE, key)


def noise(key: jax.Array, rows: jax.Array, columns: ArrayLike) -> jax.Array:
    """Returns 16 random bits for each element. `rows` and `columns` are its indices."""
    x = mix(key + rows.astype(jnp.uint32) * _ROW_STRIDE) + columns * _COLUMN_STRIDE
    return ((x ^ (x >> 15)) * np.uint32(0x846CA68B)) >> 16


def noise_for(
    rows: jax.Array, key: jax.Array, ids: jax.Array, shard: Shard
) -> jax.Array:
    return noise(key, per_entry(ids, rows), shard.columns(rows.shape[1:])[None])


def _round_to_bfloat16(x: jax.Array, key: jax.Array, bits: jax.Array) -> jax.Array:
    raw = jax.lax.bitcast_convert_type(x, jnp.uint32)
    bits = jnp.where(key > NEAREST, bits, 0x7FFF + ((raw >> 16) & 1))
    # From bfloat16's maximum up, only truncate, so that no finite value overflows.
    raw += jnp.where(jnp.abs(x) < _BFLOAT16_MAX, bits, 0)
    return jax.lax.bitcast_convert_type(raw & np.uint32(0xFFFF0000), jnp.float32)


def _round_to_float16(x: jax.Array, key: jax.Array, bits: jax.Array) -> jax.Array:
    as_bits = lambda x: jax.lax.bitcast_convert_type(x, jnp.int32)
    as_float = lambda x: jax.lax.bitcast_convert_type(x, jnp.float32)
    size = jnp.minimum(jnp.abs(x), _FLOAT16_MAX)
    # `gap` is the distance between float16 values near `size`, as a float32's bits.
    # The distance is never below 2^-24, the smallest positive float16.
    gap = jnp.maximum(as_bits(size) & (255 << 23), (127 - 14) << 23) - (10 << 23)
    gaps = size * as_float((254 << 23) - gap)
    at_random = jnp.floor(
        gaps + (bits >> 3).astype(jnp.int32).astype(x.dtype) * 2.0**-13
    )
    gaps = jnp.where(key > NEAREST, at_random, jnp.round(gaps))
    signed = as_float(as_bits(gaps * as_float(gap)) | (as_bits(x) & np.int32(-(2**31))))
    return jnp.where(jnp.isfinite(x), signed, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_with_bits(
    dtype: np.dtype, x: jax.Array, key: jax.Array, bits: jax.Array
) -> jax.Array:
    """Rounds `x` to values that `dtype` holds, using `bits` if `key` is stochastic.

    It uses bit operations, because XLA may drop a cast to 16 bits and back.
    """
    # Values overflow to infinity only if `key` is `PLAIN`. Generated code turns the
    # `where` on `key` into a branch, so the other roundings do not pay for this test.
    overflowed = jnp.where(jnp.abs(x) >= _OVERFLOWS_AT[dtype.name], x * jnp.inf, x)
    x = jnp.where(key == PLAIN, overflowed, x)
    round_to = _round_to_bfloat16 if dtype == jnp.bfloat16 else _round_to_float16
    return round_to(x, key, bits)


@round_with_bits.defjvp
def _round_jvp(dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple:
    return round_with_bits(dtype, *primals), tangents[0]


def round_rows(
    rows: jax.Array, dtype: DTypeLike, key: Any, ids: jax.Array, shard: Shard
) -> jax.Array:
    """Rounds the `rows` at `ids`, so that a cast to `dtype` then loses nothing.

    If `key` is None, that cast does the rounding. In stochastic rounding, a value 30%
    of the way from one 16-bit float to the next is rounded up 30% of the time.
    """
    if key is None or not dtypes.is_16_bit(dtype):
        return rows
    rows, bits = shards.alike(rows, noise_for(rows, key, ids, shard))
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
