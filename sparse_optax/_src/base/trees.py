"""Walking pytrees, and naming their leaves.

A leaf is identified in two ways, and saved states depend on both. Its *path* is JAX's
`keystr`, which seeds its rounding and matches leaves between trees of one structure.
Its *name* joins the keys with slashes, and is the same with or without NNX's variables.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable
from types import UnionType
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from sparse_optax._src.base.aliases import PrefixTree, PyTree, TreeDef

Kind: TypeAlias = type | UnionType | tuple  # the second argument of `isinstance`


def name_of(path: tuple) -> str:
    """Returns a leaf's name, which is the same in an NNX module, `State` or dict."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


@functools.lru_cache(maxsize=256)
def names_in(structure: TreeDef) -> tuple[str, ...]:
    """Returns each leaf's name. It is cached, as a step may ask once per table."""
    tree = structure.unflatten(range(structure.num_leaves))
    return tuple(name_of(path) for path, _ in jax.tree.leaves_with_path(tree))


def by_name(tree: PyTree) -> dict[str, PyTree]:
    leaves, structure = jax.tree.flatten(tree)
    named = dict(zip(names_in(structure), leaves, strict=True))
    if len(named) < len(leaves):
        raise ValueError(
            "Two parameters have the same path once its keys are joined with '/', so "
            "sparse_optax cannot tell them apart. Rename one."
        )
    return named


def changed(
    change: Callable, names: Container, tree: PyTree, keep: bool = True
) -> PyTree:
    """Replaces each leaf whose name is in `names` with `change(name, leaf)`.

    The other leaves stay as they are, or become None if `keep` is false.
    """
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        change(name, leaf) if name in names else leaf if keep else None
        for name, leaf in zip(names_in(structure), leaves, strict=True)
    )


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with some of its leaves taken out."""

    treedef: TreeDef
    kept: tuple[Any, ...]  # None where a leaf was taken out

    @classmethod
    def of(cls, tree: PyTree, is_taken: Callable[[Any], bool]) -> tuple[Self, list]:
        leaves, treedef = jax.tree.flatten(tree)
        kept = tuple(None if is_taken(x) else x for x in leaves)
        return cls(treedef, kept), list(filter(is_taken, leaves))

    def positions(self) -> PyTree:
        """Returns the tree with 0, 1, ... for removed leaves, and None elsewhere."""
        numbers = itertools.count()
        leaves = (next(numbers) if x is None else None for x in self.kept)
        return self.treedef.unflatten(leaves)

    def filled(self, leaves: Iterable[object]) -> PyTree:
        taken = iter(leaves)
        merged = (next(taken) if x is None else x for x in self.kept)
        return self.treedef.unflatten(merged)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The structure, shapes and dtypes of a tree of arrays, as a key for a cache."""

    structure: TreeDef
    types: tuple

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        types = tuple((x.shape, x.dtype) for x in map(jax.typeof, leaves))
        return cls(structure, types)

    def tree(self) -> PyTree:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*x) for x in self.types)


def by_path(tree: PyTree, is_leaf: Callable | None = None) -> dict[str, PyTree]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path): leaf for path, leaf in pairs}


def map_by_path(change: Callable, tree: PyTree, *others: PyTree) -> PyTree:
    visit = lambda path, *leaves: change(jax.tree_util.keystr(path), *leaves)
    return jax.tree.map_with_path(visit, tree, *others)


def nodes(kind: Kind, tree: PyTree) -> list[PyTree]:
    is_kind = lambda node: isinstance(node, kind)
    return list(filter(is_kind, jax.tree.leaves(tree, is_kind)))


def map_nodes(change: Callable, kind: Kind, tree: PyTree, *others: PyTree) -> PyTree:
    """Maps `change` over the nodes of type `kind` and the matching parts of `others`.

    Leaves outside such nodes come from the last of `others`, if there are any.
    """
    is_kind = lambda node: isinstance(node, kind)
    visit = lambda *parts: change(*parts) if is_kind(parts[0]) else parts[-1]
    return jax.tree.map(visit, tree, *others, is_leaf=is_kind)


def broadcast_prefix(prefix: PrefixTree, params: PyTree, name: str) -> PyTree:
    try:
        return jax.tree.broadcast(prefix, params)
    except ValueError as error:
        raise ValueError(
            f"{name} is {prefix}, which is no prefix of the parameters' tree "
            f"{jax.tree.structure(params)}. Give one value for each leaf or subtree."
        ) from error


def is_function(choice: object) -> bool:
    """Whether `choice` is a plain function, and not a callable pytree (a module)."""
    return callable(choice) and jax.tree.structure(choice).num_nodes == 1
