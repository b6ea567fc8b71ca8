"""Proving that two lookups list the same rows, as `t[ids, 0]` and `t[ids, 1]` do.

Each lookup computes its own indices, so we compare the equations that compute them.
"""

from collections.abc import Hashable

import numpy as np

from sparse_optax._src.base import kinds
from sparse_optax._src.base.jax_internals import Atom
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node

_PLAIN = (*kinds.ELEMENTWISE, *kinds.RESHAPES, "slice")
_MAX_DEPTH = 32  # keeps `_Values.number` well within Python's limit on recursion


def keys(graph: Graph) -> dict[Atom, Hashable | None]:
    """Maps the result of each scatter-add that writes parts of rows to a key, or None.

    Two scatters have equal keys only if they write to the same list of rows, in every
    iteration of every loop, and the parts that they write have the same shape.
    """
    found: dict[Atom, Hashable | None] = {}
    values = _Values()
    for node in graph.named("scatter-add"):
        access, var = Access.of(node.eqn), node.eqn.outvars[0]
        if access and access.axes and not access.spans_rows_of(access.axes):
            key = _key(access, _before_loops(graph, node.sources[1]), values)
            # A jitted function that is called twice gives two nodes with one `var`.
            # If the two calls write to different rows, `var` gets no key.
            found[var] = key if found.get(var, key) == key else None
    return found


def _before_loops(graph: Graph, node: Node) -> Node:
    """Follows indices that one `scan` stacked and another sliced to their origin."""
    earlier = node
    while len(earlier.aliases) == 1 and earlier not in graph.fed_back:
        if earlier.aliases[0].aval.sharding.mesh != node.aval.sharding.mesh:
            break
        (earlier,) = earlier.aliases
    return earlier if earlier.shape == node.shape else node


def _key(access: Access, indices: Node, values: "_Values") -> Hashable | None:
    is_joined, last = indices.name == "concatenate", len(indices.shape) - 1
    is_by_column = is_joined and indices.eqn.params["dimension"] == last
    columns = indices.sources if is_by_column else [indices]
    if not len(columns) == indices.shape[-1] == len(access.indexed):
        return None
    rows = [values.number(columns[access.indexed.index(a)]) for a in access.axes]
    geometry = access.aval.shape, access.axes, access.window, access.eqn.params["mode"]
    return None if None in rows else (*rows, *geometry)


class _Values:
    """Gives arrays computed alike the same label, or None if they vary in a loop."""

    def __init__(self) -> None:
        self._by_node: dict[Node, int | None] = {}
        self._by_recipe: dict[Hashable, int] = {}

    def number(self, node: Node, depth: int = 0) -> int | None:
        if node not in self._by_node:
            recipe, known = self._recipe(node, depth), self._by_recipe
            number = None if recipe is None else known.setdefault(recipe, len(known))
            self._by_node[node] = number
        return self._by_node[node]

    def _recipe(self, node: Node, depth: int) -> Hashable | None:
        if node.literal is not None:
            return node.aval, np.asarray(node.literal).tobytes()
        if node.made and node.name in _PLAIN and depth < _MAX_DEPTH:
            eqn, operands, result = node.made
            numbers = [self.number(x, depth + 1) for x in operands]
            if None not in numbers:
                return eqn.primitive, tuple(eqn.params.items()), result, *numbers
        return None if node.is_in_loop else node
