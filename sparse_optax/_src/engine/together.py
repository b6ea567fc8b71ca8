"""Sharing work between gradients: one sort for their repeats, and their collectives.

On an accelerator each kernel launch takes time, and most of a step's kernels just sum
repeats. So gradients with the same row shape and dtype are concatenated first.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals
from sparse_optax._src.engine import leaf_math
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.rows import joint, ops, shards
from sparse_optax._src.rows.arrays import Arrays, Grouping
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.sparse import entries, joining
from sparse_optax._src.sparse.entries import Entries

# A GPU kernel takes three arrays per table, and all its arguments must fit in 4 KB.
_MOST_TABLES = 128
_Tree = TypeVar("_Tree")


def with_sums(grads: Iterable[Gradient]) -> list[Gradient]:
    """Sorts the ids of similar gradients together, and caches each one's result.

    The result goes in `known.grouping` (the sorted ids) for our GPU kernels, which sum
    repeats as they step, and in `known.summed` (the summed rows) for XLA's kernels.
    """
    grads, backend = list(grads), choice.backend()
    if not choice.expects_accelerator(backend):
        return grads
    share: Callable[[Sequence[Entries]], Iterator]
    fact, kind_of, share, fewest = "summed", _row_type, _sums, 2
    if backend == "ptx":  # one sort serves a table's norm and step, so 1 is enough
        fact, kind_of, share, fewest = "grouping", _layout, _groupings, 1
    sparse = {i: grad for i, grad in enumerate(grads) if isinstance(grad, Entries)}
    for group in _groups(sparse, kind_of):
        results = share([sparse[i] for i in group]) if len(group) >= fewest else ()
        for i, result in zip(group, results, strict=False):
            facts: dict[str, Any] = {fact: result}
            known = dataclasses.replace(sparse[i].known, **facts)
            grads[i] = dataclasses.replace(sparse[i], known=known)
    return grads


def on_a_mesh(fn: Callable[[], _Tree], grads: Iterable[Gradient]) -> _Tree:
    """Returns `fn()`. If several `grads` are on a mesh, their rows travel together."""
    values = [grad.values for grad in grads if isinstance(grad, Entries)]
    return joining.together(fn) if len(values) > 1 and joint.may_join(values) else fn()


def coalesced(flat: Leaves, *, unless_split: bool = False) -> Leaves:
    """Sums repeats. `unless_split` spares the leaves that a mesh would then gather."""
    is_spared = [unless_split and leaf_math.is_split(grad) for grad in flat.grads]
    pairs = list(zip(flat.grads, is_spared, strict=True))
    summed = map(leaf_math.coalesced, with_sums(x for x, spared in pairs if not spared))
    return flat.with_grads(x if spared else next(summed) for x, spared in pairs)


def _row_type(grad: Entries) -> Hashable:
    ids, values = jax.typeof(grad.ids), jax.typeof(grad.values)
    places = [(x.sharding, x.manual_axis_type) for x in (ids, values)]
    return values.shape[1:], values.dtype, *places


def _as_operands(grad: Entries) -> Arrays:
    return Arrays(ids=grad.ids).with_values(grad.without_idle[0])


def _layout(grad: Entries) -> Hashable:
    """Returns what gradients must share for one kernel to read them all, or None."""
    own, num_given = _as_operands(grad), grad.ids.size - grad.without_idle[1]
    if (mesh := shards.mesh_of(own.ids, own.values)).size > 1 or mesh.manual_axes:
        return None  # each shard sorts its own ids
    ids_per_bag = num_given // len(own.values) if own.bags is None else None
    return own.values.shape[1:], own.values.dtype, ids_per_bag, own.weights is None


def _groups(
    grads: dict[int, Entries], kind_of: Callable[[Entries], Hashable]
) -> Iterator[list[int]]:
    """Groups the keys of `grads` by `kind_of`, and splits groups too large to sort."""
    alike = collections.defaultdict(list)
    for i, grad in grads.items():
        is_fixed = all(isinstance(size, int) and size for size in grad.values.shape)
        is_done = grad.known.unique or grad.known.summed or grad.known.grouping
        if is_done or grad.may_stay_split:  # if split, each owner sums its own ids
            continue
        if is_fixed and jax_internals.is_traced(grad.values):
            alike[kind_of(grad)].append(i)
    alike.pop(None, None)
    for members in alike.values():
        group: list[int] = []
        free = ids_lib.MAX_ROWS
        for i in members:
            if (needed := grads[i].num_rows + 1) > free or len(group) == _MOST_TABLES:
                yield group
                group, free = [], ids_lib.MAX_ROWS
            group.append(i)
            free -= needed
        yield group


def _joined_ids(grads: Sequence[Entries]) -> tuple[jax.Array, list[int]]:
    """Renumbers all ids as if the tables were stacked. Also returns their offsets."""
    if len(grads) == 1:
        return grads[0].ids, [0]
    # Give each table an extra row for its id -1, so that padding sorts with its table.
    firsts = list(itertools.accumulate((x.num_rows + 1 for x in grads[:-1]), initial=1))
    whole = (shards.whole_on_auto_axes(grad.ids) for grad in grads)
    shifted = (ids + first for ids, first in zip(whole, firsts, strict=True))
    return jnp.concatenate(list(shifted)), firsts


def _groupings(grads: Sequence[Entries]) -> Iterator[Grouping]:
    num_idle = [grad.without_idle[1] for grad in grads]
    joined = ops.group(_joined_ids(grads)[0], list(map(_as_operands, grads)), num_idle)
    for start in itertools.accumulate((x.ids.size for x in grads[:-1]), initial=0):
        yield joined._replace(start=jnp.int32(start))


def _sums(grads: Sequence[Entries]) -> Iterator[ops.Summed]:
    ids, first_rows = _joined_ids(grads)
    # Replicate the rows, so that one table's sharding cannot spread to all gradients.
    whole = functools.partial(jax.tree.map, shards.whole_on_auto_axes)
    values = whole([x.values for x in grads])
    rows = entries.pooled_together(grads) or jnp.concatenate(values)
    joined = whole(ops.sum_repeats(ids, whole(rows)))
    start = 0
    for grad, first_row in zip(grads, first_rows, strict=True):
        ids, values, firsts = (x[start : start + grad.ids.size] for x in joined)
        yield ops.Summed(jnp.maximum(ids - first_row, -1), values, firsts - start)
        start += grad.ids.size
