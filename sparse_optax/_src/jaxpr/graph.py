"""A jaxpr as one graph of arrays, which goes through its calls, branches and loops."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rows import dispatch


@dataclasses.dataclass(eq=False)
class Node:
    """One array of a traced program.

    Attributes:
        made: The equation that computes the array, with nodes as its operands.
        aliases: For an array that enters or leaves a branch, a loop or a `shard_map`,
            the arrays on the other side that may supply its value. It has no `made`.
        scanned: For a result of a `scan`, the arrays that the `scan` ran over.
        position: For an input of the program, its index among the inputs.
        literal: For a literal of the program, its value.
        is_in_loop: Whether the array may take several values in one run.
        caller: The outermost call of a JAX library function around the equation.
            Messages name its line, as JAX's cached body has an earlier call's lines.
    """

    aval: Aval
    made: Made | None = None
    aliases: list["Node"] = dataclasses.field(default_factory=list)
    scanned: Sequence["Node"] = ()
    position: int | None = None
    literal: Any = None
    is_backward: bool = False
    is_in_loop: bool = False
    caller: Eqn | None = None

    @property
    def shape(self) -> tuple:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def eqn(self) -> Eqn:
        return self.made and self.made.eqn

    @property
    def name(self) -> str:
        return self.made.name if self.made else ""

    @property
    def row_op(self) -> dispatch.RowEquation | None:
        return self.made and dispatch.traced(self.eqn)

    @property
    def sources(self) -> Sequence["Node"]:
        return self.made.operands if self.made else self.aliases

    @property
    def blamed(self) -> Eqn:
        """The equation whose source line a message about this array should name."""
        return self.caller or self.eqn


Neighbours = Callable[[Node], Iterable[Node]]


class Graph:
    """The arrays of a jaxpr.

    Attributes:
        computed: The nodes that an equation computes, in the order of the program.
        fed_back: Maps each carry of a loop's body to its value for the next iteration.
            These edges are not in `aliases`, so that `Node.sources` has no cycle.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        invars = jax_internals.open_up(jaxpr)[0].invars
        self.inputs = [Node(var.aval, position=i) for i, var in enumerate(invars)]
        self.computed: list[Node] = []
        self.fed_back: dict[Node, Node] = {}
        self.outputs = self._add(jaxpr, self.inputs, Node(None))

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """Maps each node to the nodes that read it and that lead to an output."""
        readers = collections.defaultdict(list)
        for node in reachable(self.outputs, self.sources):
            for source in dict.fromkeys(self.sources(node)):
                readers[source].append(node)
        return readers

    def named(self, *names: str) -> list[Node]:
        return [node for node in self.computed if node.name in names]

    def sources(self, node: Node) -> list[Node]:
        fed_back = self.fed_back.get(node)
        return [*node.sources, *([fed_back] if fed_back else [])]

    def earlier_versions(self, node: Node) -> list[Node]:
        """Returns the arrays that become `node` by a write of rows, or by a move."""
        if not node.made:
            return self.sources(node)
        if node.name in kinds.IDENTITIES:
            return [node.sources[node.made.result]]
        written = node.row_op.written if node.row_op else {}
        is_written = node.made.result in written
        return [node.sources[written[node.made.result]]] if is_written else []

    def _add(self, jaxpr: Jaxpr, inputs: Sequence[Node], scope: Node) -> list[Node]:
        """Adds `jaxpr` and returns its outputs. `scope` is a template for new nodes."""

        def apply(eqn: Eqn, operands: list[Node]) -> list[Node]:
            is_backward = jaxprs.is_backward(eqn, scope.is_backward)
            own = dataclasses.replace(scope, is_backward=is_backward)
            return self._results(eqn, operands, own)

        consts = [Node(var.aval) for var in jax_internals.open_up(jaxpr)[0].constvars]
        literal = lambda value, aval: Node(aval, literal=value)
        return jaxprs.walk(jaxpr, inputs, apply, literal, consts=consts)

    def _results(self, eqn: Eqn, operands: list[Node], scope: Node) -> list[Node]:
        name, params, scanned = eqn.primitive.name, eqn.params, []
        if name in (*kinds.INLINED, *kinds.CUSTOM_DERIVATIVES):
            body = jaxprs.called_jaxpr(eqn)
            if jax_internals.is_from_jax(body):
                scope.caller = scope.caller or eqn
            return self._add(body, operands, scope)
        if name == "cond":
            bodies = [self._add(b, operands[1:], scope) for b in params["branches"]]
        elif name == "shard_map":
            inputs = _entering(params["jaxpr"], operands, scope)
            bodies = [self._add(params["jaxpr"], inputs, scope)]
        elif name == "scan":
            consts, carries = jaxprs.scan_arity(eqn)
            bodies = [self._add_loop(params["jaxpr"], operands, consts, carries, scope)]
            scanned = operands[consts + carries :]
        elif name == "while":
            operands = operands[params["cond_nconsts"] :]
            consts = params["body_nconsts"]
            body, carries = params["body_jaxpr"], len(eqn.outvars)
            bodies = [self._add_loop(body, operands, consts, carries, scope)]
        else:
            nodes = [
                dataclasses.replace(scope, aval=var.aval, made=Made(eqn, operands, i))
                for i, var in enumerate(eqn.outvars)
            ]
            self.computed += nodes
            return nodes
        pairs = zip(eqn.outvars, *bodies, strict=True)
        leaving = functools.partial(Node, scanned=scanned, is_in_loop=scope.is_in_loop)
        return [leaving(var.aval, aliases=results) for var, *results in pairs]

    def _add_loop(
        self, body: Jaxpr, operands: list[Node], consts: int, carries: int, scope: Node
    ) -> list[Node]:
        scope = dataclasses.replace(scope, is_in_loop=True)
        inputs = [*operands[:consts], *_entering(body, operands, scope)[consts:]]
        results = self._add(body, inputs, scope)
        self.fed_back.update(zip(inputs[consts:][:carries], results, strict=False))
        return results


def reachable(starts: Iterable[Node], neighbours: Neighbours) -> set[Node]:
    found = set(pending := list(starts))
    while pending:
        new = [x for x in neighbours(pending.pop()) if x not in found]
        found.update(new)
        pending += new
    return found


def _entering(body: Jaxpr, operands: Sequence[Node], scope: Node) -> list[Node]:
    invars = jax_internals.open_up(body)[0].invars
    return [
        Node(var.aval, aliases=[x], is_in_loop=scope.is_in_loop)
        for var, x in zip(invars, operands, strict=True)
    ]
