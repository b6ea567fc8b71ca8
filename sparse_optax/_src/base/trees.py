"""Walking pytrees, and naming their leaves.

A leaf has two spellings, and saved states depend on both. Its *path* is JAX's `keystr`.
That seeds its rounding, and pairs it with the same leaf of a tree of the same kind. Its
*name* joins the keys with slashes, and so is also the same in a tree with other boxes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, Self

import jax
import numpy as np


def name_of(path: tuple) -> str:
    """The same for an NNX module, its `State`, and that without its boxes."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


@functools.lru_cache(maxsize=256)
def names_in(structure: Any) -> tuple[str, ...]:
    """The name of each leaf. A step may ask for them once for each of many tables."""
    tree = structure.unflatten(range(structure.num_leaves))
    return tuple(name_of(path) for path, _ in jax.tree.leaves_with_path(tree))


def by_name(tree: Any) -> dict[str, Any]:
    leaves, structure = jax.tree.flatten(tree)
    named = dict(zip(names_in(structure), leaves, strict=True))
    if len(named) < len(leaves):
        raise ValueError(
            "Two parameters have the same path once its keys are joined with '/', so "
            "sparse_optax cannot tell them apart. Rename one."
        )
    return named


def changed(change: Callable, names: Container, tree: Any, keep: bool = True) -> Any:
    """`tree` with `change(name, leaf)` for those leaves. Others are kept, or None."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        change(name, leaf) if name in names else leaf if keep else None
        for name, leaf in zip(names_in(structure), leaves, strict=True)
    )


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with some of its leaves taken out."""

    treedef: Any
    kept: tuple[Any, ...]  # None where a leaf was taken out

    @classmethod
    def of(cls, tree: Any, is_taken: Callable[[Any], bool]) -> tuple[Self, list[Any]]:
        leaves, treedef = jax.tree.flatten(tree)
        kept = tuple(None if is_taken(x) else x for x in leaves)
        return cls(treedef, kept), list(filter(is_taken, leaves))

    def positions(self) -> Any:
        """The tree with a number for each leaf that was taken out, else None."""
        numbers = itertools.count()
        return self.treedef.unflatten(
            next(numbers) if x is None else None for x in self.kept
        )

    def filled(self, leaves: Sequence[Any]) -> Any:
        taken = iter(leaves)
        return self.treedef.unflatten(
            next(taken) if x is None else x for x in self.kept
        )


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The types of a tree of arrays, as a key for a cache."""

    structure: Any
    types: tuple

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(
            structure, tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves))
        )

    def tree(self) -> Any:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*x) for x in self.types)


def by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path): leaf for path, leaf in pairs}


def map_by_path(
    change: Callable[..., Any],
    tree: Any,
    *others: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """`tree` with `change(path, leaf, *the leaves of others)` for each leaf."""
    visit = lambda path, *leaves: change(jax.tree_util.keystr(path), *leaves)
    return jax.tree.map_with_path(visit, tree, *others, is_leaf=is_leaf)


def nodes(kind: Any, tree: Any) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    is_kind = lambda node: isinstance(node, kind)
    return list(filter(is_kind, jax.tree.leaves(tree, is_kind)))


def map_nodes(change: Callable[..., Any], kind: Any, tree: Any, *others: Any) -> Any:
    """`tree` with `change(node, *that part of others)` for each of `nodes`.

    Its other leaves come from the last of the trees.
    """
    is_kind = lambda node: isinstance(node, kind)
    visit = lambda *parts: change(*parts) if is_kind(parts[0]) else parts[-1]
    return jax.tree.map(visit, tree, *others, is_leaf=is_kind)
