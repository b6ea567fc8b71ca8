"""Splitting a traced function into work on each row, and work that all rows share."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.jax_internals import Atom, Aval, Eqn, Jaxpr
from sparse_optax._src.rows.programs import constants
from sparse_optax._src.rows.programs.program import (
    ELEMENTWISE,
    Expr,
    Level,
    NotLocalError,
)

_REARRANGE = (*kinds.RESHAPES, "copy", "pvary", "reshard", "sharding_constraint")
# The calls to inline in code that is never differentiated, so needs no custom JVP.
WITH_CUSTOM_JVP = (*kinds.CALLS, "custom_jvp_call")
# Expressions are walked by recursion, so deeper ones could overflow Python's stack.
_MAX_DEPTH = 100
_BOOL, _FLOAT = np.dtype(bool), np.dtype(np.float32)


@dataclasses.dataclass(eq=False)
class Shared:
    """An array that all rows share. Its `value` may be None until `Split.run`.

    Attributes:
        element: If all elements of the array are equal, a `Shared` for that number.
        made: The name of the primitive that computes the array, and its operands.
    """

    value: Any = None
    element: "Shared | None" = None
    made: tuple[str, Sequence["Shared"]] | None = None

    @property
    def number(self) -> Any:
        """The number that fills the array, if that is known while tracing, or None."""
        value = (self.element or self).value
        if value is None or jax_internals.is_traced(value) or np.size(value) != 1:
            return None
        return np.asarray(value).reshape(()) if _is_number(jax.typeof(value)) else None


_Value = Expr | Shared  # what a variable of the jaxpr stands for


class _Total(NamedTuple):
    """The sum of an expression over all rows."""

    rows: Expr


def unused_length(*trees: PyTree) -> int:
    """Returns a length that no axis in `trees` has, to mark the row axis in a trace."""
    sizes = {size for x in jax.tree.leaves(trees) for size in jnp.shape(x)}
    return next(size for size in itertools.count(1009) if size not in sizes)


def input_node(number: int, like: Aval, table: Hashable = 0, row_axes: int = 1) -> Expr:
    level = Level.ROW if math.prod(like.shape[row_axes:]) == 1 else Level.ELEMENT
    return Expr("input", np.dtype(like.dtype), level, param=number, table=table)


def as_node(value: _Value, aval: Aval) -> Expr:
    """Converts `value` to an `Expr`. A `Shared` must be one number, or repeat one."""
    if isinstance(value, Expr):
        return value
    is_single = math.prod(aval.shape) == 1 or value.element
    _require(is_single and _is_number(aval), "a shared array meets the rows")
    if (number := value.number) is not None:
        return Expr.constant(number, aval.dtype)
    return Expr("shared", aval.dtype, Level.TABLE, param=value.element or value)


class Split:
    """Splits `jaxpr` into expressions on rows, and shared work that `run` does later.

    Args:
        jaxpr: The function.
        inputs: An `Expr` or a `Shared` for each of its arguments.
        inlines: The names of the call primitives whose bodies are inlined and split.
        stand_in_lengths: Made-up numbers of rows that `jaxpr` was traced with, in place
            of the tables' true lengths. No shared result may depend on them.
        row_axes: For each table, how many leading axes number its rows, if not 1.

    Attributes:
        outputs: An `Expr` or a `Shared` for each result.
        totals: The expressions that `jaxpr` sums over all rows.

    Raises:
        NotLocalError: If `jaxpr` mixes rows except by sums, or has unsupported work.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        inputs: Sequence[_Value],
        inlines: Sequence[str],
        stand_in_lengths: Set[int] = frozenset(),
        row_axes: Mapping[Any, int] | None = None,
    ) -> None:
        _require(not jaxpr.effects, "effects")
        self._stand_in_lengths, self._inlines = stand_in_lengths, inlines
        self.out_avals = jaxpr.out_avals
        self._steps: list[tuple[Callable | _Total, Sequence, list[Shared]]] = []
        self._depths: dict[Expr, int] = {}
        self._row_dims: dict[Any, tuple[int, ...]] = {}
        self._widths: dict[Any, int] = {}
        for node, aval in zip(inputs, jaxpr.in_avals, strict=True):
            if isinstance(node, Expr):
                axes = (row_axes or {}).get(node.table, 1)
                self._row_dims[node.table] = aval.shape[:axes]
                if node.level == Level.ELEMENT:
                    self._widths[node.table] = math.prod(aval.shape[axes:])
        self.outputs = self._walk(jaxpr, inputs)
        self.totals = [x.rows for x, *_ in self._steps if isinstance(x, _Total)]

    def run(self, total: Callable[[Expr], jax.Array] | None = None) -> None:
        """Computes every `Shared`. `total(node)` must sum `node` over all rows."""
        for work, operands, results in self._steps:
            if isinstance(work, _Total):
                assert total
                values = [total(work.rows).astype(work.rows.dtype)]
            else:
                values = work(*(x.value for x in operands))
            for result, value in zip(results, values, strict=True):
                result.value = value

    def _walk(self, jaxpr: Jaxpr, inputs: Sequence) -> list:
        def apply(eqn: Eqn, operands: list) -> list:
            try:
                return self._apply(eqn, operands)
            except NotLocalError as error:
                if not error.tables:
                    error.tables, error.eqn = frozenset(_tables_in(operands)), eqn
                raise

        return jaxprs.walk(jaxpr, inputs, apply, lambda value, _: Shared(value))

    def _apply(self, eqn: Eqn, operands: list) -> list:
        name, has_rows = eqn.primitive.name, bool(_tables_in(operands))
        may_give_rows = any(self._is_like_rows(x.aval) for x in eqn.outvars)
        if name in self._inlines and (has_rows or may_give_rows):
            return self._walk(jaxprs.called_jaxpr(eqn), operands)
        if not has_rows:
            return self._shared(eqn, operands)
        if name == "cond" and not eqn.params.get("branches_platforms"):
            return self._cond(eqn, *operands)
        return [self._on_rows(eqn, operands)]

    def _is_like_rows(self, aval: Aval) -> bool:
        shape = getattr(aval, "shape", ())
        return any(shape[: len(dims)] == dims for dims in self._row_dims.values())

    def _later(self, work: Callable, *operands: Shared) -> Shared:
        self._steps.append((lambda *xs: [work(*xs)], operands, [result := Shared()]))
        return result

    def _shared(self, eqn: Eqn, operands: list[Shared]) -> list[Shared]:
        def bind(*values: jax.Array) -> list[jax.Array]:
            with jax_internals.context_of(eqn):
                return jax_internals.bind(eqn, *values)

        results = [Shared(made=(eqn.primitive.name, operands)) for _ in eqn.outvars]
        self._steps.append((bind, operands, results))
        if len(results) == 1 and _is_number(eqn.outvars[0].aval):
            results[0].element = self._element(eqn, operands)
        shapes = (getattr(x.aval, "shape", ()) for x in (*eqn.invars, *eqn.outvars))
        if not all(map(self._stand_in_lengths.isdisjoint, shapes)):
            _require(results and results[0].element, "work on the number of rows")
        return results

    def _element(self, eqn: Eqn, operands: list[Shared]) -> Shared | None:
        """Returns a `Shared` for the one number that fills `eqn`'s result, or None."""
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        is_cast = name == "convert_element_type"
        if not (is_cast or name in (*_REARRANGE, *ELEMENTWISE, "integer_pow")):
            return None
        pairs = zip(operands, eqn.invars, strict=True)
        if not all(x.element or math.prod(var.aval.shape) == 1 for x, var in pairs):
            return None
        elements = [x.element or x for x in operands]
        if name in _REARRANGE:
            return elements[0]
        typed = lambda x, var: None if x is None else x.astype(var.aval.dtype)
        numbers = list(map(typed, (x.number for x in elements), eqn.invars))
        if is_cast and numbers[0] is not None:
            return Shared(numbers[0].astype(aval.dtype))
        if (number := constants.result_of(eqn, numbers)) is not None:
            return Shared(number)
        if math.prod(aval.shape) == 1:
            return None
        if is_cast:
            return self._later(lambda x: jnp.asarray(x).astype(aval.dtype), *elements)
        work = lambda *xs: jax_internals.bind(eqn, *(jnp.reshape(x, ()) for x in xs))[0]
        return self._later(work, *elements)

    def _cond(self, eqn: Eqn, index: _Value, *operands: _Value) -> list:
        """Computes both branches of a `cond`, and selects between their results."""
        branches = eqn.params["branches"]
        _require(isinstance(index, Shared) and len(branches) == 2, "a switch")
        is_second = self._later(lambda x: jnp.asarray(x) > 0, index)  # type: ignore[arg-type]
        flag = Expr("shared", _BOOL, Level.TABLE, param=is_second)

        def chosen(var: Atom, first: Any, second: Any) -> _Value:
            if _tables_in([first, second]):
                cases = [as_node(x, var.aval) for x in (first, second)]
                return self._node("select_n", var.aval, [flag, *cases])
            choose = lambda flag, first, second: jax.lax.select(flag, second, first)
            result = self._later(choose, is_second, first, second)
            if first.element and second.element:
                elements = second.element, first.element
                result.element = self._later(jnp.where, is_second, *elements)
            return result

        results = [self._walk(branch, operands) for branch in branches]
        return list(map(chosen, eqn.outvars, *results))

    def _on_rows(self, eqn: Eqn, operands: list) -> _Value:
        name, params = eqn.primitive.name, eqn.params
        avals = [var.aval for var in eqn.invars]
        _require(len(eqn.outvars) == 1, name)
        result = eqn.outvars[0].aval
        if name == "gather":
            is_clipped = params["mode"] == jax.lax.GatherScatterMode.CLIP
            is_vector = isinstance(operands[0], Shared) and avals[0].ndim == 1
            _require(is_clipped and is_vector, name)
            _require(params["slice_sizes"] == (1,) and avals[1].dtype == np.int32, name)
            return self._node("take", result, operands[1:], operands[0])
        args = list(map(as_node, operands, avals))
        if name in ("reduce_sum", "reduce_max"):
            how = name.removeprefix("reduce_")
            return self._reduced(how, args[0], avals[0], result, params["axes"])
        if name == "reduce_min":
            negated = self._node("neg", avals[0], args)
            largest = self._reduced("max", negated, avals[0], result, params["axes"])
            return self._node("neg", result, [as_node(largest, result)])
        if name in ("reduce_and", "reduce_or") and result.dtype == bool:
            return self._count(name, args[0], avals[0], result, params["axes"])
        if name in _REARRANGE:
            leading = tuple(range(len(self._row_dims[args[0].table])))
            kept = params.get("broadcast_dimensions", leading)[: len(leading)]
            _require(kept == leading, name)
            _require(name != "reshape" or params["dimensions"] is None, name)
            self._check_size(args[0], result)
            return args[0]
        if name == "convert_element_type":
            return self._node("convert", result, args)
        if name == "bitcast_convert_type" and result.shape == avals[0].shape:
            return self._node("bitcast", result, args)
        if params.get("rounding_method") == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return self._node("round", result, args)
        _require(name in ELEMENTWISE or name == "integer_pow", name)
        _require(not jaxprs.has_options(eqn), name)
        return self._node(name, result, args, params.get("y"))

    def _row_size(self, aval: Aval, table: Hashable) -> int:
        dims = self._row_dims[table]
        _require(aval.shape[: len(dims)] == dims, "the rows are not first")
        return math.prod(aval.shape[len(dims) :])

    def _check_size(self, node: Expr, aval: Aval) -> None:
        size = self._row_size(aval, node.table)
        is_whole = node.level < Level.ELEMENT or size == self._widths[node.table]
        _require(is_whole, "a row changes its size")

    def _node(self, op: str, result: Aval, args: list[Expr], param: Any = None) -> Expr:
        _require(len(tables := _tables_in(args)) == 1 and _is_number(result), op)
        level = max(x.level for x in args)
        node = Expr(op, result.dtype, level, tuple(args), param, *tables)
        self._check_size(node, result)
        self._deepen(node, args)
        return node

    def _deepen(self, node: Expr, args: Sequence[Expr]) -> None:
        self._depths[node] = 1 + max(self._depths.get(x, 0) for x in args)
        _require(self._depths[node] <= _MAX_DEPTH, "too long")

    def _reduced(
        self, how: str, node: Expr, source: Aval, result: Aval, axes: tuple
    ) -> _Value:
        size = self._row_size(source, node.table)
        is_total = min(axes, default=math.inf) < len(self._row_dims[node.table])
        if not is_total and self._row_size(result, node.table) == size:
            return node
        _require(size in (1, self._widths.get(node.table)), "a sum of other elements")
        _require(jnp.issubdtype(node.dtype, jnp.floating), "a count")
        _require(how == "sum" or not is_total, "an extreme of all rows")
        like = functools.partial(Expr, dtype=node.dtype, table=node.table)
        if size != 1:
            reduced = node
            if node.level < Level.ELEMENT:
                node = like("spread", level=Level.ELEMENT, args=(node,))
            node = like("reduce", level=Level.ROW, args=(node,), param=how)
            self._deepen(node, [reduced])
        if not is_total:
            _require(self._row_size(result, node.table) == 1, "a sum of part of a row")
            return node
        _require(math.prod(result.shape) == 1, "a sum for each column")
        self._steps.append((_Total(node), [], [total := Shared()]))
        return self._later(lambda x: x.reshape(result.shape), total)

    def _count(
        self, name: str, flags: Expr, source: Aval, result: Aval, axes: tuple
    ) -> _Value:
        """Computes `all` by counting false elements, or `any` by counting true ones."""
        is_all = name == "reduce_and"
        flags = self._node("not", source, [flags]) if is_all else flags
        ones = self._node("convert", source.update(dtype=_FLOAT), [flags])
        count = self._reduced("sum", ones, source, result, axes)
        test = "eq" if is_all else "gt"
        if isinstance(count, Shared):
            return self._later(lambda x: ELEMENTWISE[test](x, np.float32(0)), count)
        return self._node(test, result, [count, Expr.constant(0, _FLOAT)])


def of_rule(
    fn: Callable,
    rows: Sequence[jax.ShapeDtypeStruct],
    stand_in_lengths: Set[int] = frozenset(),
) -> Split:
    """Traces and splits a function whose arguments all have the rows of one table."""
    inputs = list(map(input_node, range(len(rows)), rows))
    return Split(jax.make_jaxpr(fn)(*rows), inputs, WITH_CUSTOM_JVP, stand_in_lengths)


def _tables_in(values: Sequence[_Value]) -> set:
    return {x.table for x in values if isinstance(x, Expr)} - {None}


def _is_number(aval: Aval) -> bool:
    return isinstance(getattr(aval, "dtype", None), np.dtype)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise NotLocalError(fault)
