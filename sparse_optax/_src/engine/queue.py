"""Letting neighbouring stages of a chain share one pass over the rows.

A stage does not step a sparse leaf at once. It adds its `Part` to the queue, and gets
placeholders back: the gradient, with its old values, stands for the update, and a
`Later` for each new slot. Only stages that take the queue may see those.
"""

import dataclasses
import math

import jax
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.engine import step, together
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.step import Part
from sparse_optax._src.sparse.entries import Entries


class Later:
    """Stands for an array of state, which it holds once the queue has run."""

    value: jax.Array


class Queue:
    """The parts that have yet to run on each leaf."""

    def __init__(self) -> None:
        self._queued: dict[str, tuple[list[Part], list[Later]]] = {}

    def add(
        self, part: Part, leaf: Leaf, stamp: jax.Array | None
    ) -> tuple[Entries, list[Later]]:
        """Returns the placeholders for the update, which has `stamp`, and the slots."""
        parts, slots = self._queued.setdefault(leaf.path, ([], []))
        parts.append(part)
        slots += (own := [Later() for _ in part.slots])
        return dataclasses.replace(leaf.grad, stamp=stamp), own

    def run_on(self, leaf: Leaf, is_last: bool = False) -> Leaf:
        """Runs the parts queued for `leaf`. See `step.step_sparse` for `is_last`."""
        if leaf.path not in self._queued:
            return leaf
        parts, slots = self._queued.pop(leaf.path)
        update, arrays = step.step_sparse(parts, leaf, is_last)
        for slot, array in zip(slots, arrays, strict=True):
            slot.value = array
        return leaf.with_grad(update)

    def scale_or_run_on(self, leaf: Leaf) -> Leaf:
        """`run_on`, with no pass over the rows if the parts only scale the gradient."""
        parts, _ = self._queued.get(leaf.path, ([], []))
        factors = step.leading_factors(parts)
        if not parts or len(factors) < len(parts):
            return self.run_on(leaf)
        del self._queued[leaf.path]
        return leaf.with_grad(leaf.grad.times(math.prod(factors[1:], start=factors[0])))

    def run(self, flat: Leaves, is_last: bool = False) -> Leaves:
        """`run_on` for every leaf."""
        queued = [leaf for leaf in flat if leaf.path in self._queued]
        summed = map(Leaf.with_grad, queued, together.with_sums(x.grad for x in queued))
        done = {leaf.path: self.run_on(leaf, is_last) for leaf in summed}
        return flat.with_grads(done.get(leaf.path, leaf).grad for leaf in flat)

    def renumbered(self, leaf: Leaf, row_axes: int) -> Leaf:
        """`leaf.over(row_axes)`. Queued parts expect the old ids, so they run first."""
        if leaf.is_sparse and leaf.grad.row_axes != row_axes:
            leaf = self.run_on(leaf)
        return leaf.over(row_axes)


def filled_in(state: optax.OptState) -> optax.OptState:
    """`state` with the array of each `Later`, once the queue has run."""
    if not trees.nodes(Later, state):
        return state
    return trees.map_nodes(lambda later: later.value, Later, state)
