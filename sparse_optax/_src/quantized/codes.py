"""Turning rows into integer *codes* with a *scale* for each row, and back.

At 8 bits, a row's largest element gets the code 127 or -127. So encoding a decoded row
gives the same codes and scale again, and a row that nothing moves stays as it is.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.rows import packing, shards
from sparse_optax._src.rows.arrays import Arrays, RowFn, per_entry

_FLOAT32 = np.finfo(np.float32)
# Stochastic rounding sees a quotient with this many bits after the point. That is
# coarse enough to hide the error of the division.
_FRACTION_BITS = 12


def encoded(
    rows: jax.Array,
    bits: int,
    column_axes: shards.Axes = (),
    noise: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and scales of `rows`. A row that is not finite gets scale NaN.

    Args:
        rows: Floats, with one row along the first axis.
        bits: 8 or 4.
        column_axes: The mesh axes along which other devices hold more of each row.
        noise: 16 random bits for each element, with which 8-bit codes are rounded
            stochastically. Without it, they are rounded to nearest.
    """
    # A larger scale could turn a code into infinity.
    limit = min(float(jnp.finfo(rows.dtype).max), _FLOAT32.max) / 2 ** (bits - 1)
    rows = rows.astype(jnp.float32)

    def largest(x: jax.Array) -> jax.Array:
        # Not every device's maximum keeps a NaN, but all keep infinity.
        own = jnp.where(x < jnp.inf, x, jnp.inf)
        own = own.max(tuple(range(1, x.ndim))) if x.size else jnp.zeros(x.shape[:1])
        return jax.lax.pmax(own, column_axes) if column_axes else own

    far = largest(abs(rows))
    if bits == 8:
        scales = jnp.minimum(_over_127(far), limit)
    else:
        # The codes reach one further below zero than above. So the scale's sign turns
        # the row's longer side down.
        above, below = largest(rows), largest(-rows)
        steps = jnp.maximum(far / 8, jnp.minimum(above, below) / 7)
        scales = jnp.where(above > below, -1, 1) * jnp.minimum(steps, limit)
    is_usable = (abs(scales) >= _FLOAT32.tiny) & (far < jnp.inf)
    factors = jnp.where(is_usable, 1 / scales, 0)
    scales = jnp.where(far < jnp.inf, jnp.where(is_usable, scales, 0), jnp.nan)
    if noise is not None:
        return _rounded_at_random(rows * per_entry(factors, rows), noise), scales
    quotients = jnp.where(per_entry(is_usable, rows), rows / per_entry(scales, rows), 0)
    if bits == 8:
        return jnp.clip(jnp.round(quotients), -127, 127).astype(jnp.int8), scales
    return packing.packed(
        jnp.clip(jnp.round(quotients), -8, 7).astype(jnp.int8)
    ), scales


def _over_127(x: jax.Array) -> jax.Array:
    """Returns the float nearest to `x / 127`, which XLA's division need not give."""
    # With only 16 digits in `guess`, the remainder is exact, however it is compiled.
    bits = jax.lax.bitcast_convert_type(x * np.float32(1 / 127), jnp.uint32)
    guess = jax.lax.bitcast_convert_type(bits & np.uint32(0xFFFFFF00), jnp.float32)
    return guess + (x - 127 * guess) * np.float32(1 / 127)


def _rounded_at_random(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds `x`, from -127 to 127, up as often as its fraction says. Returns int8."""
    # After this addition, a float's last bits hold `x` as a fixed-point number.
    shifted = x + np.float32(1.5 * 2 ** (23 - _FRACTION_BITS))
    fixed = jax.lax.bitcast_convert_type(shifted, jnp.uint32)
    return ((fixed + (noise >> (16 - _FRACTION_BITS))) >> _FRACTION_BITS).astype(
        jnp.int8
    )


def decoded(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return codes.astype(jnp.float32) * per_entry(scales, codes)


@dataclasses.dataclass(frozen=True)
class _Scaled:
    dtype: np.dtype

    def __call__(self, rows: Arrays) -> Arrays:
        return Arrays(values=decoded(rows.table, *rows.slots).astype(self.dtype))


def decoder(bits: int, dtype: np.dtype) -> RowFn:
    """Returns the inverse of `encoded`. It takes the scales as the codes' one slot."""
    return packing.OnPacked(_Scaled(dtype)) if bits == 4 else _Scaled(dtype)
