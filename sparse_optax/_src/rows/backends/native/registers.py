"""Putting the instructions of `program.h` in order, and giving them registers.

The interpreter works on a *block* of rows at a time. An instruction in `_ON_BLOCKS`
goes over the whole block. Other instructions form a *run* if they are consecutive and
of one level. A run goes over the block one *chunk* of a few vectors at a time.

A *long* register holds a block. A *short* register holds a chunk, which is enough for a
scalar or for a value that only one run uses.
"""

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
# The instructions whose first two operands may be swapped.
_COMMUTING = ("add", "mul", "mul_add", "mul_add_mul", "max", "min", "eq", "select_eq")
_LAST_RESULT, _MAX_REGISTERS = -1, 256


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """The result of one instruction or, at `Level.TABLE`, a scalar operand.

    Attributes:
        source: The index of the array that the instruction reads or writes. A constant
            keeps its bits here, and a reciprocal the `Value` to invert.
    """

    op: str
    level: Level
    args: tuple["Value", ...] = ()
    source: Any = None


def assembled(writes: Sequence[Value]) -> tuple[np.ndarray, list[Value], int]:
    """Returns the code for `writes`, its scalars, and how many registers are short."""
    needed = _in_order([write.args[0] for write in writes])
    scalars = [x for x in needed if x.level == Level.TABLE]
    scalars = scalars or [Value("constant", Level.TABLE, (), 0)]
    steps = [x for x in needed if x.level != Level.TABLE] + list(writes)
    runs: dict[Value, int] = {}
    operands: dict[Value, list] = {}
    readers = collections.defaultdict(list)
    for last, x in itertools.pairwise([writes[0], *steps]):
        in_same_run = last.level == x.level and not {last.op, x.op} & {*_ON_BLOCKS}
        runs[x] = runs[last] if in_same_run else len(runs)
        operands[x] = _operands_after(last, x) if in_same_run else list(x.args)
        for operand in operands[x]:
            readers[operand].append(x)

    # A place is `(is_long, number)`. Short and long registers are numbered apart.
    places = {x: (False, i) for i, x in enumerate(scalars)}
    counts, free = [len(scalars), 0], ([], [])  # type: ignore[var-annotated]
    for x in steps:
        if readers[x] or x.op in _ON_BLOCKS:
            is_long = x.op in _ON_BLOCKS or any(runs[y] != runs[x] for y in readers[x])
            if not free[is_long]:
                free[is_long].append(counts[is_long])
                counts[is_long] += 1
            places[x] = is_long, free[is_long].pop()
        if x.op == "spread":
            continue  # do not free the operand: every chunk of the run reads it again
        for y in dict.fromkeys(operands[x]):
            if y and y.level != Level.TABLE and readers[y][-1] is x:
                free[places[y][0]].append(places[y][1])
    if sum(counts) > _MAX_REGISTERS:
        raise NotLocalError("too many registers")

    def register(x: Value | None) -> int:
        return places[x][0] * counts[0] + places[x][1] if x in places else _LAST_RESULT

    code = np.zeros((len(steps), 7), np.int32)
    for words, x in zip(code, steps, strict=True):
        registers = list(map(register, (x, *operands[x])))
        if x.op not in OPS:
            raise NotLocalError(x.op)
        words[:2] = OPS.index(x.op), x.level == Level.ELEMENT
        words[2 : 2 + len(registers)] = registers
        if x.source is not None:
            words[4] = x.source  # the field `b` of an `Instruction`
    return code.ravel(), scalars, counts[0]


def _operands_after(last: Value, x: Value) -> list[Value | None]:
    """Returns `x`'s operands. `last` is moved first if possible, and becomes None."""
    args: list = list(x.args)
    if x.op == "mul_add_mul" and last in args[2:]:
        args = args[2:] + args[:2]
    if x.op in _COMMUTING and last is args[1]:
        args[:2] = args[1::-1]
    return [None, *args[1:]] if last is args[0] else args


def _in_order(results: Sequence[Value]) -> list[Value]:
    """Returns the values that `results` need, ordered so that runs are few and long."""
    order: list[Value] = []

    @functools.cache
    def phase(x: Value) -> int:
        """Returns when `x` runs. Phases cycle through block, row and element work."""
        earliest = max(map(phase, x.args[::-1]), default=0)
        order.append(x)
        own = 0 if x.op in _ON_BLOCKS else x.level - Level.TABLE
        return earliest + (own - earliest) % 3

    for result in results:
        phase(result)
    return sorted(order, key=phase)
