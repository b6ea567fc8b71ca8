"""Rounding float32 values to 16-bit storage.

`native/storage.h` computes the same bits and the same roundings.
"""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_ROW_STRIDE = np.uint32(0x9E3779B1)
_COLUMN_STRIDE = np.uint32(0x85EBCA77)
_FLOAT16_MAX = 65504.0


def is_float(dtype: Any) -> bool:
    """Whether a table may have this dtype."""
    return dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def is_16_bit(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)


def has_16_bits(*trees: Any) -> bool:
    return any(is_16_bit(jnp.result_type(x)) for x in jax.tree.leaves(trees))


def wide_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32, or float64 if one of `dtypes` is."""
    is_double = any(jnp.dtype(dtype) == jnp.float64 for dtype in dtypes)
    return jax.dtypes.canonicalize_dtype(jnp.float64 if is_double else jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    """Returns 16-bit floats as float32, and anything else as it is."""
    return x.astype(jnp.float32) if is_16_bit(jnp.result_type(x)) else x


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def step_key(seed: ArrayLike, clock: jax.Array) -> jax.Array:
    """The uint32 that all random bits of one step derive from."""
    if isinstance(seed, int):
        seed = np.uint32(seed % 2**32)
    return _mix(_mix(jnp.asarray(seed).astype(jnp.uint32)) + clock)


def subkey(key: jax.Array, name: str) -> jax.Array:
    """The key of the leaf or array called `name`."""
    return _mix(key ^ np.uint32(zlib.crc32(name.encode())))


def skip_rows(key: jax.Array, rows: jax.Array) -> jax.Array:
    """The key under which row 0 gets the bits that row `rows` has under `key`."""
    return key + rows.astype(jnp.uint32) * _ROW_STRIDE


def noise(key: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """16 random bits per element, shaped `rows.shape + columns.shape`."""
    per_row = _mix(skip_rows(key, rows)).reshape(rows.shape + (1,) * columns.ndim)
    x = per_row + columns[None] * _COLUMN_STRIDE
    return ((x ^ (x >> 15)) * np.uint32(0x846CA68B)) >> 16


def _round_to_bfloat16(x: jax.Array, bits: jax.Array | None) -> jax.Array:
    raw = jax.lax.bitcast_convert_type(x, jnp.uint32)
    size = raw & np.uint32(0x7FFFFFFF)
    bits = 0x7FFF + ((size >> 16) & 1) if bits is None else bits
    # The minimum saturates; the maximum restores infinities and NaN.
    rounded = jnp.maximum(size, jnp.minimum(size + bits, np.uint32(0x7F7FFFFF)))
    raw = (raw ^ size | rounded) & np.uint32(0xFFFF0000)
    return jax.lax.bitcast_convert_type(raw, jnp.float32)


def _round_to_float16(x: jax.Array, bits: jax.Array | None) -> jax.Array:
    size = jnp.minimum(jnp.abs(x), _FLOAT16_MAX)
    exponent = jax.lax.bitcast_convert_type(size, jnp.int32) >> 23
    # The gap between neighbours stops shrinking at 2^-24, in the subnormals.
    exponent = jnp.maximum(exponent, 127 - 14) - 10
    gap = jax.lax.bitcast_convert_type(exponent << 23, jnp.float32)
    gaps = size * jax.lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    if bits is None:
        gaps = jnp.round(gaps)
    else:
        gaps = jnp.floor(gaps + (bits >> 3).astype(jnp.float32) * 2.0**-13)
    return jnp.where(jnp.isfinite(x), jnp.copysign(gaps * gap, x), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round(dtype: np.dtype, x: jax.Array, bits: jax.Array | None) -> jax.Array:
    # Spelled out in bits because XLA may drop a cast down and up again.
    return (_round_to_bfloat16 if dtype == jnp.bfloat16 else _round_to_float16)(x, bits)


@_round.defjvp
def _round_jvp(
    dtype: np.dtype, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    return _round(dtype, *primals), tangents[0]


def round_to(
    x: jax.Array, dtype: DTypeLike, bits: jax.Array | None = None
) -> jax.Array:
    """Rounds `x` to values that `dtype` holds exactly, keeping it wide.

    A 16-bit result saturates instead of overflowing. It is rounded up with a
    chance equal to the fraction lost when `bits` are given, else to nearest.
    """
    if not is_16_bit(dtype):
        return x.astype(dtype)
    return _round(jnp.dtype(dtype), x.astype(jnp.float32), bits)
