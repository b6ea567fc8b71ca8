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
# Each pair locates a `TrainState`: its argument, and its index among the states there.
StateIndices = frozenset[tuple[Place, int]]


def is_state(x: object) -> bool:
    return isinstance(x, TrainState)


def states_in(tree: PyTree) -> list[TrainState]:
    if isinstance(tree, jax.Array):  # a fast path, since this runs on every call
        return []
    return [tree] if is_state(tree) else trees.nodes(TrainState, tree)


def stepped_states(traced: Traced, arguments: Mapping[Place, PyTree]) -> StateIndices:
    """Finds the states in `arguments` that the function steps or writes rows to."""
    if not (returned := _leaves_of_states(traced.out_info)):
        return frozenset()
    places = [
        (place, i) for place, x in arguments.items() for i in range(len(states_in(x)))
    ]
    given = dict(zip(places, _leaves_of_states(list(arguments.values())), strict=True))
    # A state was stepped if its counter `step`, its first leaf, was added to. That test
    # is quick, so look for written rows only if some state fails it.
    changed = _inputs_added_to(traced, [leaves[0] for leaves in returned])
    if not all(leaves[0] in changed for leaves in given.values()):
        changed |= _inputs_written(traced, [i for leaves in returned for i in leaves])
    return frozenset(x for x, leaves in given.items() if not changed.isdisjoint(leaves))


def _leaves_of_states(tree: PyTree) -> list[range]:
    """Returns the range of `jax.tree.leaves(tree)` that each `TrainState` takes up."""
    start, found = 0, []
    for part in jax.tree.leaves(tree, is_state):
        end = start + len(jax.tree.leaves(part))
        found += [range(start, end)] if is_state(part) else []
        start = end
    return found


def _inputs_added_to(traced: Traced, outputs: list[int]) -> set[int | None]:
    """Returns the positions of integer inputs that reach `outputs` through an `add`."""
    graph = Graph(jax_internals.without_dead_code(traced.jaxpr, outputs))
    is_count = lambda x: jnp.issubdtype(getattr(x.aval, "dtype", bool), jnp.integer)
    earlier = lambda node: filter(is_count, graph.sources(node))
    sums = (x for x in reachable(graph.outputs, earlier) if x.name == "add")
    return {x.position for x in reachable(sums, earlier)}


def _inputs_written(traced: Traced, outputs: list[int]) -> set[int | None]:
    """Returns the positions of inputs that become `outputs` by having rows written."""
    graph = Graph(jax_internals.without_dead_code(traced.jaxpr, outputs))
    earlier = graph.earlier_versions
    writes = (x for x in reachable(graph.outputs, earlier) if x.row_op and earlier(x))
    return {x.position for x in reachable(writes, earlier)}


def with_copies_of_others(argument: PyTree, stepped: Iterable[TrainState]) -> PyTree:
    """Copies `argument` except for its `stepped` states, since JAX donates it all."""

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
