"""Summing the repeats of many gradients with one sort.

On an accelerator each kernel costs a launch, and most kernels of a step only find and
sum repeats. So gradients with alike rows are laid end to end, as if of one long table.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import entries, jax_internals, sparse_grad
from sparse_optax._src import ids as ids_lib
from sparse_optax._src.engine import leaf_math
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.entries import Entries
from sparse_optax._src.rows import backend, ops, shards


def with_sums(flat: Sequence[Leaf]) -> list[Leaf]:
    """The same leaves, with `Known.summed` for those that can share the work."""
    flat = list(flat)
    if not backend.expects_accelerator(backend.backend()):
        return flat
    grads = {
        i: sparse_grad.entries(leaf.grad)
        for i, leaf in enumerate(flat)
        if sparse_grad.is_sparse(leaf.grad)
    }
    for group in _groups(grads):
        sums = _sums([grads[i] for i in group]) if len(group) > 1 else ()
        for i, summed in zip(group, sums, strict=False):
            known = dataclasses.replace(grads[i].known, summed=summed)
            grad = sparse_grad.from_entries(dataclasses.replace(grads[i], known=known))
            flat[i] = dataclasses.replace(flat[i], grad=grad)
    return flat


def coalesced(flat: Sequence[Leaf]) -> list[Any]:
    """`leaf_math.coalesced` of each leaf's gradient."""
    return [leaf_math.coalesced(leaf.grad) for leaf in with_sums(flat)]


def _groups(grads: dict[int, Entries]) -> Iterator[list[int]]:
    """Those whose rows have one type, and few enough of them for int32 ids."""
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
    # Each table's padding gets a row too, so that sorting leaves it with that table.
    first_rows = [1]
    for grad in grads[:-1]:
        first_rows.append(first_rows[-1] + grad.num_rows + 1)
    pairs = list(zip(grads, first_rows, strict=True))
    ids = jnp.concatenate([grad.ids + first_row for grad, first_row in pairs])
    rows = entries.pooled_together(grads) or jnp.concatenate([x.values for x in grads])
    joined = _whole_on_auto_axes(ops.sum_repeats(ids, _whole_on_auto_axes(rows)))
    start = 0
    for grad, first_row in pairs:
        ids, values, firsts = (x[start : start + grad.ids.size] for x in joined)
        yield ops.Summed(jnp.maximum(ids - first_row, -1), values, firsts - start)
        start += grad.ids.size


def _whole_on_auto_axes(tree: Any) -> Any:
    """Else XLA would hand the sharding of one table's columns on to the others."""

    def whole(x: jax.Array) -> jax.Array:
        mesh = shards.mesh_of(x)
        if not any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return x
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))

    return jax.tree.map(whole, tree)
