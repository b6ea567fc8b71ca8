"""A hash table from keys to rows, in plain JAX. `native/key_index.cc` must match it.

Each row has a slot of four words: two for its key, a link, and a score. Keys with the
same hash form a linked *chain*, which begins in `heads`. A link is the next row plus
one, and 0 ends a chain. So any key can take any row, and keeps it if the table grows.

New keys get the free rows in order. After that, a position called the *hand* cycles
through groups of rows, and evicts the stalest row of each. The `time_mask` bits of a
score hold the batch in which its key was last inserted. Any higher bits count inserts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.keys import keys as keys_lib

_NEXT, _SCORE = 2, 3
_GROUP_SIZE = 16
# A key that was inserted more often than this is no safer from eviction. So keys that
# were once frequent cannot keep new keys out for long.
_FREQUENT = 4
_LEAVING = np.uint32(2**31)  # set in the link of a row that is being evicted


class Index(NamedTuple):
    """`counters` holds the rows in use, the batches seen, and the eviction position."""

    slots: jax.Array
    heads: jax.Array
    counters: jax.Array

    @classmethod
    def empty(cls, capacity: int) -> "Index":
        return cls(*(jnp.zeros(x, jnp.uint32) for x in ((capacity, 4), capacity, 3)))


def _get(array: jax.Array, rows: jax.Array, *word: int) -> jax.Array:
    listed = array.at[rows, *map(np.int32, word)]
    return listed.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _set(array: jax.Array, rows: jax.Array, new: jax.Array, *word: int) -> jax.Array:
    """Writes `new` at `rows`, skipping negative rows. Repeats must get equal values."""
    listed = array.at[rows, *map(np.int32, word)]
    return listed.set(new.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def _row(link: jax.Array) -> jax.Array:
    return link.astype(jnp.int32) - 1


def _runs(*columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the sort order, and masks of where runs of equal values start and end."""
    positions = jnp.arange(len(columns[0]), dtype=jnp.int32)
    *columns, order = jax.lax.sort((*columns, positions), num_keys=len(columns))  # type: ignore[assignment]
    starts = jnp.any(jnp.stack([x != jnp.roll(x, 1) for x in columns]), 0)
    starts |= positions == 0
    return order, starts, jnp.roll(starts, -1)


def find(slots: jax.Array, heads: jax.Array, keys: jax.Array) -> jax.Array:
    def follow(carry: tuple) -> tuple:
        at, rows = carry
        slot = _get(slots, at)
        is_found = (at >= 0) & (slot[:, :2] == keys[:, :2]).all(1)
        following = jnp.where(is_found, -1, _row(slot[:, _NEXT]))
        return following, jnp.where(is_found, at, rows)

    places = jnp.where(keys_lib.is_key(keys), keys_lib.hashed(keys, len(heads)), -1)
    start = _row(_get(heads, places)), places * 0 - 1
    return jax.lax.while_loop(lambda carry: carry[0].max() >= 0, follow, start)[1]


def _firsts_and_counts(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns, for each of `keys`, its first position and its number of occurrences."""
    positions = jnp.arange(len(keys), dtype=jnp.int32)
    order, starts, ends = _runs(keys_lib.is_key(keys), keys[:, 0], keys[:, 1])
    start = jax.lax.cummax(jnp.where(starts, positions, 0))
    end = jax.lax.cummin(jnp.where(ends, positions, len(keys)), reverse=True)
    as_listed = lambda x: _set(jnp.zeros_like(x), order, x)
    return as_listed(order[start]), as_listed(end - start + 1)


def insert(
    index: Index, keys: jax.Array, evicts: bool, time_mask: np.uint32
) -> tuple[Index, jax.Array, jax.Array, jax.Array]:
    """Inserts `keys`, and returns the new index and three results for each key.

    They are its row, the same row if newly assigned (else -1), and the key it evicted.
    """
    slots, heads, (used, clock, hand) = index
    used, clock = used.astype(jnp.int32), clock + 1
    positions = jnp.arange(len(keys), dtype=jnp.int32)
    firsts, counts = _firsts_and_counts(keys)
    is_first = keys_lib.is_key(keys) & (firsts == positions)

    def touched(scores: jax.Array) -> jax.Array:
        if not (most := ~time_mask >> 16):
            return scores * 0 + clock
        seen = jnp.minimum((scores >> 16) + counts.astype(jnp.uint32), most)
        return seen << 16 | clock & time_mask

    known = find(slots, heads, jnp.where(is_first[:, None], keys, 0))
    slots = _set(slots, known, touched(_get(slots, known, _SCORE)), _SCORE)

    is_new = is_first & (known < 0)
    ranks, wanted = jnp.cumsum(is_new, dtype=jnp.int32) - 1, is_new.sum(dtype=jnp.int32)
    free = jnp.minimum(len(heads) - used, wanted)
    places = jnp.where(positions < free, used + positions, -1)
    if evicts:
        slots = _set(slots, places, clock & time_mask, _SCORE)
        start = _Search(slots, places, free, hand, hand, jnp.zeros_like(free))
        slots, places, _, hand, *_ = _stalest(start, wanted, clock, time_mask)
    fresh = jnp.where(is_new, _get(places, ranks), -1)

    evicted = jnp.zeros_like(keys)
    if evicts:
        leaving = jnp.where(ranks >= free, fresh, -1)
        slots, heads, evicted = _unlinked(slots, heads, leaving)
    scores = touched(jnp.zeros_like(keys[:, 0]))
    slots, heads = _linked(slots, heads, fresh, keys, scores)
    counters = jnp.stack([(used + free).astype(jnp.uint32), clock, hand])
    rows = jnp.maximum(known, fresh)[firsts]
    return Index(slots, heads, counters), rows, fresh, evicted


class _Search(NamedTuple):
    """A search for rows to give to new keys.

    Attributes:
        places: The rows that are taken so far, padded with -1.
        count: How many rows are taken so far.
        hand: The group after the last one that gave a row.
        cursor: The next group to look at.
        idle: How many consecutive groups had no row to give.
    """

    slots: jax.Array
    places: jax.Array
    count: jax.Array  # type: ignore[assignment]
    hand: jax.Array
    cursor: jax.Array
    idle: jax.Array


def _staleness(scores: jax.Array, clock: jax.Array, time_mask: np.uint32) -> jax.Array:
    """Returns each key's age in batches, divided for "lfu" by its use count squared.

    The result is 0 only for the keys of this batch. Only ratios of ages matter, so old
    counts lose weight at any batch size, and never need to be lowered.
    """
    ages = (clock - scores) & time_mask
    if not ~time_mask:
        return ages
    return (ages << 16) // jnp.clip(scores >> 16, 1, _FREQUENT) ** 2


def _stalest(
    start: _Search, wanted: jax.Array, clock: jax.Array, time_mask: np.uint32
) -> _Search:
    """Picks stale rows to evict, until `wanted` rows are taken or none is left."""
    capacity = len(start.slots)
    groups = -(-capacity // _GROUP_SIZE)
    steps = jnp.arange(min(len(start.places), groups), dtype=jnp.uint32)

    def visit(search: _Search) -> _Search:
        group = (search.cursor + steps) % groups
        # A group is spread over the table, since adjacent rows have similar ages.
        strides = groups * jnp.arange(_GROUP_SIZE, dtype=jnp.uint32)
        members = group[:, None] + strides[None]
        scores = _get(search.slots, members, _SCORE)
        stale = jnp.where(members < capacity, _staleness(scores, clock, time_mask), 0)
        ranks = search.count + jnp.cumsum(stale.any(1), dtype=jnp.int32) - 1
        gives = stale.any(1) & (ranks < wanted)
        best = group.astype(jnp.int32) + groups * stale.argmax(1).astype(jnp.int32)
        rows = jnp.where(gives, best, -1)
        past = search.cursor + jnp.where(gives, steps + 1, 0).max()
        return _Search(
            _set(search.slots, rows, clock & time_mask, _SCORE),
            _set(search.places, jnp.where(gives, ranks, -1), rows),
            search.count + gives.sum(dtype=jnp.int32),
            jnp.where(gives.any(), past % groups, search.hand),
            (search.cursor + len(steps)) % groups,
            jnp.where(gives.any(), 0, search.idle + len(steps)),
        )

    goes_on = lambda search: (search.count < wanted) & (search.idle < groups)
    return jax.lax.while_loop(goes_on, visit, start)


def _unlinked(
    slots: jax.Array, heads: jax.Array, rows: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Removes `rows` from their hash chains. Returns slots, heads and the old keys."""
    slots = _set(slots, rows, _get(slots, rows, _NEXT) | _LEAVING, _NEXT)

    # Rows that leave the same chain walk it together, and write equal links. The keys
    # are read inside the loop, or XLA would read them later, from a copy of the slots.
    def follow(carry: tuple) -> tuple:
        slots, heads, _, before, at = carry
        link = _get(slots, at, _NEXT)
        is_leaving, link = link >= _LEAVING, link & ~_LEAVING
        slots = _set(slots, jnp.where(is_leaving, before, -1), link, _NEXT)
        keys = keys_lib.with_flags(_get(slots, rows), rows >= 0)
        heads = _set(heads, jnp.where(is_leaving & (before < 0), chain(keys), -1), link)
        return slots, heads, keys, jnp.where(is_leaving, before, at), _row(link)

    chain = lambda keys: keys_lib.hashed(keys, len(heads))
    at = _row(_get(heads, jnp.where(rows >= 0, chain(_get(slots, rows)), -1)))
    no_keys = jnp.zeros_like(rows, jnp.uint32, shape=(len(rows), keys_lib.WORDS))
    start = slots, heads, no_keys, at * 0 - 1, at
    return jax.lax.while_loop(lambda carry: carry[-1].max() >= 0, follow, start)[:3]


def _linked(
    slots: jax.Array,
    heads: jax.Array,
    rows: jax.Array,
    keys: jax.Array,
    scores: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Stores `keys` in `rows`, and links each row at the front of its hash chain."""
    chains = jnp.where(rows >= 0, keys_lib.hashed(keys, len(heads)), -1)
    order, starts, ends = _runs(chains)
    chains, rows, keys, scores = (x[order] for x in (chains, rows, keys, scores))
    links = (rows + 1).astype(jnp.uint32)
    following = jnp.where(starts, _get(heads, chains), jnp.roll(links, 1))
    slots = _set(slots, rows, jnp.stack([keys[:, 0], keys[:, 1], following, scores], 1))
    # Hashing the keys from the new slots orders the write of `heads` after its read
    # above, so that XLA does not copy it.
    chains = keys_lib.hashed(_get(slots, rows), len(heads))
    return slots, _set(heads, jnp.where(ends & (rows >= 0), chains, -1), links)


@jax.jit(static_argnums=1)
def grown(index: Index, capacity: int) -> Index:
    """Returns an index of `capacity` rows, in which every key keeps its row."""
    old, (slots, heads, _) = index.slots, Index.empty(capacity)
    rows = jnp.arange(len(old), dtype=jnp.int32)
    rows = jnp.where(rows < index.counters[0].astype(jnp.int32), rows, -1)
    return Index(*_linked(slots, heads, rows, old, old[:, _SCORE]), index.counters)
