"""Rows of signed 4-bit integers, packed in pairs along their last axis.

A pair is one uint8, with the even column in its low half. This is a saved format.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.rows.arrays import Arrays, RowFn

# What a program calls a packed element. No array has this dtype, which few tools save.
DTYPE = np.dtype(jnp.int4)


def packed(x: jax.Array) -> jax.Array:
    """Packs int8 numbers from -8 to 7. An odd width gets a last column of zeros."""
    if x.shape[-1] % 2:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)])
    halves = x.astype(jnp.uint8) & 15
    return halves[..., 0::2] | halves[..., 1::2] << 4


def unpacked(pairs: jax.Array) -> jax.Array:
    """Returns the int8 numbers in `pairs`, with twice as many columns."""
    signed = pairs.astype(jnp.int8)
    at_the_top = jnp.stack([signed << 4, signed], axis=-1)
    return (at_the_top >> 4).reshape(unpacked_type(pairs).shape)


def unpacked_type(pairs: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*pairs.shape[:-1], 2 * pairs.shape[-1]), DTYPE)


@dataclasses.dataclass(frozen=True)
class OnPacked:
    """A `RowFn` for a lookup in a packed table: `fn` gets the rows unpacked.

    `fn` must start by casting them, since they are int8 in JAX but `DTYPE` in a
    routine, which unpacks them as it loads them.
    """

    fn: RowFn

    def __call__(self, rows: Arrays) -> Arrays:
        return self.fn(rows._replace(table=unpacked(rows.table)))
