"""Joining the row operations of a function that returns sparse arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.rows import joint
from sparse_optax._src.sparse.entries import Entries, Known
from sparse_optax._src.sparse.sparse_grad import entries, from_entries, is_sparse

_Tree = TypeVar("_Tree")


def together(fn: Callable[[], _Tree]) -> _Tree:
    """Like `joint.together`, but sparse results keep their `Known` facts."""
    rebuilds: list[Callable] = []

    def arrays() -> PyTree:
        leaves, tree = jax.tree.flatten(fn(), is_sparse)
        pairs = [_taken_apart(x) for x in leaves]
        rebuilds.extend([tree.unflatten, *(rebuild for _, rebuild in pairs)])
        return [own for own, _ in pairs]

    results = joint.together(arrays)
    unflatten, *of_leaves = rebuilds
    return unflatten(f(x) for f, x in zip(of_leaves, results, strict=True))


def _taken_apart(x: Any) -> tuple[PyTree, Callable]:
    """Returns the arrays in `x`, and a function that puts new ones in their places."""
    if is_sparse(x):
        arrays, as_entries = _taken_apart(entries(x))
        return arrays, lambda new: from_entries(as_entries(new))
    if not isinstance(x, Entries):
        return x, lambda array: array
    static = dict[str, Any](row_dims=x.row_dims, is_final=x.is_final, notes=x.notes)
    kept = Known(x.known.unique, table=x.known.table)
    facts = {name: getattr(x.known, name) for name in ("applied", "pooled", "summed")}

    def rebuild(arrays: tuple) -> Entries:
        fields, facts, parts = arrays
        known = dataclasses.replace(kept, **facts)
        return Entries(**fields, **static, known=known).with_parts(parts)

    fields = dict(ids=x.ids, values=x.values, stamp=x.stamp)
    return (fields, facts, x.noted_parts), rebuild
