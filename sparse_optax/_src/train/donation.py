"""Finding the `TrainState`s that a function steps, since `jit` donates only those."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax.stages import Traced

from sparse_optax._src.base import jax_internals, trees, warning
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.jaxpr.graph import Graph, reachable
from sparse_optax._src.train import owning
from sparse_optax._src.train.state import TrainState

# An argument's position, or its name.
Place = int | str
# Some `TrainState`s, each as its argument and its index among that argument's states.
StateIndices = frozenset[tuple[Place, int]]


def is_state(x: object) -> bool:
    return isinstance(x, TrainState)


def states_in(tree: PyTree) -> list[TrainState]:
    return [tree] if is_state(tree) else trees.nodes(TrainState, tree)


def stepped_states(traced: Traced, arguments: Mapping[Place, PyTree]) -> StateIndices:
    """The given states whose `step`, plus something, is that of a returned state."""

    def steps_in(tree: PyTree) -> list[int]:
        """The position among the leaves of each state's `step`, its first leaf."""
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
    sums = (x for x in counts if x.made and x.made.name == "add")
    added_to = reachable(sums, earlier)
    places = [
        (place, i) for place, x in arguments.items() for i in range(len(states_in(x)))
    ]
    steps = [graph.inputs[i] for i in steps_in(list(arguments.values()))]
    pairs = zip(places, steps, strict=True)
    return frozenset(place for place, step in pairs if step in added_to)


def with_copies_of_others(argument: PyTree, stepped: Iterable[TrainState]) -> PyTree:
    """Copies all of `argument` but the `stepped` states, as JAX will donate it all."""

    def visit(node: PyTree) -> PyTree:
        if any(node is state for state in stepped):
            return node
        if any(jnp.size(x) >= owning.LARGE for x in jax.tree.leaves(node)):
            warning.warn_dense(
                "Each call copies a large array, which shares its argument with a "
                "TrainState that is donated. Pass it as an argument of its own."
            )
        return owning.copied(node)

    return jax.tree.map(visit, argument, is_leaf=is_state)
