"""`Vocabulary`: a row of its own for each raw key."""

import dataclasses
import json
from typing import Literal, Self

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import serialization
from sparse_optax._src.base.aliases import IdsLike
from sparse_optax._src.base.checks import check_count
from sparse_optax._src.keys import admission, key_index, key_ops, replicas
from sparse_optax._src.keys import keys as keys_lib
from sparse_optax._src.keys.key_index import Index
from sparse_optax._src.keys.keys import Keys
from sparse_optax._src.rows import earlier_reads, ops, shards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Gives each raw key a row of its own, in a table of `capacity` rows.

    It is a pytree of plain arrays: pass it through `jit`, donate it, and save it with
    the table. Make one with `create`. It takes 20 bytes a row; 23.5 with `min_count`.

    Two keys never share a row. New keys get the rows in order, and none is evicted
    until all are in use. Keys of one batch never evict each other. The result
    is the same on every device.

    Examples:
        >>> vocabulary = so.Vocabulary.create(1000)
        >>> keys = so.as_keys([2**60, "new", 2**60, None])
        >>> vocabulary, rows, fresh = vocabulary.insert(keys)
        >>> rows.tolist(), fresh.tolist()
        ([0, 1, 0, -1], [0, 1, -1, -1])
        >>> vocabulary.find(so.as_keys(["new", "unknown"])).tolist()
        [1, -1]
    """

    slots: jax.Array
    heads: jax.Array
    counters: jax.Array
    sightings: jax.Array | None
    sightings_hand: jax.Array | None
    eviction: Literal["lru", "lfu"] | None = jax.tree.static()
    min_count: int = jax.tree.static()

    @classmethod
    def create(
        cls,
        capacity: int,
        eviction: Literal["lru", "lfu"] | None = "lru",
        min_count: int = 1,
    ) -> Self:
        """Returns an empty vocabulary.

        Args:
            capacity: The number of rows of the table.
            eviction: Which of 16 candidate keys loses its row once all rows are in use.
                "lru" picks the key that has gone longest without an insert. "lfu" first
                divides that time by n², where n counts the key's inserts, up to 4.
                With None, nothing is evicted, and new keys get no row.
            min_count: A key gets a row after about this many inserts (at most 255).
                Keys share hashed counters, so some get a row sooner: with
                `min_count=2`, up to a quarter of the keys seen once do. When more than
                about `capacity` keys wait for a row, each count drops by 1 for every
                `capacity` or so inserts of other keys.
        """
        check_count("Vocabulary: capacity", capacity, 1, ids_lib.MAX_ROWS)
        check_policy("Vocabulary", eviction, min_count)
        serialization.register_with_flax(Vocabulary)
        cells, hand = admission.empty(capacity) if min_count > 1 else (None, None)
        return cls(*Index.empty(capacity), cells, hand, eviction, int(min_count))

    @property
    def capacity(self) -> int:
        """The number of rows."""
        return self.heads.shape[-1]

    @property
    def size(self) -> jax.Array:
        """How many rows have a key. These are rows 0 to `size - 1`."""
        return self.counters[..., 0].astype(jnp.int32)

    def insert(self, keys: Keys, *, return_evicted: bool = False) -> tuple:
        """Gives a row to each key that has none. Donate `self` to avoid a copy.

        Args:
            keys: From `as_keys`, of any shape.
            return_evicted: Whether to add a fourth result. For each row in `fresh`, it
                holds the key that was evicted from that row, or padding.

        Returns:
            `(vocabulary, rows, fresh)`. `rows` has -1 for padding and for a key that
            got no row, so read the table with `lookup`. `fresh` lists each newly
            assigned row once, and is -1 elsewhere. Pass it to `reset_rows`.
        """
        flat = flat_keys(keys, "Vocabulary.insert")
        varying = shards.varying_axes(flat) - shards.varying_axes(self.slots)
        if axes := {*varying, *replicas.unchecked_axes()}:
            raise ValueError(
                f"Vocabulary.insert: the keys may differ along the axes {axes}, so "
                "the devices' rows would clash. Insert them before the shard_map or "
                "pmap, or use a TrainState with `keyed=`, which shares the keys."
            )
        flat = after_reads(flat, self.slots)
        names = ("sightings", "sightings_hand") if self.sightings is not None else ()
        old = [jnp.asarray(getattr(self, name)) for name in names]
        time_mask = key_index.time_mask(self.eviction, lfu_bits=16)
        index, sketch, *results = key_ops.insert(
            self._index, old, flat, self.eviction is not None, time_mask, self.min_count
        )
        new = index._asdict() | dict(zip(names, sketch, strict=True))
        results[0] = jnp.maximum(results[0], -1)
        results = [shaped_as(keys, x) for x in results[: 2 + return_evicted]]
        return dataclasses.replace(self, **new), *results

    def find(self, keys: Keys) -> jax.Array:
        """Returns each key's row, or -1. This does not protect a key from eviction."""
        flat = flat_keys(keys, "Vocabulary.find")
        rows = shaped_as(keys, key_ops.find(self._index, flat))
        return earlier_reads.noted(self.slots, rows)

    def keys_at(self, rows: IdsLike) -> jax.Array:
        """Returns each row's key, or padding. `from_keys` turns keys into integers."""
        rows = ids_lib.as_integers(rows, "Vocabulary.keys_at: rows")
        rows = ids_lib.checked(rows, self.capacity)
        flat = shards.replicate_leading(rows, rows.ndim).ravel()
        words = ops.gather(self._index.slots, flat)
        keys = keys_lib.with_flags(words, (flat >= 0) & (flat < self.size))
        keys = keys.reshape(*rows.shape, keys_lib.WORDS)
        return earlier_reads.noted(self.slots, keys)

    def grow(self, capacity: int) -> Self:
        """Returns a copy with more rows. Keys keep their rows, so `resize` the table.

        Keys that have not yet reached `min_count` are counted from zero again.
        """
        check_count("Vocabulary: capacity", capacity, self.capacity, ids_lib.MAX_ROWS)
        empty = self.create(capacity, self.eviction, self.min_count)
        index = key_index.grown(self._index, capacity)
        return dataclasses.replace(empty, **index._asdict())

    @property
    def _index(self) -> Index:
        index = Index(*map(jnp.asarray, (self.slots, self.heads, self.counters)))
        check_replicated(*index)
        return index

    def __repr__(self) -> str:
        shape = getattr(self.heads, "shape", None) or ["?"]
        return f"Vocabulary({shape[-1]}, {self.eviction!r}, min_count={self.min_count})"


jax.export.register_pytree_node_serialization(
    Vocabulary,
    serialized_name="sparse_optax.Vocabulary",
    serialize_auxdata=lambda policy: json.dumps(policy).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def check_policy(where: str, eviction: object, min_count: int) -> None:
    check_count(f"{where}: min_count", min_count, 1, admission.MAX_COUNT)
    if eviction not in ("lru", "lfu", None):
        raise ValueError(
            f"{where}: eviction is {eviction!r}. Use 'lru', 'lfu' or None."
        )


def check_replicated(*arrays: jax.Array) -> None:
    if any(any(jax.typeof(x).sharding.spec) for x in arrays):
        raise ValueError(
            "This Vocabulary is split between devices. Replicate it, with jax.P(); "
            "its table may still be split."
        )


def after_reads(keys: jax.Array, slots: jax.Array) -> jax.Array:
    """Multiplies `keys` by a 1 that depends on earlier reads of `slots`.

    An insert then runs after those reads, so XLA can write `slots` in place.
    """
    return keys * earlier_reads.awaited_by(jnp.int32(1), slots).astype(keys.dtype)


def flat_keys(keys: Keys, where: str) -> jax.Array:
    keys = jnp.asarray(keys_lib.checked(keys, where))
    return shards.replicate_leading(keys, keys.ndim).reshape(-1, keys_lib.WORDS)


def shaped_as(keys: Keys, flat: jax.Array) -> jax.Array:
    result = flat.reshape(keys.shape[:-1] + flat.shape[1:])
    sharding = jax.typeof(keys).sharding
    if not any(spec := sharding.spec[: keys.ndim - 1]):
        return result
    return jax.reshard(result, sharding.update(spec=jax.P(*spec)))
