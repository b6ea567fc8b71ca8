"""Splitting a traced function into work on each row, and work that all rows share."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src import jax_internals, jaxprs
from sparse_optax._src.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.rows.programs.program import (
    ELEMENTWISE,
    Level,
    Node,
    NotLocalError,
)

_KEEP_VALUES = ("copy", "pvary")
# Expressions are walked by recursion.
_MAX_DEPTH = 100


@dataclasses.dataclass(eq=False)
class Shared:
    """An array without rows. It has a value from the start, or after `Split.run`."""

    value: Any = None


class _Total(NamedTuple):
    """The sum of an expression over all rows, as an array of one element."""

    rows: Node
    shape: tuple[int, ...]


def unused_length(*trees: Any) -> int:
    """A number of rows to trace with, by which arrays of rows can then be told."""
    sizes = {size for x in jax.tree.leaves(trees) for size in jnp.shape(x)}
    return next(size for size in itertools.count(1009) if size not in sizes)


def input_node(number: int, like: Any, table: Any = 0) -> Node:
    level = Level.ROW if math.prod(like.shape[1:]) == 1 else Level.ELEMENT
    return Node("input", np.dtype(like.dtype), level, param=number, table=table)


class Split:
    """The two parts of `jaxpr`. Making it runs nothing.

    Args:
        jaxpr: A function in which the arrays of rows, and no others, have `length`.
        inputs: A `Node` or a `Shared` for each of its arguments.
        length: The number of rows that it was traced with.
        inlines: The names of the calls whose bodies are taken apart too.

    Attributes:
        outputs: A `Node` or a `Shared` for each result.
        totals: The expressions that it sums over all rows.

    Raises:
        NotLocalError: If it mixes rows in another way, or uses an unknown primitive.
    """

    def __init__(
        self, jaxpr: Jaxpr, inputs: Sequence, length: int, inlines: Sequence[str]
    ) -> None:
        if jaxpr.effects:
            raise NotLocalError("effects")
        self._length, self._inlines = length, inlines
        self._steps: list[tuple[Eqn | _Total, list, list[Shared]]] = []
        self._depths: dict[Node, int] = {}
        self._widths = {
            node.table: math.prod(aval.shape[1:])
            for node, aval in zip(inputs, jaxpr.in_avals, strict=True)
            if isinstance(node, Node) and node.level == Level.ELEMENT
        }
        self.outputs = self._walk(jaxpr, inputs)
        self.totals = [x.rows for x, *_ in self._steps if isinstance(x, _Total)]

    def run(self, total: Callable[[Node], jax.Array] | None = None) -> None:
        """Computes every `Shared`, with `total` for those that are sums over rows."""
        for work, operands, results in self._steps:
            if isinstance(work, _Total):
                assert total
                values = [total(work.rows).astype(work.rows.dtype).reshape(work.shape)]
            else:
                with jax_internals.context_of(work):
                    values = jax_internals.bind(work, *(x.value for x in operands))
            for result, value in zip(results, values, strict=True):
                result.value = value

    def _walk(self, jaxpr: Jaxpr, inputs: Sequence) -> list:
        jaxpr, consts = jax_internals.open_up(jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        env = dict(zip(variables, [*map(Shared, consts), *inputs], strict=True))
        read = lambda atom: Shared(atom.val) if jaxprs.is_literal(atom) else env[atom]
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            sizes = (size for var in eqn.outvars for size in var.aval.shape)
            if self._length not in sizes and Node not in map(type, operands):
                results: list = [Shared() for _ in eqn.outvars]
                self._steps.append((eqn, operands, results))
            elif eqn.primitive.name in self._inlines:
                results = self._walk(jaxprs.called_jaxpr(eqn), operands)
            else:
                results = [self._on_rows(eqn, operands)]
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _on_rows(self, eqn: Eqn, operands: list) -> Node | Shared:
        name, params = eqn.primitive.name, eqn.params
        avals = [var.aval for var in eqn.invars]
        _require(len(eqn.outvars) == 1 and operands, name)
        result = eqn.outvars[0].aval
        if name == "gather":
            is_clipped = params["mode"] == jax.lax.GatherScatterMode.CLIP
            is_vector = isinstance(operands[0], Shared) and avals[0].ndim == 1
            _require(is_clipped and is_vector and self._row_size(result) == 1, name)
            return self._node(
                "take", result, [_lifted(operands[1], avals[1])], operands[0]
            )
        args = list(map(_lifted, operands, avals))
        if name == "reduce_sum":
            return self._sum(args[0], avals[0], result, params["axes"])
        if name in ("broadcast_in_dim", "reshape", "squeeze", *_KEEP_VALUES):
            keeps_rows = params.get("broadcast_dimensions", (0,))[:1] == (0,)
            keeps_rows &= name != "reshape" or params["dimensions"] is None
            _require(keeps_rows or args[0].table is None, name)
            self._check_size(args[0], result)
            return args[0]
        if name == "convert_element_type":
            return self._node("convert", result, args)
        _require(name in ELEMENTWISE or name == "integer_pow", name)
        _require(not jaxprs.has_options(eqn), name)
        return self._node(name, result, args, params.get("y"))

    def _row_size(self, aval: Aval) -> int:
        _require(aval.shape[:1] == (self._length,), "the rows are not first")
        return math.prod(aval.shape[1:])

    def _check_size(self, node: Node, aval: Aval) -> None:
        size = self._row_size(aval)
        is_whole = node.level < Level.ELEMENT or size == self._widths[node.table]
        _require(is_whole, "a row changes its size")

    def _node(self, op: str, result: Aval, args: list[Node], param: Any = None) -> Node:
        tables = {x.table for x in args} - {None}
        is_number = not jax.dtypes.issubdtype(result.dtype, jax.dtypes.extended)
        _require(len(tables) <= 1 and is_number, op)
        level = max(Level.ROW, *(x.level for x in args))
        node = Node(
            op, result.dtype, level, tuple(args), param, next(iter(tables), None)
        )
        self._check_size(node, result)
        self._deepen(node, args)
        return node

    def _deepen(self, node: Node, args: Sequence[Node]) -> None:
        self._depths[node] = 1 + max(self._depths.get(x, 0) for x in args)
        _require(self._depths[node] <= _MAX_DEPTH, "too long")

    def _sum(
        self, node: Node, source: Aval, result: Aval, axes: tuple
    ) -> Node | Shared:
        size = self._row_size(source)
        if 0 not in axes and self._row_size(result) == size:
            return node
        is_whole = size in (1, self._widths.get(node.table))
        _require(is_whole and node.table is not None, "a sum of other elements")
        _require(jnp.issubdtype(node.dtype, jnp.floating), "a count")
        like = functools.partial(Node, dtype=node.dtype, table=node.table)
        if size != 1:
            summed = node
            if node.level < Level.ELEMENT:
                node = like("spread", level=Level.ELEMENT, args=(node,))
            node = like("sum", level=Level.ROW, args=(node,))
            self._deepen(node, [summed])
        if 0 not in axes:
            _require(self._row_size(result) == 1, "a sum over part of a row")
            return node
        _require(math.prod(result.shape) == 1, "a sum for each column")
        self._steps.append((_Total(node, result.shape), [], [total := Shared()]))
        return total


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise NotLocalError(fault)


def _lifted(value: Node | Shared, aval: Aval) -> Node:
    if isinstance(value, Node):
        return value
    is_number = not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    _require(math.prod(aval.shape) == 1 and is_number, "a shared array meets the rows")
    if value.value is None or jax_internals.is_traced(value.value):
        return Node("shared", aval.dtype, Level.TABLE, param=value)
    bits = np.asarray(value.value).astype(aval.dtype).tobytes()
    return Node("constant", aval.dtype, Level.TABLE, param=bits)
