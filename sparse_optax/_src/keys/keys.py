"""64-bit keys as three uint32: the low word, the high word, and 1 (0 for padding)."""

import hashlib
import numbers
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import columns, jax_internals
from sparse_optax._src.base.aliases import IdsLike
from sparse_optax._src.rows import rounding

Keys: TypeAlias = jax.Array | np.ndarray  # as `as_keys` gives them
WORDS = 3
_WHAT = "as_keys: the ids"


def as_keys(x: IdsLike, feature: str | None = None) -> np.ndarray:
    """Converts raw ids to keys for `TrainState.insert`, in a form that survives `jit`.

    Call it on the host, before JAX has cut the ids to 32 bits.

    Args:
        x: An array, nested lists, or a column or frame of pandas, Arrow or polars.
            Integers of up to 64 bits are kept whole, and a negative one is the key
            with the same bits. Strings and bytes get a 64-bit BLAKE2b hash, which is
            the same in every process and release. None, a null and a masked entry are
            padding. Lists, also inside a column, are padded to the longest.
        feature: A name, such as "user". Equal values of differently named features get
            different keys, so that the features can share a table.

    Returns:
        A uint32 array of shape `x.shape + (3,)`. Padding is all zeros, so `np.pad`
        fills up a batch.

    Examples:
        >>> so.as_keys([2**40 + 7, None]).tolist()
        [[7, 256, 1], [0, 0, 0]]
        >>> so.as_keys([["red", "green"], ["blue"]]).shape
        (2, 2, 3)
    """
    if jax_internals.is_traced(x) or (isinstance(x, jax.Array) and x.itemsize < 8):
        raise TypeError(
            "as_keys got a JAX array, whose ids may have been cut to 32 bits. Call it "
            "outside jit, on the NumPy ids."
        )
    is_alike = isinstance(x, np.ndarray) and x.dtype == np.uint32 and x.ndim > 1
    if (
        is_alike
        and np.shape(x)[-1] == WORDS
        and np.asarray(x)[..., 2].max(initial=0) == 1
    ):
        raise TypeError(
            "as_keys got what look like keys already. Call it once; or if these are "
            "raw ids, cast them to int64."
        )
    values, is_key = columns.read(x, _WHAT)
    bits = np.zeros(is_key.shape, np.uint64)
    bits[is_key] = values if values.dtype.kind in "iu" else _all_bits(values.tolist())
    bits[is_key] ^= _salt(feature)
    words = bits, bits >> np.uint64(32), is_key
    return np.stack(words, -1, dtype=np.uint32, casting="unsafe")


def _salt(feature: str | None) -> np.uint64:
    if not isinstance(feature, str | None):
        raise TypeError(
            f"feature must be one name, but is {feature!r:.60}. For several features, "
            "call as_keys on each column."
        )
    # The prefix keeps the text "user" of the feature "user" from becoming the key 0.
    return np.uint64(0 if feature is None else _bits_of(f"feature:{feature}"))


def _all_bits(items: list) -> np.ndarray:
    """Returns a uint64 for each item. A repeated string is hashed only once."""
    # Check the types before removing repeats, since a set merges 1.0 and True with 1.
    kinds = set(map(type, items))
    for kind in kinds:
        if kind is bool or not issubclass(kind, numbers.Integral | str | bytes):
            item = next(x for x in items if type(x) is kind)
            raise TypeError(
                f"as_keys takes integers, strings and None, but got {item!r:.60}. "
                f"Floats cannot hold 64-bit ids. {columns.HOW_TO_READ}"
            )
    bits = {item: _bits_of(item) for item in set(items)}
    # Integers may mix with strings, but 7 beside "7" is likely one id read two ways.
    if len(kinds) > 1 and (clashes := columns.numerals(bits) & bits.keys()):
        raise columns.mixed_types(min(clashes), _WHAT)
    return np.fromiter(map(bits.get, items), np.uint64, len(items))


def _bits_of(item: int | str | bytes) -> int:
    if isinstance(item, str):
        item = item.encode("utf-8", "surrogatepass")
    if isinstance(item, bytes):
        return int.from_bytes(hashlib.blake2b(item, digest_size=8).digest(), "little")
    if not -(2**63) <= int(item) < 2**64:
        raise ValueError(f"as_keys: {item} needs more than 64 bits. Pass it as text.")
    return int(item) % 2**64


def from_keys(keys: Keys, feature: str | None = None) -> np.ma.MaskedArray:
    """Converts keys to int64 on the host. Padding is masked; a string gives its hash.

    Pass the `feature` that `as_keys` was given.

    Examples:
        >>> so.from_keys(so.as_keys([2**40 + 7, None, -3])).tolist()
        [1099511627783, None, -3]
    """
    low, high, is_key = np.moveaxis(np.asarray(checked(keys, "from_keys")), -1, 0)
    bits = high.astype(np.uint64) << np.uint64(32) | low
    return np.ma.masked_array((bits ^ _salt(feature)).astype(np.int64), is_key == 0)


def checked(keys: Keys, where: str) -> Keys:
    dtype, shape = getattr(keys, "dtype", type(keys)), getattr(keys, "shape", ())
    is_keys = dtype == np.uint32 and shape[-1:] == (WORDS,)
    if not is_keys or (isinstance(keys, np.ndarray) and (keys[..., 2] > 1).any()):
        raise TypeError(
            f"{where} needs the result of sparse_optax.as_keys, but got {dtype} of "
            f"shape {shape}. Call that on the raw ids, outside jit, which would cut "
            "them to 32 bits."
        )
    return keys


def is_key(keys: jax.Array) -> jax.Array:
    return keys[..., 2] != 0


def with_flags(words: jax.Array, is_key: jax.Array) -> jax.Array:
    """Appends a 1 to the first two `words` of each key. Padding becomes all zeros."""
    keys = jnp.concatenate([words[..., :2], jnp.ones_like(words[..., :1])], -1)
    return jnp.where(is_key[..., None], keys, 0)


def hashed(words: jax.Array, size: int, seed: int = 0) -> jax.Array:
    """Hashes each key into `[0, size)`. Saved vocabularies depend on this hash."""
    mixed = rounding.mix(words[..., 0] + rounding.mix(words[..., 1] + np.uint32(seed)))
    return (mixed % np.uint32(size)).astype(jnp.int32)
