"""Keeping the arrays of a `TrainState` apart from the caller's.

A step deletes the arrays that it is given. So outside `jit`, what goes into a state or
comes out of it is copied.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import interception, jax_internals, trees, warning

# In elements. A copy of a smaller array takes about as long as a call of JAX.
LARGE = 2**22
# After reads of whole tables at this many steps in a row, a loop is taken to be slow.
MANY_STEPS = 5


@dataclasses.dataclass
class Fresh:
    """An optimizer's new state, whose large arrays need no copy unless shared."""

    tree: Any
    made_from: Any


def copy_of(x: Any) -> Any:
    if not isinstance(x, jax.Array) or jax_internals.is_traced(x):
        return x
    with jax_internals.outside_traces():
        return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)


def copied(tree: Any) -> Any:
    """`tree` with arrays of its own."""

    def visit(node: Any) -> Any:
        if not isinstance(node, Fresh):
            return copy_of(node)
        uses = collections.Counter(
            map(id, jax.tree.leaves((node.tree, node.made_from)))
        )
        is_own = lambda x: uses[id(x)] == 1 and np.size(x) >= LARGE
        return jax.tree.map(lambda x: x if is_own(x) else copy_of(x), node.tree)

    return jax.tree.map(visit, tree)


def has_arrays(tree: Any) -> bool:
    """Whether it holds arrays and numbers, and not their shapes or shardings."""
    leaves = jax.tree.leaves(tree)
    others = [x for x in leaves if not trees.is_array(x)]
    are_numbers = all(isinstance(x, int | float) for x in others)
    return not others or (are_numbers and len(others) < len(leaves))


@dataclasses.dataclass(frozen=True)
class Shown:
    """A field as the caller has got it. They may assign into its containers.

    Attributes:
        tree: The field.
        leaves: Its leaves at that time, with `structure`.
        waiting: The positions of those that were brought up to date to be shown.
    """

    tree: Any
    leaves: list[Any]
    structure: Any
    waiting: frozenset[int]

    @classmethod
    def of(cls, dense: Any, stored: Any) -> Self:
        leaves, structure = jax.tree.flatten(dense)
        pairs = list(zip(leaves, jax.tree.leaves(stored), strict=True))
        waiting = frozenset(i for i, (new, old) in enumerate(pairs) if new is not old)

        def shown(new: Any, old: Any) -> Any:
            is_on_host = isinstance(old, np.ndarray) and not jax_internals.is_traced(
                new
            )
            return (
                copy_of(new) if new is old else np.asarray(new) if is_on_host else new
            )

        leaves = [shown(*pair) for pair in pairs]
        return cls(structure.unflatten(leaves), leaves, structure, waiting)

    @classmethod
    def given(cls, tree: Any, before: Self | None) -> Self:
        """For a field that the caller has set, and that was shown as `before`."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(tree, leaves, structure, before.waiting if before else frozenset())

    @property
    def is_edited(self) -> bool:
        leaves, structure = jax.tree.flatten(self.tree)
        return structure != self.structure or any(
            map(operator.is_not, leaves, self.leaves)
        )

    def carried_over(self, new: Any, stored: Any) -> Any:
        """`stored` with the leaves in which `new` differs from this field.

        It is None if rows could not go on waiting: they would miss a change to
        themselves, to a count of steps, or to a mask.
        """
        leaves, structure = jax.tree.flatten(new)
        if structure != self.structure:
            return None
        result = jax.tree.leaves(stored)
        for i, (x, shown) in enumerate(zip(leaves, self.leaves, strict=True)):
            if x is not shown:
                is_float = jnp.issubdtype(jnp.result_type(shown), jnp.inexact)
                is_alike = (jnp.shape(x), jnp.result_type(x)) == (
                    jnp.shape(shown),
                    jnp.result_type(shown),
                )
                if i in self.waiting or not (is_float and is_alike):
                    return None
                result[i] = copy_of(x)
        return structure.unflatten(result)


def check_alive(tree: Any, field: str) -> None:
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(tree)):
        raise RuntimeError(
            f"The `{field}` of this TrainState are gone: a step has been given it, and "
            "has written the next state in its place. Use the state that the step "
            "returned. To keep an earlier one, take `state.params` or "
            "`copy.deepcopy(state)` before the next step."
        )


@functools.lru_cache(maxsize=16)
def _recent_reads(tx: Any, field: str) -> collections.deque[int]:
    return collections.deque(maxlen=MANY_STEPS)


def is_large_table(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.size >= LARGE and max(x.shape) >= 2**16


def _is_in_other_jit(tree: Any) -> bool:
    """Whether large tables are traced by a `jit` or a loop with none of ours around."""
    has_large = any(map(is_large_table, jax.tree.leaves(tree)))
    if interception.interceptor.value or not has_large:
        return False
    # An operation with no operands is traced by those, but not by `vmap` or `grad`.
    return jax_internals.is_traced(jax.lax.iota(jnp.int32, 1))


def warn_if_nested(name: str, tables: Iterable[Any]) -> None:
    """Only the outermost `jit` can donate, so ours has to be that one."""
    if _is_in_other_jit(list(tables)):
        warning.warn_dense(
            f"A function with {name} on it is called inside another jit or a loop of "
            "JAX's, each call of which may then copy the whole tables. Put "
            f"{name} on the outermost function."
        )


def note_traced_read(field: str, tree: Any) -> None:
    if _is_in_other_jit(tree):
        warning.warn_dense(
            f"`state.{field}` is read under a jit that is not ours, so each call costs "
            "the whole tables. Use sparse_optax.jit in place of jax.jit."
        )


def note_whole_read(tx: Any, field: str, step: Any, tree: Any) -> None:
    """Warns of a loop that reads a field outside `jit` after every step."""
    if jax_internals.is_traced(step) or not any(
        map(is_large_table, jax.tree.leaves(tree))
    ):
        return
    steps = _recent_reads(tx, field)
    steps.append(int(np.ravel(step)[0]))
    if list(steps) == [*range(steps[0], steps[0] + MANY_STEPS)]:
        steps.clear()
        warning.warn_dense(
            f"`state.{field}` is read outside sparse_optax.jit after every step, which "
            "costs the whole tables each time. Read or change what you need of it in a "
            "function that has sparse_optax.jit on it and takes the state."
        )
