"""Letting neighbouring stages of a chain share one pass over the rows.

A stage does not step a sparse leaf at once. It adds its `Part` to the queue, and passes
the gradient on with the update's stamp but its old values, and `_Later` in place of its
new slots. So only stages that take the queue may see those, until it has run.
"""

import dataclasses
import math
from typing import Any

import jax

from sparse_optax._src import sparse_grad
from sparse_optax._src.engine import leaves, step, together
from sparse_optax._src.engine import row_axes as row_axes_lib
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.step import Part


class _Later:
    value: jax.Array


class Queue:
    """The parts that have yet to run on each leaf."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[list[Part], list[_Later]]] = {}

    def add(self, part: Part, leaf: Leaf, stamp: Any) -> tuple[Any, list]:
        """Returns what stands for the update, and for the new slots."""
        parts, slots = self._waiting.setdefault(leaf.path, ([], []))
        parts.append(part)
        slots += (own := [_Later() for _ in part.slots])
        listed = dataclasses.replace(sparse_grad.entries(leaf.grad), stamp=stamp)
        return sparse_grad.from_entries(listed), own

    def run_on(self, leaf: Leaf, is_last: bool = False) -> Leaf:
        """`leaf` with its true update."""
        if leaf.path not in self._waiting:
            return leaf
        parts, slots = self._waiting.pop(leaf.path)
        update, arrays = step.step_sparse(parts, leaf, is_last)
        for slot, array in zip(slots, arrays, strict=True):
            slot.value = array
        return dataclasses.replace(leaf, grad=update)

    def scale_or_run_on(self, leaf: Leaf) -> Leaf:
        """`run_on`, but with no pass over the rows if all that waits is a scale."""
        parts, _ = self._waiting.get(leaf.path, ([], []))
        factors = [part.rule.factor() for part in parts]
        if not parts or any(factor is None for factor in factors):
            return self.run_on(leaf)
        del self._waiting[leaf.path]
        listed = sparse_grad.entries(leaf.grad).times(math.prod(factors))  # type: ignore[arg-type]
        return dataclasses.replace(leaf, grad=sparse_grad.from_entries(listed))

    def run(self, updates: Any, params: Any, is_last: bool = False) -> Any:
        if not self._waiting:
            return updates
        flat, tree = leaves.flatten(updates, params)
        return tree.unflatten(leaf.grad for leaf in self.run_on_all(flat, is_last))

    def run_on_all(self, flat: list[Leaf], is_last: bool = False) -> list[Leaf]:
        waiting = together.with_sums([x for x in flat if x.path in self._waiting])
        done = {leaf.path: self.run_on(leaf, is_last) for leaf in waiting}
        return [done.get(leaf.path, leaf) for leaf in flat]

    def fitted(self, leaf: Leaf, row_axes: int) -> Leaf:
        """`row_axes.fitted`. What waits is for the rows as they were numbered."""
        if sparse_grad.is_sparse(leaf.grad) and leaf.grad.row_axes != row_axes:
            leaf = self.run_on(leaf)
        return row_axes_lib.fitted(leaf, row_axes)

    def finish(self, updates: Any, state: Any, params: Any, is_last: bool) -> tuple:
        """The true updates and state."""
        updates = self.run(updates, params, is_last)
        is_later = lambda x: isinstance(x, _Later)
        if any(map(is_later, jax.tree.leaves(state))):
            state = jax.tree.map(lambda x: x.value if is_later(x) else x, state)
        return updates, state
