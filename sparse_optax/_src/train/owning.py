"""Keeping the arrays of a `TrainState` apart from the caller's.

A step deletes the arrays that are donated to it. So outside `jit`, arrays are copied as
they enter or leave a state. This module also warns of reads that cost whole tables.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import interception, jax_internals, trees, warning
from sparse_optax._src.base.aliases import PyTree, TreeDef
from sparse_optax._src.catch_up import waiting

# Only arrays of this many elements are worth saving from a copy. Copying a smaller one
# takes about as long as any JAX call.
LARGE = 2**22
# Reading whole tables at this many consecutive steps gives a warning.
MANY_STEPS = 5
_T = TypeVar("_T")


@dataclasses.dataclass
class Fresh:
    """Marks `tree` as a result of `tx.init(made_from)` that the user has never held.

    So `copied` need not copy its large arrays, unless one occurs twice in the trees.
    """

    tree: optax.OptState
    made_from: optax.Params


def copy_of(x: _T) -> _T:
    if not isinstance(x, jax.Array) or jax_internals.is_traced(x):
        return x
    with jax_internals.outside_traces():
        return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)


def copied(tree: PyTree) -> PyTree:
    """Copies the concrete JAX arrays in `tree`, and unwraps any `Fresh` in it."""

    def visit(node: object) -> PyTree:
        if not isinstance(node, Fresh):
            return copy_of(node)
        leaves = jax.tree.leaves((node.tree, node.made_from))
        uses = collections.Counter(map(id, leaves))
        is_own = lambda x: uses[id(x)] == 1 and np.size(x) >= LARGE
        return jax.tree.map(lambda x: x if is_own(x) else copy_of(x), node.tree)

    return jax.tree.map(visit, tree)


def has_arrays(tree: PyTree) -> bool:
    """Whether `tree` holds arrays and numbers, and not their shapes or shardings."""
    leaves = jax.tree.leaves(tree)
    others = [x for x in leaves if not trees.is_array(x)]
    are_numbers = all(isinstance(x, int | float) for x in others)
    return not others or (are_numbers and len(others) < len(leaves))


@dataclasses.dataclass(frozen=True)
class Shown:
    """A state's field as it was given to the user, who may assign into its containers.

    Attributes:
        tree: The field.
        leaves: The leaves that `tree` had at first, kept to detect such assignments.
        waiting: The positions of the leaves that were caught up in order to be shown.
    """

    tree: PyTree
    leaves: list[ArrayLike]
    structure: TreeDef
    waiting: frozenset[int]

    @classmethod
    def of(cls, dense: PyTree, stored: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(dense)
        pairs = list(zip(leaves, structure.flatten_up_to(stored), strict=True))
        waiting = frozenset(i for i, (new, old) in enumerate(pairs) if new is not old)

        def shown(new: ArrayLike, old: ArrayLike) -> ArrayLike:
            if new is old:
                return copy_of(new)
            to_host = isinstance(old, np.ndarray) and not jax_internals.is_traced(new)
            return np.asarray(new) if to_host else new

        leaves = [shown(*pair) for pair in pairs]
        return cls(structure.unflatten(leaves), leaves, structure, waiting)

    @classmethod
    def given(cls, tree: PyTree, before: Self | None) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(tree, leaves, structure, before.waiting if before else frozenset())

    @property
    def is_edited(self) -> bool:
        leaves, structure = jax.tree.flatten(self.tree)
        are_new = map(operator.is_not, leaves, self.leaves)
        return structure != self.structure or any(are_new)

    def carried_over(self, new: PyTree, stored: PyTree) -> PyTree | None:
        """Returns `stored`, with the leaves of `new` that differ from `self.leaves`.

        Returns None if the rows must catch up first. They must if the change is to a
        waiting array, a structure, a type, or a non-float leaf such as a step count.
        """
        leaves, structure = jax.tree.flatten(new)
        if structure != self.structure:
            return None
        result = structure.flatten_up_to(stored)
        type_of = lambda x: (jnp.shape(x), jnp.result_type(x))
        for i, (x, shown) in enumerate(zip(leaves, self.leaves, strict=True)):
            if x is not shown:
                is_float = jnp.issubdtype(jnp.result_type(shown), jnp.inexact)
                is_alike = type_of(x) == type_of(shown)
                if i in self.waiting or not (is_float and is_alike):
                    return None
                result[i] = copy_of(x)
        return structure.unflatten(result)


def check_alive(tree: PyTree, field: str) -> None:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    if any(not jax_internals.is_traced(x) and x.is_deleted() for x in arrays):
        raise RuntimeError(
            f"The `{field}` of this TrainState are gone: a step has been given it, and "
            "has written the next state in its place. Use the state that the step "
            "returned. To keep an earlier one, take `state.params` or "
            "`copy.deepcopy(state)` before the next step."
        )


@functools.lru_cache(maxsize=16)
def _recent_reads(tx: Hashable, what: str) -> collections.deque[int]:
    return collections.deque(maxlen=MANY_STEPS)


def is_large_table(x: object) -> bool:
    return isinstance(x, jax.Array) and x.size >= LARGE and max(x.shape) >= 2**16


def _has_large_table(tree: PyTree) -> bool:
    return any(map(is_large_table, jax.tree.leaves(tree)))


def warn_if_nested(name: str, tables: Iterable[object]) -> None:
    """Warns if our `jit` is inside another. Only the outermost `jit` can donate."""
    if not _has_large_table(list(tables)) or interception.interceptor.value:
        return
    # `iota` gives a tracer under an outer `jit` or loop, but not `vmap` or `grad`.
    if jax_internals.is_traced(jax.lax.iota(jnp.int32, 1)):
        warning.warn_dense(
            f"A function with {name} on it is called inside another jit or a loop of "
            "JAX's, each call of which may then copy the whole tables. Put "
            f"{name} on the outermost function."
        )


def warn_if_leaving_our_jit(arrays: Iterable[jax.Array]) -> None:
    """Warns if a traced state with a large table is flattened outside our `jit`."""
    lengths = (math.prod(waiting.vector_dims(x.shape)) for x in arrays)
    if any(x >= warning.MANY_ROWS for x in lengths):
        warning.warn_dense(
            "A TrainState leaves a jit, a pmap, a vmap or a loop that has no "
            "sparse_optax.jit around it, so each call brings the whole tables up to "
            "date. Put sparse_optax.jit on the outermost function, and use "
            "jax.shard_map in place of pmap."
        )


def note_whole_read(tx: Hashable, what: str, step: ArrayLike, tree: PyTree) -> None:
    """Records a read of whole tables, and warns if that happens after every step."""
    if jax_internals.is_traced(step) or not _has_large_table(tree):
        return
    steps = _recent_reads(tx, what)
    steps.append(int(np.ravel(step)[0]))
    if list(steps) == [*range(steps[0], steps[0] + MANY_STEPS)]:
        steps.clear()
        warning.warn_dense(
            f"{what} outside sparse_optax.jit after every step, which costs the whole "
            "tables each time. Read or change what you need of it in a function that "
            "has sparse_optax.jit on it and takes the state."
        )
