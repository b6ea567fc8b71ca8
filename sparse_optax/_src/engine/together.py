"""Summing the repeated ids of many gradients with one sort.

On an accelerator each kernel costs a launch, and most kernels of a step only sum
repeats. So gradients whose rows have one type are joined, as if for one long table.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.engine import leaf_math
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.sparse import entries
from sparse_optax._src.sparse.entries import Entries


def with_sums(grads: Iterable[Gradient]) -> list[Gradient]:
    """Returns `grads`, with `known.summed` set where several can share one sort."""
    grads = list(grads)
    if not choice.expects_accelerator(choice.backend()):
        return grads
    sparse = {i: grad for i, grad in enumerate(grads) if isinstance(grad, Entries)}
    for group in _groups(sparse):
        sums = _sums([sparse[i] for i in group]) if len(group) > 1 else ()
        for i, summed in zip(group, sums, strict=False):
            known = dataclasses.replace(sparse[i].known, summed=summed)
            grads[i] = dataclasses.replace(sparse[i], known=known)
    return grads


def coalesced(flat: Leaves) -> Leaves:
    """Returns `flat` in float32 or wider, with repeated ids summed."""
    return flat.with_grads(map(leaf_math.coalesced, with_sums(flat.grads)))


def _groups(grads: dict[int, Entries]) -> Iterator[list[int]]:
    """Groups the keys of `grads` by type of row. A group's rows must fit int32 ids."""
    alike = collections.defaultdict(list)
    for i, grad in grads.items():
        ids, values = jax.typeof(grad.ids), jax.typeof(grad.values)
        is_fixed = all(isinstance(size, int) and size for size in values.shape)
        is_summed = grad.known.unique or grad.known.summed
        if is_fixed and not is_summed and jax_internals.is_traced(grad.values):
            places = [(x.sharding, x.manual_axis_type) for x in (ids, values)]
            alike[values.shape[1:], values.dtype, *places].append(i)
    for members in alike.values():
        group: list[int] = []
        free = ids_lib.MAX_ROWS
        for i in members:
            if (needed := grads[i].num_rows + 1) > free:
                yield group
                group, free = [], ids_lib.MAX_ROWS
            group.append(i)
            free -= needed
        yield group


def _sums(grads: Sequence[Entries]) -> Iterator[ops.Summed]:
    # Give each table an extra row for its id -1, so that padding sorts with its table.
    first_rows = itertools.accumulate((x.num_rows + 1 for x in grads[:-1]), initial=1)
    pairs = list(zip(grads, first_rows, strict=True))
    ids = jnp.concatenate([grad.ids + first_row for grad, first_row in pairs])
    rows = entries.pooled_together(grads) or jnp.concatenate([x.values for x in grads])
    joined = _whole_on_auto_axes(ops.sum_repeats(ids, _whole_on_auto_axes(rows)))
    start = 0
    for grad, first_row in pairs:
        ids, values, firsts = (x[start : start + grad.ids.size] for x in joined)
        yield ops.Summed(jnp.maximum(ids - first_row, -1), values, firsts - start)
        start += grad.ids.size


def _whole_on_auto_axes(tree: PyTree) -> PyTree:
    """Replicates `tree`, so XLA cannot spread a table's column sharding to the rest."""

    def whole(x: jax.Array) -> jax.Array:
        mesh = shards.mesh_of(x)
        if not shards.has_split_auto_axes(mesh):
            return x
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))

    return jax.tree.map(whole, tree)
