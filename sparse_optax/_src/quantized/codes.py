"""Turning rows into integer *codes* with a *scale* for each row, and back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.rows import packing, shards
from sparse_optax._src.rows.arrays import Arrays, RowFn, per_entry


def encoded(
    rows: jax.Array, bits: int, column_axes: shards.Axes = ()
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and scales of `rows`. A row that is not finite gets scale NaN.

    `column_axes` are the mesh axes along which other devices hold more of each row.
    """
    most = 2 ** (bits - 1)
    # A larger scale could turn a code into infinity.
    limit = min(float(jnp.finfo(x).max) for x in (rows.dtype, jnp.float32)) / most
    rows = rows.astype(jnp.float32)

    def largest(x: jax.Array) -> jax.Array:
        # Not every device's maximum keeps a NaN, but all keep infinity.
        x = jnp.where(jnp.isnan(x), jnp.inf, x)
        own = x.max(tuple(range(1, x.ndim)), initial=0)
        return jax.lax.pmax(own, column_axes) if column_axes else own

    above, below = largest(rows), largest(-rows)
    far, near = jnp.maximum(above, below), jnp.minimum(above, below)
    steps = jnp.minimum(jnp.maximum(far / most, near / (most - 1)), limit)
    # The codes reach one further below zero than above, which counts at 4 bits. So the
    # scale's sign turns the row's longer side down.
    scales = jnp.where(above > below, -steps, steps)
    scales = jnp.where(jnp.isfinite(far), scales, jnp.nan)
    divisors = per_entry(scales, rows)
    nearest = jnp.where(abs(divisors) > 0, jnp.round(rows / divisors), 0)
    codes = jnp.clip(nearest, -most, most - 1).astype(jnp.int8)
    return packing.packed(codes) if bits == 4 else codes, scales


@dataclasses.dataclass(frozen=True)
class _Scaled:
    dtype: np.dtype

    def __call__(self, rows: Arrays) -> Arrays:
        codes, (scales,) = rows.table.astype(jnp.float32), rows.slots
        return Arrays(values=(codes * per_entry(scales, codes)).astype(self.dtype))


def decoder(bits: int, dtype: np.dtype) -> RowFn:
    """Returns the inverse of `encoded`. It takes the scales as the codes' one slot."""
    return packing.OnPacked(_Scaled(dtype)) if bits == 4 else _Scaled(dtype)
