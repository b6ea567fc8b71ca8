"""Hiding the ids of a `SparseGrad` from code that would take them for numbers.

A *sealed* id is a PRNG key of a custom type. One of its two uint32 words is id + 1. The
other is the *stamp*, the key for 16-bit rounding, which thus needs no leaf of its own.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree, Shape

# Only arrays of PRNG keys refuse arithmetic. JAX's error prints the name of the key
# dtype, so we put our advice in that name.
_SEALED = jax_internals.opaque_key_type(
    "sparse_optax_ids",
    shown_as=(
        "ids of a SparseGrad: use sparse_optax.chain for optax.chain, "
        "sparse_optax.global_norm for a norm, sparse_optax.lazy around a stock stage, "
        "or sparse_optax.sparsify"
    ),
)
_AS_SAVED = jax.random.key_dtype(jax_internals.SAVED_KEY_TYPE)
# `seal` always sets this spare bit, so `was_zeroed` can tell `zeros_like` from padding.
_MARK = np.uint32(1 << 31)


@jax.jit
def seal(ids: jax.Array, stamp: jax.Array | None) -> jax.Array:
    """Packs ids as PRNG keys. It stores id + 1, so that `zeros_like` gives padding."""
    shifted = (ids + 1).astype(jnp.uint32) | _MARK
    # `shifted * 0` keeps the ids' sharding even under `vmap`, unlike `full_like`.
    stamps = shifted * 0 + jnp.uint32(0 if stamp is None else stamp)
    return from_words(jnp.stack([shifted, stamps], -1))


@jax.jit
def unseal(sealed: jax.Array) -> tuple[jax.Array, jax.Array]:
    words = words_of(sealed)
    return (words[..., 0] & ~_MARK).astype(jnp.int32) - 1, words[..., 1].max(initial=0)


def was_zeroed(leaf: PyTree) -> bool:
    """Whether `leaf` is the result of `zeros_like` on sealed ids."""
    if not _is_key(leaf) or leaf.size == 0:
        return False
    if jax_internals.is_traced(leaf):
        return jax_internals.is_traced_constant(leaf)
    with jax.ensure_compile_time_eval():
        return not words_of(leaf).any()


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype)


def words_of(sealed: jax.Array) -> jax.Array:
    return sealed if _is_unwrapped(sealed) else jax.random.key_data(sealed)


def from_words(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=_SEALED)


def resealed(leaf: PyTree) -> PyTree:
    """Gives sealed ids their dtype back, if a checkpoint restored them as JAX keys."""
    is_restored = _is_key(leaf) and leaf.dtype == _AS_SAVED
    return from_words(words_of(leaf)) if is_restored else leaf


def shape_of_ids(sealed: jax.Array) -> Shape:
    return sealed.shape[:-1] if _is_unwrapped(sealed) else sealed.shape


def _is_unwrapped(sealed: jax.Array) -> bool:
    """Whether `sealed` is plain uint32 key data, as `jax.debug.print` receives it."""
    return sealed.dtype == jnp.uint32
