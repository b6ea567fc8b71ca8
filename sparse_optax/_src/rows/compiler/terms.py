"""Building a program with Python's operators."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.typing import DTypeLike

from sparse_optax._src.rows.programs import constants
from sparse_optax._src.rows.programs.program import Instruction, Level, Program

COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
Operand: TypeAlias = "Term | float"


class Draft:
    """The instructions of a program that is being built, with no repeats."""

    def __init__(self) -> None:
        self._positions: dict[Instruction, int] = {}

    def add(
        self,
        op: str,
        dtype: DTypeLike,
        level: Level,
        args: Sequence["Term"] = (),
        param: Hashable = None,
    ) -> "Term":
        positions = tuple(x.position for x in args)
        new = Instruction(op, np.dtype(dtype), level, positions, param)
        return Term(self, new, self._positions.setdefault(new, len(self._positions)))

    def constant(self, value: float | np.ndarray, dtype: DTypeLike) -> "Term":
        bits = np.asarray(value).astype(dtype).tobytes()
        return self.add("constant", dtype, Level.TABLE, param=bits)

    def program(self, outputs: Sequence["Term"]) -> Program:
        return Program(tuple(self._positions), tuple(x.position for x in outputs))


def _operator(op: str, is_reflected: bool = False) -> Callable[..., "Term"]:
    return lambda a, b: apply(op, b, a) if is_reflected else apply(op, a, b)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """The result of one instruction of a `Draft`."""

    draft: Draft
    instruction: Instruction
    position: int

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_logical")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def __invert__(self) -> "Term":
        return self ^ -1

    @property
    def dtype(self) -> np.dtype:
        return self.instruction.dtype

    @property
    def number(self) -> Any:
        if self.instruction.op != "constant":
            return None
        return np.frombuffer(self.instruction.param, self.dtype)[0]

    def _as(self, op: str, dtype: DTypeLike) -> "Term":
        if self.dtype == dtype:
            return self
        return self.draft.add(op, dtype, self.instruction.level, [self])

    def astype(self, dtype: DTypeLike) -> "Term":
        """Converts the value. A float that becomes an integer must be in its range."""
        return self._as("convert", dtype)

    def view(self, dtype: DTypeLike) -> "Term":
        return self._as("bitcast", dtype)


def _alike(operands: Sequence[Operand]) -> list[Term]:
    like = next(x for x in operands if isinstance(x, Term))
    constant = functools.partial(like.draft.constant, dtype=like.dtype)
    return [x if isinstance(x, Term) else constant(x) for x in operands]


def apply(op: str, *operands: Operand) -> Term:
    """Applies a basic operation to operands of one dtype."""
    args = _alike(operands)
    draft, dtype = args[0].draft, args[0].dtype
    result = np.dtype(bool) if op in COMPARISONS else dtype
    if op != "div" or dtype.kind == "f":  # NumPy would divide integers as floats
        number = constants.apply(op, [x.number for x in args], result)
        if number is not None:
            return draft.constant(number, result)
    return draft.add(op, result, max(x.instruction.level for x in args), args)


def where(condition: Term, if_true: Operand, if_false: Operand) -> Term:
    cases = _alike([if_false, if_true])
    if condition.number is not None:
        return cases[bool(condition.number)]
    args = [condition, *cases]
    level = max(x.instruction.level for x in args)
    return condition.draft.add("select_n", cases[0].dtype, level, args)


def clamped(x: Term, low: float, high: float) -> Term:
    """Limits `x` to a range, but leaves NaN as it is."""
    x = where(x < low, low, x)
    return where(x > high, high, x)
