"""64-bit keys as plain arrays: the low word, the high word, and 1, or 0 for padding."""

import hashlib
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src import jax_internals
from sparse_optax._src.rows import rounding

WORDS = 3


def as_keys(x: Any) -> np.ndarray:
    """Raw ids as keys for a `Vocabulary`, in a form that survives `jit`.

    Call it on the host, before JAX has cut the ids to 32 bits.

    Args:
        x: An array, a pandas column or nested lists. Integers of up to 64 bits are
            kept whole, and a negative one is the key with the same bits. Strings and
            bytes get a 64-bit BLAKE2b hash, which is the same in every process and
            release. None is padding, and so is a masked entry of a masked array.

    Returns:
        A uint32 array of shape `x.shape + (3,)`. Padding is all zeros, so `np.pad`
        fills up a batch.

    Examples:
        >>> so.as_keys([2**40 + 7, None]).tolist()
        [[7, 256, 1], [0, 0, 0]]
        >>> so.as_keys([["red", "green"]]).shape
        (1, 2, 3)
    """
    if jax_internals.is_traced(x) or (isinstance(x, jax.Array) and x.itemsize < 8):
        raise TypeError(
            "as_keys got a JAX array, whose ids may have been cut to 32 bits. Call it "
            "outside jit, on the NumPy ids."
        )
    # NumPy would turn a mixed list into floats or text, and pandas a column with gaps.
    is_typed = isinstance(getattr(x, "dtype", None), np.dtype)
    x = np.ma.array(x, object) if isinstance(x, list | tuple) else x
    raw = np.asarray(x, None if is_typed else object)
    is_key = ~np.ma.getmaskarray(x if np.ma.isMaskedArray(x) else raw)
    if raw.dtype.kind in "iu":
        bits = raw.astype(np.uint64)
    else:
        items = np.where(is_key, raw.astype(object), None).ravel()  # type: ignore[call-overload]
        bits = np.array(list(map(_bits_of, items)), np.uint64).reshape(raw.shape)
        is_key = np.reshape([item is not None for item in items], raw.shape)
    bits = np.where(is_key, bits, np.uint64(0))
    words = bits, bits >> np.uint64(32), is_key
    return np.stack(words, -1, dtype=np.uint32, casting="unsafe")


def _bits_of(item: Any) -> int:
    if item is None:
        return 0
    if isinstance(item, str):
        item = item.encode("utf-8", "surrogatepass")
    if isinstance(item, bytes):
        return int.from_bytes(hashlib.blake2b(item, digest_size=8).digest(), "little")
    if isinstance(item, bool) or not isinstance(item, numbers.Integral):
        raise TypeError(
            f"as_keys takes integers, strings and None, but got {item!r:.60}. Floats "
            "cannot hold 64-bit ids, so read them as integers. Pad with None, to fill "
            "gaps and to make lists equally long; in pandas, use "
            "`column.to_numpy(object, na_value=None)`."
        )
    if not -(2**63) <= int(item) < 2**64:
        raise ValueError(f"as_keys: {item} needs more than 64 bits. Pass it as text.")
    return int(item) % 2**64


def from_keys(keys: Any) -> np.ma.MaskedArray:
    """The int64 of each key, on the host. Padding is masked; a string gives its hash.

    Examples:
        >>> so.from_keys(so.as_keys([2**40 + 7, None, -3])).tolist()
        [1099511627783, None, -3]
    """
    low, high, is_key = np.moveaxis(np.asarray(checked(keys, "from_keys")), -1, 0)
    bits = high.astype(np.uint64) << np.uint64(32) | low
    return np.ma.masked_array(bits.astype(np.int64), is_key == 0)


def checked(keys: Any, where: str) -> Any:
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
    """The keys in the first two `words` of each line; padding where not `is_key`."""
    keys = jnp.concatenate([words[..., :2], jnp.ones_like(words[..., :1])], -1)
    return jnp.where(is_key[..., None], keys, 0)


def hashed(words: jax.Array, size: int, seed: int = 0) -> jax.Array:
    """A place below `size` for each key. Saved vocabularies depend on these."""
    mixed = rounding.mix(words[..., 0] + rounding.mix(words[..., 1] + np.uint32(seed)))
    return (mixed % np.uint32(size)).astype(jnp.int32)
