"""Letting neighbouring stages of a chain share one pass over the rows.

A stage does not step a sparse leaf at once. It adds its `Part` to the queue, and gets
placeholders back: the unchanged gradient stands for the update, and a `Later` for each
new slot. The queue must run before any code but a `queueing_stage` sees a placeholder.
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
    """A placeholder for a new state array. Running the queue sets its `value`."""

    value: jax.Array


class Queue:
    """The steps (`Part`s) that stages have deferred, listed for each sparse leaf."""

    def __init__(self) -> None:
        self._queued: dict[str, tuple[list[Part], list[Later]]] = {}

    def add(
        self, part: Part, leaf: Leaf, stamp: jax.Array | None
    ) -> tuple[Entries, list[Later]]:
        """Queues `part`. Returns placeholders for its update and for its new slots."""
        parts, slots = self._queued.setdefault(leaf.path, ([], []))
        parts.append(part)
        slots += (own := [Later() for _ in part.slots])
        return dataclasses.replace(leaf.grad, stamp=stamp), own

    def run_on(self, leaf: Leaf) -> Leaf:
        """Runs the parts queued for `leaf`."""
        return self._run([leaf], False)[0] if leaf.path in self._queued else leaf

    def _run(self, leaves: list[Leaf], is_last: bool) -> list[Leaf]:
        queued = [(leaf, *self._queued.pop(leaf.path)) for leaf in leaves]
        steps = lambda: [step.step_sparse(x, leaf, is_last) for leaf, x, _ in queued]
        results = together.on_a_mesh(steps, (leaf.grad for leaf in leaves))
        for (_, _, slots), (_, arrays) in zip(queued, results, strict=True):
            for slot, array in zip(slots, arrays, strict=True):
                slot.value = array
        return list(map(Leaf.with_grad, leaves, (update for update, _ in results)))

    def scale_or_run_on(self, leaf: Leaf) -> Leaf:
        """Runs the rules queued for `leaf`. If all only scale, it multiplies once."""
        parts, _ = self._queued.get(leaf.path, ([], []))
        factors = [x for part in parts if (x := part.rule.factor()) is not None]
        if not parts or len(factors) < len(parts):
            return self.run_on(leaf)
        del self._queued[leaf.path]
        return leaf.with_grad(leaf.grad.times(math.prod(factors[1:], start=factors[0])))

    def run(self, flat: Leaves, is_last: bool = False) -> Leaves:
        """Runs all queued parts on `flat`. `is_last` says that no stage follows."""
        queued = [leaf for leaf in flat if leaf.path in self._queued]
        summed = map(Leaf.with_grad, queued, together.with_sums(x.grad for x in queued))
        done = {leaf.path: leaf for leaf in self._run(list(summed), is_last)}
        return flat.with_grads(done.get(leaf.path, leaf).grad for leaf in flat)

    def renumbered(self, leaf: Leaf, row_axes: int) -> Leaf:
        """Returns `leaf.over(row_axes)`. If that changes ids, runs its queue first."""
        if leaf.is_sparse and leaf.grad.row_axes != row_axes:
            leaf = self.run_on(leaf)
        return leaf.over(row_axes)


def filled_in(state: optax.OptState) -> optax.OptState:
    """Replaces each `Later` in `state` by its array. The queue must have run."""
    if not trees.nodes(Later, state):
        return state
    return trees.map_nodes(lambda later: later.value, Later, state)
