"""Hiding the ids of a `SparseGrad` from code that would take them for numbers.

A sealed id is a PRNG key of a custom type, whose two words are id + 1 and
`Entries.stamp`. So the stamp crosses a `jit` or a `cond` with no leaf of its own.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree, Shape

# Key dtypes are the one kind of array that refuses arithmetic. JAX prints their
# name in its error, which makes it the place for our advice.
_SEALED = jax_internals.opaque_key_type(
    "sparse_optax_ids",
    shown_as=(
        "ids of a SparseGrad: use sparse_optax.chain for optax.chain, "
        "sparse_optax.global_norm for a norm, sparse_optax.lazy around a stock stage, "
        "or sparse_optax.sparsify"
    ),
)
_AS_SAVED = jax.random.key_dtype(jax_internals.SAVED_KEY_TYPE)
# No id needs this bit. `seal` sets it, so all-zero words must come from `zeros_like`.
_MARK = np.uint32(1 << 31)


@jax.jit
def seal(ids: jax.Array, stamp: jax.Array | None) -> jax.Array:
    """Stores id + 1, so that `zeros_like` of the result is all padding."""
    shifted = (ids + 1).astype(jnp.uint32) | _MARK
    stamps = jnp.full_like(shifted, 0 if stamp is None else stamp)
    return from_words(jnp.stack([shifted, stamps], -1))


@jax.jit
def unseal(sealed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ids and their stamp."""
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
    """Seals ids again that a checkpoint has restored as ordinary random keys."""
    is_restored = _is_key(leaf) and leaf.dtype == _AS_SAVED
    return from_words(words_of(leaf)) if is_restored else leaf


def shape_of_ids(sealed: jax.Array) -> Shape:
    return sealed.shape[:-1] if _is_unwrapped(sealed) else sealed.shape


def _is_unwrapped(sealed: jax.Array) -> bool:
    """Whether these are raw words, as callbacks such as `jax.debug.print` get."""
    return sealed.dtype == jnp.uint32
