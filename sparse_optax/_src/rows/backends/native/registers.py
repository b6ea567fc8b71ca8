"""Putting the instructions of `program.h` in order, and giving them registers."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparse_optax._src.rows.programs.program import Level, NotLocalError

_ON_BLOCKS = (
    *("load_values", "load", "store", "emit", "take", "sum", "pow", "exp", "exp2"),
    *("expm1", "log", "log1p", "tanh", "cbrt", "floor", "ceil"),
)
OPS = (
    *_ON_BLOCKS,
    *("spread", "add", "sub", "mul", "div", "mul_add", "mul_add_mul", "max", "min"),
    *("sqrt", "eq", "lt", "le", "select_n", "select_eq", "and", "or", "xor", "int_add"),
    *("int_sub", "int_mul", "int_eq", "int_lt", "from_int32", "from_uint32"),
    *("round_to_bfloat16", "round_to_float16"),
)
# Their first two operands may change places.
_COMMUTING = ("add", "mul", "mul_add", "mul_add_mul", "max", "min", "eq", "select_eq")
_LAST_RESULT, _MAX_REGISTERS = -1, 256


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """What one instruction gives, or at `Level.TABLE` a scalar.

    Attributes:
        source: The number of the array that it reads or writes, or what the scalar is.
    """

    op: str
    level: Level
    args: tuple["Value", ...] = ()
    source: Any = None


def assembled(ends: Sequence[Value]) -> tuple[np.ndarray, list[Value], int]:
    """The code that does `ends`, its scalars, and how many registers are short."""
    needed = _in_order([end.args[0] for end in ends])
    scalars = [x for x in needed if x.level == Level.TABLE]
    scalars = scalars or [Value("constant", Level.TABLE, (), 0)]
    steps = [x for x in needed if x.level != Level.TABLE] + list(ends)
    runs: dict[Value, int] = {}
    operands: dict[Value, list] = {}
    readers = collections.defaultdict(list)
    for last, x in itertools.pairwise([ends[0], *steps]):
        goes_on = last.level == x.level and not {last.op, x.op} & {*_ON_BLOCKS}
        runs[x] = runs[last] if goes_on else len(runs)
        operands[x] = _after(last, x) if goes_on else list(x.args)
        for operand in operands[x]:
            readers[operand].append(x)

    # A register is known by whether it is long, and its number among those like it.
    places = {x: (False, i) for i, x in enumerate(scalars)}
    counts, free = [len(scalars), 0], ([], [])  # type: ignore[var-annotated]
    for x in steps:
        if readers[x] or x.op in _ON_BLOCKS:
            is_long = x.op in _ON_BLOCKS or any(runs[y] != runs[x] for y in readers[x])
            if not free[is_long]:
                free[is_long].append(counts[is_long])
                counts[is_long] += 1
            places[x] = is_long, free[is_long].pop()
        for y in dict.fromkeys(operands[x]):
            # Every chunk of a run reads the rows that it spreads.
            if (
                y
                and y.level != Level.TABLE
                and readers[y][-1] is x
                and x.op != "spread"
            ):
                free[places[y][0]].append(places[y][1])
    if sum(counts) > _MAX_REGISTERS:
        raise NotLocalError("too many registers")

    def register(x: Value | None) -> int:
        return places[x][0] * counts[0] + places[x][1] if x in places else _LAST_RESULT

    code = np.zeros((len(steps), 7), np.int32)
    for words, x in zip(code, steps, strict=True):
        own = [*map(register, operands[x])]
        words[: 3 + len(own)] = (
            OPS.index(x.op),
            x.level == Level.ELEMENT,
            register(x),
            *own,
        )
        if x.source is not None:
            words[4] = x.source
    return code.ravel(), scalars, counts[0]


def _after(last: Value, x: Value) -> list[Value | None]:
    """The operands of `x`, the first of them None if it can be the result of `last`."""
    args: list = list(x.args)
    if x.op == "mul_add_mul" and last in args[2:]:
        args = args[2:] + args[:2]
    if x.op in _COMMUTING and last is args[1]:
        args[:2] = args[1::-1]
    return [None, *args[1:]] if last is args[0] else args


def _in_order(results: Sequence[Value]) -> list[Value]:
    """What `results` need, such that runs are few and long."""
    order: list[Value] = []

    @functools.cache
    def turn(x: Value) -> int:
        """Turns go round: work on blocks, a run for rows, and one for elements."""
        earliest = max(map(turn, x.args[::-1]), default=0)
        order.append(x)
        own = 0 if x.op in _ON_BLOCKS else x.level - Level.TABLE
        return earliest + (own - earliest) % 3

    for result in results:
        turn(result)
    return sorted(order, key=turn)
