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
from sparse_optax._src.keys.loops import Loops

_NEXT, _SCORE = 2, 3
_GROUP_SIZE = 16
# "lfu" eviction caps a key's count of inserts at this value, so that keys which were
# once frequent cannot keep new keys out for long.
_FREQUENT = 4
# A GPU follows this many links of each hash chain before the host checks for the end.
# In a full vocabulary, that is enough for 99% of batches of 65,536 keys.
_LONGEST_USUAL_CHAIN = 10
# This bit of a link marks a row that is losing its key. In a keyed table, it stays set
# for as long as the row has none.
_LEAVING = np.uint32(2**31)
VACANT = np.array([0, 0, _LEAVING, 0], np.uint32)


class Index(NamedTuple):
    """A hash table. `counters` is (rows in use, batches seen, eviction position)."""

    slots: jax.Array
    heads: jax.Array
    counters: jax.Array

    @classmethod
    def empty(cls, capacity: int) -> "Index":
        return cls(*(jnp.zeros(x, jnp.uint32) for x in ((capacity, 4), capacity, 3)))


class Placing(NamedTuple):
    """Limits on the rows that new keys get. None means no limit.

    Attributes:
        free: The rows in the order of their use, in place of 0, 1, 2 and so on.
        pinned: Marks the rows whose keys must not be evicted.
    """

    free: jax.Array | None = None
    pinned: jax.Array | None = None


def time_mask(eviction: str | None, lfu_bits: int) -> np.uint32:
    return np.uint32(2 ** (lfu_bits if eviction == "lfu" else 32) - 1)


def ages(slots: jax.Array, clock: jax.Array, time_mask: np.uint32) -> jax.Array:
    return (clock - slots[:, _SCORE]) & time_mask


def has_key(slots: jax.Array) -> jax.Array:
    """Marks the slots that hold a key, if all were `VACANT` at the start."""
    return slots[:, _NEXT] < _LEAVING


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


def find(
    slots: jax.Array, heads: jax.Array, keys: jax.Array, loops: Loops
) -> jax.Array:
    def follow(_: None, walk: tuple) -> tuple:
        at, rows = walk
        slot = _get(slots, at)
        is_found = (at >= 0) & (slot[:, :2] == keys[:, :2]).all(1)
        following = jnp.where(is_found, -1, _row(slot[:, _NEXT]))
        return None, (following, jnp.where(is_found, at, rows))

    places = jnp.where(keys_lib.is_key(keys), keys_lib.hashed(keys, len(heads)), -1)
    start = _row(_get(heads, places)), places * 0 - 1
    _, (_, rows) = loops.run(_is_walking, follow, None, start, _LONGEST_USUAL_CHAIN)
    return rows


def _is_walking(walk: tuple) -> jax.Array:
    return walk[0].max() >= 0


def _firsts_and_counts(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns, for each of `keys`, its first position and its number of occurrences."""
    positions = jnp.arange(len(keys), dtype=jnp.int32)
    order, starts, ends = _runs(keys_lib.is_key(keys), keys[:, 0], keys[:, 1])
    start = jax.lax.cummax(jnp.where(starts, positions, 0))
    end = jax.lax.cummin(jnp.where(ends, positions, len(keys)), reverse=True)
    as_listed = lambda x: _set(jnp.zeros_like(x), order, x)
    return as_listed(order[start]), as_listed(end - start + 1)


def insert(
    index: Index,
    keys: jax.Array,
    placing: Placing,
    loops: Loops,
    evicts: bool,
    time_mask: np.uint32,
) -> tuple[Index, jax.Array, jax.Array, jax.Array]:
    """Inserts `keys`, and returns `(index, rows, fresh, evicted)`.

    `fresh` has each newly assigned row (else -1), and `evicted` that row's old key.
    """
    slots, heads, (used, clock, hand) = index
    used, clock = used.astype(jnp.int32), clock + 1
    positions = jnp.arange(len(keys), dtype=jnp.int32)
    firsts, counts = _firsts_and_counts(keys)
    is_first = keys_lib.is_key(keys) & (firsts == positions)

    def touched(scores: jax.Array) -> jax.Array:
        if (bits := time_mask.bit_count()) == 32:
            return scores * 0 + clock
        seen = jnp.minimum(
            (scores >> bits) + counts.astype(jnp.uint32), ~time_mask >> bits
        )
        return seen << bits | clock & time_mask

    known = find(slots, heads, jnp.where(is_first[:, None], keys, 0), loops)
    slots = _set(slots, loops.due(known), touched(_get(slots, known, _SCORE)), _SCORE)

    is_new = is_first & (known < 0)
    ranks, wanted = jnp.cumsum(is_new, dtype=jnp.int32) - 1, is_new.sum(dtype=jnp.int32)
    free = jnp.minimum(len(heads) - used, wanted)
    places = jnp.where(positions < free, used + positions, -1)
    if placing.free is not None:
        places = jnp.where(
            places >= 0, _get(placing.free, places).astype(jnp.int32), -1
        )
    if evicts:
        slots = _set(slots, loops.due(places), clock & time_mask, _SCORE)
        start = _Search(places, free, hand, hand, jnp.zeros_like(free))
        slots, found = _stalest(
            slots, start, wanted, clock, time_mask, placing.pinned, loops
        )
        places, hand = found.places, found.hand
    fresh = jnp.where(is_new, _get(places, ranks), -1)

    evicted = jnp.zeros_like(keys)
    if evicts:
        leaving = jnp.where(ranks >= free, fresh, -1)
        slots, heads, evicted = _unlinked(slots, heads, leaving, loops)
    scores = touched(jnp.zeros_like(keys[:, 0]))
    slots, heads = _linked(slots, heads, loops.due(fresh), keys, scores)
    counters = jnp.stack([(used + free).astype(jnp.uint32), clock, hand])
    rows = jnp.maximum(known, fresh)[firsts]
    return Index(slots, heads, counters), rows, fresh, evicted


class _Search(NamedTuple):
    """A search for rows to give to new keys.

    Attributes:
        places: The rows that are taken so far, padded with -1.
        count: How many rows are taken so far.
        hand: The next group of rows after the last in which a row was evicted.
        cursor: The next group of rows to look at.
        idle: How many consecutive groups had no row to evict.
    """

    places: jax.Array
    count: jax.Array  # type: ignore[assignment]
    hand: jax.Array
    cursor: jax.Array
    idle: jax.Array


def _staleness(scores: jax.Array, clock: jax.Array, time_mask: np.uint32) -> jax.Array:
    """Returns each key's age in batches. For "lfu", that is scaled by `1 / uses**2`.

    The result is 0 only for the keys of this batch. Even a much used key goes stale as
    its age grows, so the counts of uses never need to be lowered.
    """
    ages = (clock - scores) & time_mask
    if (bits := time_mask.bit_count()) == 32:
        return ages
    return (ages << 32 - bits) // jnp.clip(scores >> bits, 1, _FREQUENT) ** 2


def _stalest(
    slots: jax.Array,
    start: _Search,
    wanted: jax.Array,
    clock: jax.Array,
    time_mask: np.uint32,
    pinned: jax.Array | None,
    loops: Loops,
) -> tuple[jax.Array, _Search]:
    """Picks stale rows to evict, until `wanted` new keys have a row or none is left."""
    capacity = len(slots)
    groups = -(-capacity // _GROUP_SIZE)
    # Visit at most half the groups per iteration, so no array is as long as the table.
    steps = jnp.arange(min(len(start.places), -(-groups // 2)), dtype=jnp.uint32)

    def visit(slots: jax.Array, search: _Search) -> tuple[jax.Array, _Search]:
        group = (search.cursor + steps) % groups
        # Group g is rows g, g + groups, ..., since adjacent rows have similar ages.
        strides = groups * jnp.arange(_GROUP_SIZE, dtype=jnp.uint32)
        members = group[:, None] + strides[None]
        scores = _get(slots, members, _SCORE)
        stale = jnp.where(members < capacity, _staleness(scores, clock, time_mask), 0)
        stale = stale if pinned is None else jnp.where(_get(pinned, members), 0, stale)
        ranks = search.count + jnp.cumsum(stale.any(1), dtype=jnp.int32) - 1
        gives = stale.any(1) & (ranks < wanted)
        best = group.astype(jnp.int32) + groups * stale.argmax(1).astype(jnp.int32)
        rows = jnp.where(gives, best, -1)
        past = search.cursor + jnp.where(gives, steps + 1, 0).max()
        return _set(slots, loops.due(rows), clock & time_mask, _SCORE), _Search(
            _set(search.places, jnp.where(gives, ranks, -1), rows),
            search.count + gives.sum(dtype=jnp.int32),
            jnp.where(gives.any(), past % groups, search.hand),
            (search.cursor + len(steps)) % groups,
            jnp.where(gives.any(), 0, search.idle + len(steps)),
        )

    goes_on = lambda search: (search.count < wanted) & (search.idle < groups)
    return loops.run(goes_on, visit, slots, start, 2)


def _unlinked(
    slots: jax.Array, heads: jax.Array, rows: jax.Array, loops: Loops
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Removes `rows` from their hash chains. Returns slots, heads and the old keys."""
    slots = _set(slots, loops.due(rows), _get(slots, rows, _NEXT) | _LEAVING, _NEXT)

    # Walk each evicted row's chain, to find its nearest neighbours that stay. `before`
    # is the row of the previous one (-1 if none), and `after` the link to the next.
    def follow(_: None, walk: tuple) -> tuple:
        at, before, after, is_past, keys = walk
        slot = _get(slots, at)
        stays, link = slot[:, _NEXT] < _LEAVING, slot[:, _NEXT] & ~_LEAVING
        is_own, has_ended = (at >= 0) & (at == rows), (at < 0) | (is_past & stays)
        return None, (
            jnp.where(has_ended, -1, _row(link)),
            jnp.where(stays & ~has_ended, at, before),
            jnp.where(has_ended, after, link),
            is_past | is_own,
            jnp.where(is_own[:, None], keys_lib.with_flags(slot, is_own), keys),
        )

    chain = lambda keys: jnp.where(rows >= 0, keys_lib.hashed(keys, len(heads)), -1)
    first = _get(heads, chain(_get(slots, rows)))
    no_keys = jnp.zeros_like(rows, jnp.uint32, shape=(len(rows), keys_lib.WORDS))
    start = _row(first), _row(first * 0), first, first < 0, no_keys
    _, walk = loops.run(_is_walking, follow, None, start, _LONGEST_USUAL_CHAIN)
    _, before, after, _, keys = walk
    # Evicted neighbours in a chain share `before` and `after`. So `_set` may write one
    # link twice, which is safe because both writes have the same value.
    slots = _set(slots, loops.due(before), after, _NEXT)
    heads = _set(heads, loops.due(jnp.where(before < 0, chain(keys), -1)), after)
    return slots, heads, keys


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
    # Recompute `chains` from the new `slots`, so that the write of `heads` depends on
    # the read of `heads` above. Otherwise XLA would copy `heads`.
    chains = keys_lib.hashed(_get(slots, rows), len(heads))
    return slots, _set(heads, jnp.where(ends & (rows >= 0), chains, -1), links)


@jax.jit
def removed(
    slots: jax.Array, heads: jax.Array, rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes the keys out of the distinct `rows`, and leaves no trace of them."""
    slots, heads, _ = _unlinked(slots, heads, rows, Loops())
    return _set(slots, rows, jnp.asarray(VACANT)), heads


@jax.jit
def relinked(slots: jax.Array, empty: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Puts the keys of `slots` in the same rows of `empty`. Returns slots and heads."""
    rows = jnp.where(has_key(slots), jnp.arange(len(slots), dtype=jnp.int32), -1)
    return _linked(empty, jnp.zeros_like(empty[:, 0]), rows, slots, slots[:, _SCORE])


@jax.jit(static_argnums=1)
def grown(index: Index, capacity: int) -> Index:
    """Returns an index of `capacity` rows, in which every key keeps its row."""
    old, (slots, heads, _) = index.slots, Index.empty(capacity)
    rows = jnp.arange(len(old), dtype=jnp.int32)
    rows = jnp.where(rows < index.counters[0].astype(jnp.int32), rows, -1)
    return Index(*_linked(slots, heads, rows, old, old[:, _SCORE]), index.counters)
