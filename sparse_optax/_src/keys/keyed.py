"""`Keyed`, which asks for a table that is read by raw key, and that table's keys."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import IdsLike
from sparse_optax._src.keys import admission, key_index, key_ops, vocabulary
from sparse_optax._src.keys import keys as keys_lib
from sparse_optax._src.keys.key_index import Index, Placing
from sparse_optax._src.keys.keys import Keys
from sparse_optax._src.rows import earlier_reads, ops, order, shards

# The order of the totals is part of the saved format.
_TOTALS = "admitted", "evicted", "removed", "waiting", "refused"
# Arithmetic that would corrupt keys, such as an average, also changes this number.
_SEAL = np.uint32(0xF00DFACF)
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # as a fraction of 2**32


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Marks a table that is read by raw key, in `keyed=` of `TrainState.create`.

    Attributes:
        init: Makes the row of a new key, such as `jax.nn.initializers.normal(0.01)`.
            Its random key depends only on the raw key and the table's name.
        eviction: Which key loses its row once all are in use: "lru", "lfu" or None.
            See `Vocabulary.create`. Idle times are counted in steps.
        min_count: A key gets a row once it has been inserted about this often.

    Examples:
        >>> keyed = so.Keyed(jax.nn.initializers.ones)
        >>> table, tx = jnp.zeros((4, 2)), optax.sgd(0.1)
        >>> state = so.TrainState.create(params=table, tx=tx, keyed=keyed)
        >>> state, _ = state.insert(so.as_keys(["Alien"]))
        >>> state.params[state.find(so.as_keys(["Alien", "Heat"]))].tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """

    init: Callable[..., jax.Array]
    eviction: Literal["lru", "lfu"] | None = "lru"
    min_count: int = 1

    def __post_init__(self) -> None:
        if not callable(self.init):
            raise TypeError(
                f"Keyed: init is {self.init!r:.60}. Give a function of (key, shape, "
                "dtype), such as jax.nn.initializers.normal(0.01)."
            )
        vocabulary.check_policy("Keyed", self.eviction, self.min_count)


class KeyedVocabulary(NamedTuple):
    """The keys of one keyed table, as found in `state.vocabularies`.

    It is a pytree of plain arrays, 24 bytes a row, and serves without its state.

    Attributes:
        by_policy: The arrays, under a name made of `eviction` and `min_count`, so that
            a checkpoint with another policy does not fit.

    Examples:
        >>> keyed = so.Keyed(jax.nn.initializers.ones)
        >>> table, tx = jnp.zeros((4, 2)), optax.sgd(0.1)
        >>> state = so.TrainState.create(params=table, tx=tx, keyed=keyed)
        >>> state, rows = state.insert(so.as_keys([2**40]))
        >>> so.from_keys(state.vocabularies.keys_at(rows)).tolist()
        [1099511627776]
        >>> state.vocabularies.has_key.tolist()
        [True, False, False, False]
    """

    by_policy: dict[str, dict[str, jax.Array]]

    def find(self, keys: Keys) -> jax.Array:
        """Returns each key's row: the last row if it has none, and -1 for padding."""
        stored, flat = Stored.of(self), vocabulary.flat_keys(keys, "find")
        return stored.rows_for(keys, stored.find(flat))

    def keys_at(self, rows: IdsLike) -> jax.Array:
        """Returns each row's key, or padding. `from_keys` turns keys into integers."""
        slots = Stored.of(self).slots
        rows = ids_lib.checked(
            ids_lib.as_integers(rows, "keys_at: rows"), len(slots) + 1
        )
        flat = shards.replicate_leading(rows, rows.ndim).ravel()
        flat = jnp.where(flat < len(slots), flat, -1)
        words = ops.gather(slots, flat)
        keys = keys_lib.with_flags(words, (flat >= 0) & key_index.has_key(words))
        return earlier_reads.noted(slots, keys.reshape(*rows.shape, keys_lib.WORDS))

    @property
    def has_key(self) -> jax.Array:
        """For each row of the table, whether a key has it."""
        return jnp.pad(key_index.has_key(Stored.of(self).slots), (0, 1))


def _turns(rows: Any) -> Any:
    """Returns a sort key above 0 for each row. The lowest free row is used first.

    The rows with the lowest keys lie evenly over the table, and so over the shards
    of any mesh. An order that depended on the mesh could not resume on another.
    """
    return rows * _GOLDEN_RATIO | 1


def check_intact(own: KeyedVocabulary) -> None:
    (seal,) = (jnp.asarray(arrays["seal"]) for arrays in own.by_policy.values())
    is_traced = jax_internals.is_traced(seal)
    if seal.dtype != np.uint32 or not (is_traced or np.all(np.asarray(seal) == _SEAL)):
        raise ValueError(
            "The keys of a keyed table have been computed on, as by an average of "
            "states. Map over `state.params` alone, and `replace` them."
        )


def counts_of(own: KeyedVocabulary) -> dict[str, jax.Array]:
    check_intact(own)
    (arrays,) = own.by_policy.values()
    totals = dict(
        zip(_TOTALS, jnp.unstack(jnp.asarray(arrays["totals"]), axis=-1), strict=True)
    )
    return (
        dict(size=totals["admitted"] - totals["evicted"] - totals["removed"]) | totals
    )


@dataclasses.dataclass(frozen=True)
class Stored:
    """The contents of a `KeyedVocabulary`, and the operations that change them.

    Slot `i` belongs to row `i` of the table, and the table's last row has no slot.

    Attributes:
        slots: With `heads` and `counters`, an `Index`. Its clock counts steps.
        free: From position `counters[0]` on, the free rows, in the order of their use.
        totals: A running count for each of `_TOTALS`.
        seal: Always `_SEAL`.
        step: The `TrainState.step` that the clock was last set for, as uint32.
        frozen: The table's frozen rows, or None. Their mask in the optimizer's state
            may be sharded, and each step would then gather it.
        sightings: With `sightings_hand`, the sketch of `admission.py`, or None.
    """

    eviction: str | None
    min_count: int
    slots: jax.Array
    heads: jax.Array
    counters: jax.Array
    free: jax.Array
    totals: jax.Array
    seal: jax.Array
    step: jax.Array
    sightings: Any = None
    sightings_hand: Any = None
    frozen: Any = None

    @classmethod
    def empty(cls, keyed: Keyed, table: jax.Array) -> Self:
        # Use NumPy if possible, since JAX would compile for each length of table.
        xp: Any = jnp if jax_internals.is_traced(table) else np
        capacity, words = len(table) - 1, functools.partial(xp.zeros, dtype=np.uint32)
        slots = xp.tile(key_index.VACANT, (capacity, 1))
        free = xp.argsort(_turns(xp.arange(capacity, dtype=np.uint32)), stable=True)
        index = slots, words(capacity), words(3), free.astype(np.uint32)
        arrays = map(jnp.asarray, (*index, words(len(_TOTALS)), _SEAL, np.uint32(0)))
        sketch = admission.empty(capacity) if keyed.min_count > 1 else ()
        return cls(keyed.eviction, int(keyed.min_count), *arrays, *sketch)

    @classmethod
    def of(cls, own: KeyedVocabulary) -> Self:
        ((policy, arrays),) = own.by_policy.items()
        eviction, min_count = re.findall(r"eviction_(\w+)_min_count_(\d+)", policy)[0]
        check_intact(own)
        arrays = jax.tree.map(jnp.asarray, arrays)
        vocabulary.check_replicated(arrays["slots"], arrays["heads"])
        return cls(None if eviction == "None" else eviction, int(min_count), **arrays)

    def packed(self) -> KeyedVocabulary:
        arrays = {k: x for k, x in vars(self).items() if isinstance(x, jax.Array)}
        policy = f"eviction_{self.eviction}_min_count_{self.min_count}"
        return KeyedVocabulary({policy: arrays})

    @property
    def time_mask(self) -> np.uint32:
        return key_index.time_mask(self.eviction, lfu_bits=28)

    @property
    def _index(self) -> Index:
        return Index(self.slots, self.heads, self.counters)

    def _counting(self, **marks: jax.Array) -> Self:
        none = jnp.zeros_like(next(iter(marks.values())))
        each = jnp.stack([marks.get(name, none) for name in _TOTALS])
        return dataclasses.replace(self, totals=self.totals + each.sum(1, jnp.uint32))

    def _clock_at(self, step: jax.Array) -> jax.Array:
        """Returns the clock at `step`. If `step` was set back, it advances by 1."""
        passed = jnp.where(step >= self.step, step - self.step, 1)
        return self.counters[1] + passed

    def find(self, keys: jax.Array) -> jax.Array:
        return earlier_reads.noted(self.slots, key_ops.find(self._index, keys))

    def rows_for(self, keys: Keys, flat_rows: jax.Array) -> jax.Array:
        """Shapes rows like `keys`, and gives the last row to the keys that have none.

        Padding stays -1. Bags skip that, and indexing wraps it around to the last row.
        """
        rows = vocabulary.shaped_as(keys, flat_rows)
        rows = jnp.where(rows < 0, ids_lib.as_operand(len(self.slots), rows), rows)
        return jnp.where(keys_lib.is_key(jnp.asarray(keys)), rows, -1)

    def inserted(
        self, keys: jax.Array, step: jax.Array
    ) -> tuple[Self, jax.Array, jax.Array]:
        """Returns `(self, rows, fresh)`, as `Vocabulary.insert` does."""
        if not len(keys):
            return self, jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32)
        # An insert adds 1 to the clock. All inserts of a step must get the same time,
        # so that they cannot evict each other's keys.
        counters = self.counters.at[1].set(self._clock_at(step) - 1)
        index, sketch, rows, fresh, evicted = key_ops.insert(
            self._index._replace(counters=counters),
            jax.tree.leaves((self.sightings, self.sightings_hand)),
            vocabulary.after_reads(keys, self.slots),
            self.eviction is not None,
            self.time_mask,
            self.min_count,
            Placing(self.free, self.frozen),
        )
        fields = dict(zip(("sightings", "sightings_hand"), sketch, strict=False))
        new = dataclasses.replace(
            self, step=jnp.copy(step), **index._asdict(), **fields
        )
        new = new._counting(
            admitted=fresh >= 0,
            evicted=keys_lib.is_key(evicted),
            waiting=rows == key_ops.WAITING,
            refused=(rows == -1) & keys_lib.is_key(keys),
        )
        return new, jnp.maximum(rows, -1), fresh

    def _unfrozen(self, marks: jax.Array) -> jax.Array:
        return marks if self.frozen is None else marks & ~self.frozen

    def idle_rows(self, step: jax.Array, steps: Any) -> jax.Array:
        """Marks the rows whose keys were not inserted in the last `steps` steps."""
        ages = key_index.ages(self.slots, self._clock_at(step), self.time_mask)
        is_old = ages > jnp.asarray(steps, jnp.uint32)
        return self._unfrozen(key_index.has_key(self.slots) & is_old)

    def without(self, rows: jax.Array) -> Self:
        """Removes the keys of `rows`, which are distinct. Unfrozen rows become free."""
        rows = earlier_reads.awaited_by(rows, self.slots)
        slots, heads = key_index.removed(self.slots, self.heads, rows)
        is_freed = rows >= 0
        is_freed &= True if self.frozen is None else ~ops.gather(self.frozen, rows)
        used = self.counters[0].astype(jnp.int32)
        places = jnp.where(is_freed, used - jnp.cumsum(is_freed, dtype=jnp.int32), -1)
        free = ops.scatter(self.free, order.after(places, rows), rows)
        counters = self.counters.at[0].subtract(is_freed.sum(dtype=jnp.uint32))
        new = dataclasses.replace(
            self, slots=slots, heads=heads, counters=counters, free=free
        )
        return new._counting(removed=rows >= 0)

    def _reordered(self, frozen: jax.Array | None) -> Self:
        """Lists the free rows afresh, without those that are `frozen`."""
        new = dataclasses.replace(self, frozen=frozen)
        is_free = new._unfrozen(~key_index.has_key(self.slots))
        rows = jnp.arange(len(is_free), dtype=jnp.uint32)
        free = jnp.argsort(jnp.where(is_free, _turns(rows), 0)).astype(jnp.uint32)
        counters = self.counters.at[0].set((~is_free).sum(dtype=jnp.uint32))
        return dataclasses.replace(new, free=free, counters=counters)

    def following(self, frozen: jax.Array | None) -> Self:
        """Reorders the free rows only if other rows are `frozen` than last time."""
        if frozen is None or self.frozen is None:
            return self if frozen is self.frozen else self._reordered(frozen)
        is_same, lists = (frozen == self.frozen).all(), lambda x: (x.free, x.counters)
        if not jax_internals.is_traced(is_same):
            return self if is_same else self._reordered(frozen)
        free, counters = jax.lax.cond(
            is_same, lambda: lists(self), lambda: lists(self._reordered(frozen))
        )
        return dataclasses.replace(self, free=free, counters=counters, frozen=frozen)

    def rebuilt(self, table: jax.Array, frozen: jax.Array | None) -> Self:
        """Makes the chains and the free list anew, for a table that may have grown."""
        added = Stored.empty(Keyed(jnp.zeros, None, self.min_count), table)
        slots, heads = key_index.relinked(self.slots, added.slots)
        new = dataclasses.replace(self, slots=slots, heads=heads)
        if self.sightings is not None and len(self.sightings) != len(added.sightings):
            sketch = dict(
                sightings=added.sightings, sightings_hand=added.sightings_hand
            )
            new = dataclasses.replace(new, **sketch)
        return new._reordered(frozen)


jax.export.register_namedtuple_serialization(
    KeyedVocabulary, serialized_name="sparse_optax.KeyedVocabulary"
)
