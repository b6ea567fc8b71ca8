"""Finding what a traced function does to the rows of its tables.

The function is traced with a distinct prime as the length of each row axis, so a shape
shows which table's rows an array has, and on which axis. If a table meets an operation
that is not known to treat all rows alike, the function needs that table whole.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Atom, Aval, Eqn, Jaxpr
from sparse_optax._src.jaxpr import rowwise
from sparse_optax._src.rows.programs.constants import result_of


class Skipped(NamedTuple):
    """What is known about the elements that an array has in the skipped rows.

    Attributes:
        constant: The value of all those elements, if known. If the array has no rows,
            this is the value of all its elements.
        source: The position of an argument that equals the array in the skipped rows.
        is_least: Whether no element of the array, in any row, is below `constant`.
    """

    constant: Any = None
    source: int | None = None
    is_least: bool = False

    @property
    def is_zero(self) -> bool:
        return self.constant is not None and self.constant == 0


class RowAxis(NamedTuple):
    """An array's `axis` that has `table`'s rows. A reduction sets padding to `fill`."""

    table: int
    axis: int
    fill: float = 0


# `reductions[i][j]` describes operand j of a function's i-th reduction: the axis of
# table rows that the reduction removes, or None if it removes no such axis.
Reductions = Sequence[Sequence[RowAxis | None]]


@dataclasses.dataclass
class Analysis:
    """What a function does to its tables. A table is named by its leaf's position.

    Attributes:
        primes: For each table, the primes that stand in for its row axes' lengths.
        whole: The tables whose rows the function mixes, moves, picks out by number, or
            treats in an unknown way.
        summed: The tables whose skipped rows would change the result of a reduction.
        noisy: The tables for whose rows the function draws random numbers.
        reductions: For each reduction and operand, the row axis that is reduced away.
    """

    primes: Mapping[int, tuple[int, ...]]
    whole: set[int] = dataclasses.field(default_factory=set)
    summed: set[int] = dataclasses.field(default_factory=set)
    noisy: set[int] = dataclasses.field(default_factory=set)
    reductions: list[list[RowAxis | None]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._table_of = {p: table for table, own in self.primes.items() for p in own}
        primes = list(self._table_of)
        factors = lambda size: [p for p in primes if size and size % p == 0]
        self._factors = functools.cache(factors)

    def primes_in(self, aval: Aval) -> list[tuple[int, int]]:
        """Returns `(prime, axis)` for each of `primes` that divides an axis's size."""
        sizes = enumerate(getattr(aval, "shape", ()))
        fixed = ((axis, size) for axis, size in sizes if isinstance(size, int))
        return [(p, axis) for axis, size in fixed for p in self._factors(size)]

    def tables_in(self, variables: Iterable[Atom]) -> set[int]:
        return {self._table_of[p] for x in variables for p, _ in self.primes_in(x.aval)}

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Skipped]) -> list[Skipped]:
        """Analyses `jaxpr`, and returns what each result holds in the skipped rows."""
        return jaxprs.walk(jaxpr, inputs, self._apply, self._constant)

    def _constant(self, value: object, aval: Aval) -> Skipped:
        self.whole |= {self._table_of[p] for p, _ in self.primes_in(aval)}
        is_number = isinstance(aval.dtype, np.dtype) and not aval.ndim
        is_known = is_number and not jax_internals.is_traced(value)
        return Skipped(np.array(value, aval.dtype) if is_known else None)

    def _apply(self, eqn: Eqn, operands: list[Skipped]) -> list[Skipped]:
        name = eqn.primitive.name
        if name in kinds.INLINED:
            return self.run(jaxprs.called_jaxpr(eqn), operands)
        if name == "cond":
            branches = [self.run(x, operands[1:]) for x in eqn.params["branches"]]
            return list(map(_common, zip(*branches, strict=True)))
        if name == "custom_jvp_call":
            # Padding must be masked before a reduction over rows, but editing this body
            # would lose its custom derivative. So make any table that it reduces dense.
            start = len(self.reductions)
            results = self.run(jaxprs.called_jaxpr(eqn), operands)
            self.whole |= {x.table for own in self.reductions[start:] for x in own if x}
            del self.reductions[start:]
            return results

        for body in jax_internals.bodies(eqn):
            inner = jaxprs.equations(body)
            self.whole |= self.tables_in(var for x in inner for var in x.outvars)
        variables = *eqn.invars, *eqn.outvars
        tables = self.tables_in(variables)
        is_total = name in kinds.NEUTRAL and tables and not self.tables_in(eqn.outvars)
        if name in kinds.NEUTRAL:
            # A maximum of absolute values or squares is not changed by rows of zeros.
            is_max_of_sizes = name == "reduce_max" and operands[0].is_least
            fill = 0 if is_max_of_sizes else kinds.NEUTRAL[name]
            reduced = lambda x: self._rows_of(x.aval, fill) if is_total else None
            self.reductions.append(list(map(reduced, eqn.invars)))
        if len(tables) > 1 or not all(map(self._is_sound, variables)):
            self.whole |= tables
        elif is_total:
            self.summed |= set() if fill in [x.constant for x in operands] else tables
            return [Skipped()]
        elif name == "random_bits" and not self.tables_in(eqn.invars):
            self.noisy |= tables
        elif tables and not self._keeps_rows(eqn, *tables):
            self.whole |= tables
        return [_result(eqn, operands) for _ in eqn.outvars]

    def _rows_of(self, aval: Aval, fill: float = 0) -> RowAxis | None:
        if not (found := self.primes_in(aval)):
            return None
        prime, axis = min(found)
        return RowAxis(self._table_of[prime], axis, fill)

    def _is_sound(self, variable: Atom) -> bool:
        """Returns False if an array has only some of a table's rows, or repeats any."""
        if not (found := self._rows_of(variable.aval)):
            return True
        own, size = self.primes[found.table], math.prod(variable.aval.shape)
        return all(size % p == 0 and (size == 0 or size % p**2) for p in own)

    def _keeps_rows(self, eqn: Eqn, table: int) -> bool:
        """Returns whether row i of each result depends only on the operands' row i."""
        if not eqn.outvars:
            return False
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        if name == "reshape":
            shapes = eqn.invars[0].aval.shape, result.shape
            is_transposed = eqn.params["dimensions"] is not None
            return not is_transposed and self._is_same_order(table, shapes)
        if name == "bitcast_convert_type":
            return eqn.invars[0].aval.shape == result.shape
        given = [{axis for _, axis in self.primes_in(x.aval)} for x in eqn.invars]
        if name == "gather" and not given[0]:  # only the indices have rows
            return True
        for number, var in enumerate(eqn.outvars):
            used: list[set[int]] = [set() for _ in given]
            for _, axis in self.primes_in(var.aval):
                sources = rowwise.operand_axes(eqn, number, axis)
                numbers_rows = name == "iota" and axis == eqn.params["dimension"]
                if sources is None or numbers_rows:
                    return False
                for i, own in enumerate(sources):
                    if own is not None:
                        if not _stays(eqn, i, own, number, axis):
                            return False
                        used[i].add(own)
            if used != given:
                return False
        return True

    def _is_same_order(self, table: int, shapes: Iterable[tuple]) -> bool:
        """Returns whether reshaping between `shapes` keeps each row in one piece."""
        own = self.primes[table]
        before, after = (tuple(size for size in x if size != 1) for x in shapes)
        leads = lambda x: x[: len(own)] == own or x[0] % math.prod(own) == 0
        return before == after or (leads(before) and leads(after))


def _stays(eqn: Eqn, operand: int, own: int, result: int, axis: int) -> bool:
    """Whether index i on the operand's axis `own` is index i on the result's `axis`."""
    if eqn.invars[operand].aval.shape[own] != eqn.outvars[result].aval.shape[axis]:
        return False
    made = rowwise.Made(eqn, (), result)
    return rowwise.span(made, operand, axis, lambda x: x) is None


def _common(cases: Sequence[Skipped]) -> Skipped:
    """Returns what is known of a choice among `cases`: nothing, unless all agree."""
    return cases[0] if all(x == cases[0] for x in cases[1:]) else Skipped()


def _result(eqn: Eqn, operands: Sequence[Skipped]) -> Skipped:
    """Infers what the result of `eqn` holds in skipped rows from its operands."""
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    if not operands or not isinstance(getattr(aval, "dtype", None), np.dtype):
        return Skipped()
    type_of = lambda var: (var.aval.shape, var.aval.dtype)
    is_like = lambda i: type_of(eqn.invars[i]) == type_of(eqn.outvars[0])
    has_zero_factor = name in kinds.KEEP_ZERO and any(x.is_zero for x in operands)
    if has_zero_factor or (name == "div" and operands[0].is_zero):
        return Skipped(np.zeros((), aval.dtype))
    if (value := result_of(eqn, [x.constant for x in operands])) is not None:
        is_least = name in ("abs", "square") and value == 0
        return Skipped(value, is_least=bool(is_least))
    if name == "select_n":
        which, *cases = operands
        if which.constant is None:
            return _common(cases)
        return cases[int(which.constant)]._replace(is_least=False)
    if name in kinds.CASTS and len(operands) == 1 and is_like(0):
        return operands[0]
    if name in kinds.REARRANGING and (value := _common(operands).constant) is not None:
        return Skipped(np.real(value).astype(aval.dtype))
    for kept, other in {"add": [(0, 1), (1, 0)], "sub": [(0, 1)]}.get(name, ()):
        if operands[other].is_zero and is_like(kept):
            return Skipped(source=operands[kept].source)
    return Skipped()
