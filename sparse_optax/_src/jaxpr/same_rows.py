"""Proving that two lookups list the same rows, as `t[ids, 0]` and `t[ids, 1]` do.

Each computes its indices anew, so the proof compares how they do that.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from sparse_optax._src.base import kinds
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node

_PLAIN = (*kinds.ELEMENTWISE, *kinds.RESHAPES, "slice")
_MAX_DEPTH = 32  # of the recursion, which Python limits


def keys(graph: Graph) -> dict[Any, Hashable | None]:
    """A key for the result of each scatter-add to parts of rows, or None.

    Those with one key write parts of one shape to the same list of rows, in every
    iteration of every loop.
    """
    found: dict[Any, Hashable | None] = {}
    values = _Values()
    for node in graph.computed:
        if node.made and node.made.name == "scatter-add":
            access, var = Access.of(node.made.eqn), node.made.eqn.outvars[0]
            if access and access.axes and not access.spans_rows_of(access.axes):
                key = _key(access, _before_loops(graph, node.sources[1]), values)
                # A jitted function has the same equations in all its calls.
                found[var] = key if found.get(var, key) == key else None
    return found


def _before_loops(graph: Graph, node: Node) -> Node:
    """Follows indices that one `scan` has stacked, and another has sliced again."""
    earlier = node
    while len(earlier.aliases) == 1 and earlier not in graph.fed_back:
        if earlier.aliases[0].aval.sharding.mesh != node.aval.sharding.mesh:
            break
        (earlier,) = earlier.aliases
    return earlier if earlier.shape == node.shape else node


def _key(access: Access, indices: Node, values: "_Values") -> Hashable | None:
    made, columns = indices.made, [indices]
    if made and made.name == "concatenate":
        is_by_column = made.eqn.params["dimension"] == len(indices.shape) - 1
        columns = list(made.operands) if is_by_column else columns
    if not len(columns) == indices.shape[-1] == len(access.indexed):
        return None
    rows = [values.number(columns[access.indexed.index(a)]) for a in access.axes]
    geometry = access.aval.shape, access.axes, access.window, access.eqn.params["mode"]
    return None if None in rows else (*rows, *geometry)


class _Values:
    """Gives arrays one number if they are computed alike, and none if they vary."""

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
        if node.made and node.made.name in _PLAIN and depth < _MAX_DEPTH:
            eqn, operands, result = node.made
            numbers = [self.number(x, depth + 1) for x in operands]
            if None not in numbers:
                return eqn.primitive, tuple(eqn.params.items()), result, *numbers
        return None if node.is_in_loop else node
