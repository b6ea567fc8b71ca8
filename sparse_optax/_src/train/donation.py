"""Finding the `TrainState`s that a function steps, since `jit` donates only those."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, trees, warning
from sparse_optax._src.jaxpr.graph import Graph, reachable
from sparse_optax._src.train import owning
from sparse_optax._src.train.state import TrainState


def is_state(x: Any) -> bool:
    return isinstance(x, TrainState)


def states_in(tree: Any) -> list[TrainState]:
    return [tree] if is_state(tree) else trees.nodes(TrainState, tree)


# An argument's position, or its name.
Place = int | str


def stepped_states(traced: Any, arguments: Mapping[Place, Any]) -> frozenset:
    """The states to whose `step` something is added, for a state that is returned."""

    def steps_in(tree: Any) -> list[int]:
        """The position, among the leaves, of each state's `step`."""
        position, found = 0, []
        for part in jax.tree.leaves(tree, is_state):
            found += [position] if is_state(part) else []
            position += len(jax.tree.leaves(part))
        return found

    if not (returned := steps_in(traced.out_info)):
        return frozenset()
    graph = Graph(jax_internals.without_dead_code(traced.jaxpr, returned))
    is_count = lambda x: jnp.issubdtype(getattr(x.aval, "dtype", bool), jnp.integer)
    earlier = lambda node: filter(is_count, graph.sources(node))
    counts = reachable(graph.outputs, earlier)
    added_to = reachable(
        (x for x in counts if x.made and x.made.name == "add"), earlier
    )
    places = [
        (place, i) for place, x in arguments.items() for i in range(len(states_in(x)))
    ]
    steps = [graph.inputs[i] for i in steps_in(list(arguments.values()))]
    return frozenset(
        x for x, step in zip(places, steps, strict=True) if step in added_to
    )


def with_copies_of_others(argument: Any, stepped: Iterable[TrainState]) -> Any:
    """JAX donates whole arguments, and this one holds more than the stepped states."""

    def visit(node: Any) -> Any:
        if any(node is state for state in stepped):
            return node
        if any(jnp.size(x) >= owning.LARGE for x in jax.tree.leaves(node)):
            warning.warn_dense(
                "Each call copies a large array, which shares its argument with a "
                "TrainState that is donated. Pass it as an argument of its own."
            )
        return owning.copied(node)

    return jax.tree.map(visit, argument, is_leaf=is_state)
