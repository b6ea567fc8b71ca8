"""Where a routine keeps values between its passes over a block of rows."""

import numpy as np

from sparse_optax._src.rows.compiler import ir
from sparse_optax._src.rows.compiler.batch import LINE_BYTES
from sparse_optax._src.rows.compiler.ir import WORD, Type, Value
from sparse_optax._src.rows.programs.program import Instruction, Level


class Scratch:
    """Gives each instruction that is saved its own place in `Batch.scratch`.

    Attributes:
        size: The bytes that are used so far.
    """

    def __init__(self, f: ir.Function, start: Value, rows: int, width: int) -> None:
        self._f, self._start, self._rows = f, start, rows
        self._width = _round_up(width, LINE_BYTES // 4)  # so that whole vectors fit
        self._offsets: dict[Instruction, int] = {}
        self.size = 0

    def __contains__(self, x: Instruction) -> bool:
        return x in self._offsets

    def save(
        self, x: Instruction, value: Value, row: ir.Number = 0, column: ir.Number = 0
    ) -> None:
        self._f.store(as_words(self._f, value), self._address(x, row, column))

    def load(
        self, x: Instruction, lanes: int | None, row: Value, column: ir.Number = 0
    ) -> Value:
        """Loads saved values. Booleans come back 32 bits wide; see `from_words`."""
        type = WORD if x.dtype.kind == "b" else Type.of(x.dtype)
        return self._f.load(type._replace(lanes=lanes), self._address(x, row, column))

    def _address(self, x: Instruction, row: ir.Number, column: ir.Number) -> Value:
        f, itemsize = self._f, max(x.dtype.itemsize, 4)
        row_bytes = itemsize * (self._width if x.level == Level.ELEMENT else 1)
        if x not in self:
            self._offsets[x] = self.size
            self.size += _round_up(self._rows * row_bytes, LINE_BYTES)
        start = f.offset(self._start, self._offsets[x])
        return f.offset(f.offset(start, row, row_bytes), column, itemsize)


def as_words(f: ir.Function, x: Value) -> Value:
    """Makes booleans 32 bits wide, which is how a CPU's vectors hold them."""
    return f.cast("sext", x, "i32") if x.type.element == "i1" else x


def from_words(f: ir.Function, x: Value, dtype: np.dtype) -> Value:
    return f.binary("icmp slt", x, 0) if dtype.kind == "b" else x


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
