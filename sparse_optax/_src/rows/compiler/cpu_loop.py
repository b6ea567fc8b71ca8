"""A routine as a loop over a batch, for any CPU.

The loop takes a *block* of entries at a time through each of the routine's phases.
Per-row values are computed for a whole block at once, one row in each lane of a vector.
Per-element values are computed one *chunk* of a row at a time. Each load of a chunk
also prefetches the same chunk of a later entry, to keep the memory busy. A bag of
short rows takes its entries singly instead; see `running_sums.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sparse_optax._src.rows.compiler import (
    batch,
    expansion,
    instructions,
    ir,
    memory,
    phases,
)
from sparse_optax._src.rows.compiler.batch import LINE_BYTES, Array
from sparse_optax._src.rows.compiler.ir import Type, Value
from sparse_optax._src.rows.compiler.phases import Phase
from sparse_optax._src.rows.compiler.running_sums import RunningSums
from sparse_optax._src.rows.compiler.scratch import Scratch, as_words, from_words
from sparse_optax._src.rows.programs.program import Level
from sparse_optax._src.rows.programs.routine import COLUMN, FIRST_STORED, Routine

NAME = "routine"
_BLOCK = 8
# Rows are processed `_BLOCK` at a time, but singly if they have more columns than this,
# since a block of such rows would not stay in the cache.
_WIDEST_IN_BLOCKS = 1024
# The most vector operations to write out for one row, in place of a loop over it.
_MOST_UNROLLED = 256
_BYTES_AHEAD = 6144
# Every CPU sums a row in this many lanes, so that all CPUs give the same bits.
_SUM_LANES = 8


class Emitted(NamedTuple):
    """A routine's LLVM IR, and what its caller must know.

    Attributes:
        scratch_bytes: The size of `Batch.scratch`.
        entries_ahead: How many rows ahead the loop prefetches. The caller must prefetch
            that many rows before the loop starts.
    """

    text: str
    scratch_bytes: int
    entries_ahead: int


def source_of(routine: Routine, lanes: int, in_bags: bool = False) -> Emitted:
    """Returns LLVM IR for `routine`, on vectors of `lanes` elements (8 or 16).

    `in_bags` is a hint that neighbouring entries mostly share their row of the output.

    Raises:
        NotLocalError: If the routine has work that cannot be compiled.
    """
    return _Writer(routine, lanes, in_bags).source()


class _Row(NamedTuple):
    """The addresses that one pass over a row (a `Phase`) reads and writes.

    Attributes:
        number: The row's index among the rows that the loop handles together.
        inputs: The row's address in each input that the phase loads.
        ahead: For each input to prefetch, the address of a row that comes later.
        writes: For each result, its instruction, its array and the row's address there.
    """

    number: Value
    inputs: dict[int, Value]
    ahead: dict[int, Value]
    writes: list[tuple[int, Array, Value]]


def _may_start_line(array: Array, column: ir.Number) -> bool:
    """Whether `column` needs a prefetch of its own. One brings a whole cache line."""
    if not isinstance(column, int):
        return True
    return memory.bytes_of(column, array.dtype) % LINE_BYTES == 0


class _Writer:
    """Writes one routine's IR. Throughout, `i` is an instruction's index in `_code`."""

    def __init__(self, routine: Routine, lanes: int, in_bags: bool) -> None:
        self._routine, self._chunk, self._f = routine, lanes, ir.Function()
        program = expansion.expanded(routine.program)
        self._code, self._outputs = program.instructions, program.outputs
        shared, self._phases = phases.of(program)
        keeps_sums = in_bags and self._keeps_sums()
        self._block = 1 if keeps_sums or routine.width > _WIDEST_IN_BLOCKS else _BLOCK
        self._batch = own = batch.Batch(self._f)
        self._scratch = Scratch(
            self._f, own.fields["scratch"], self._block, routine.width
        )

        width_at = lambda level: routine.width if level == Level.ELEMENT else 1
        live = (i for x in self._phases for i in x.on_rows + x.on_elements)
        self._inputs = {
            i: own.input(x.param[0], x.param[1], width_at(x.level))
            for i in dict.fromkeys(live)
            if (x := self._code[i]).op == "input" and x.param[0] != COLUMN
        }
        self._written = [
            own.output(dtype, width_at(level))
            if array is None
            else own.input(FIRST_STORED + array, dtype, width_at(level))
            for array, dtype, level in routine.writes
        ]
        self._sums = (
            RunningSums(self._f, own, self._written[0], lanes) if keeps_sums else None
        )
        self._unfetched = {i for i, x in self._inputs.items() if x.numbers}
        fetched = (self._inputs[i] for i in self._unfetched)
        row_bytes = sum(x.row_bytes for x in fetched)
        self._ahead = int(np.clip(_BYTES_AHEAD // (row_bytes + LINE_BYTES), 3, 32))
        if keeps_sums:  # its entries pass twice as fast, and memory needs as long
            self._ahead *= 2

        self._scalars = routine.program.shared_by("shared")
        takes = enumerate(routine.program.shared_by("take"))
        self._vectors = {param: own.vector(number) for number, param in takes}
        # The value of each instruction: a scalar if it is the same for all rows, or
        # else a vector with one lane for each row.
        self._values: dict[int, Value] = {}
        for i in shared:
            self._values[i] = self._computed(i, None, self._values.__getitem__)

    def source(self) -> Emitted:
        with self._sums.entries() if self._sums else self._blocks() as first:
            for phase in self._phases:
                self._on_block(phase, first)
                self._on_each_row(phase, first)
        text = self._f.module(f"@{NAME}({batch.ARGUMENT})")
        return Emitted(text, self._scratch.size, self._ahead)

    @contextlib.contextmanager
    def _blocks(self) -> Iterator[Value]:
        with self._f.loop(self._batch.fields["count"], self._block) as blocks:
            yield blocks.index

    def _computed(
        self, i: int, lanes: int | None, operand: Callable[[int], Value]
    ) -> Value:
        x = self._code[i]
        if x.op == "constant":
            return ir.constant(
                Type.of(x.dtype, lanes), np.frombuffer(x.param, x.dtype)[0]
            )
        if x.op == "shared":
            words, number = self._batch.fields["scalars"], self._scalars.index(x.param)
            return memory.scalar(self._f, words, number, x.dtype)
        first, *rest = x.args
        if x.op == "take":
            return memory.taken(
                self._f, self._vectors[x.param], operand(first), x.dtype
            )
        # Keep a condition that all rows share scalar, so that LLVM branches on it.
        is_branch = x.op == "select_n" and self._code[first].level == Level.TABLE
        args = [
            self._values[first] if is_branch else operand(first),
            *map(operand, rest),
        ]
        return instructions.apply(self._f, x, args, self._code[first].dtype)

    def _spread(self, i: int, lanes: int, row: Value | None = None) -> Value:
        """Fills a vector with instruction `i`'s scalar, which may depend on `row`."""
        f, x = self._f, self._code[i]
        if x.op == "constant":
            return self._computed(i, lanes, self._values.__getitem__)
        if row and x.level == Level.ROW:
            scalar = self._scratch.load(x, None, row)
        else:
            scalar = as_words(f, self._values[i])
        return from_words(f, f.splat(scalar, lanes), x.dtype)

    def _outputs_of(self, phase: Phase) -> tuple[int, ...]:
        return self._outputs if phase is self._phases[-1] else ()

    def _on_block(self, phase: Phase, first: Value) -> None:
        """Computes per-row values, one per lane. Unused lanes repeat the last row."""
        own, lanes = self._batch, self._block

        @functools.cache
        def operand(i: int) -> Value:
            is_shared = self._code[i].level == Level.TABLE
            return self._spread(i, lanes) if is_shared else self._values[i]

        entries = functools.cache(lambda: [own.entry(first, k) for k in range(lanes)])
        for i in phase.on_rows:
            if array := self._inputs.get(i):
                addresses = [own.row(array, entry) for entry in entries()]
                self._values[i] = own.load(array, addresses, None)
            elif self._code[i].op == "input":
                # This input is the column index, which is 0 in rows of width 1.
                self._values[i] = ir.constant(Type("i32", lanes), 0)
            else:
                self._values[i] = self._computed(i, lanes, operand)

        read = (
            j for i in phase.on_elements + phase.reductions for j in self._code[i].args
        )
        for i in (*read, *self._outputs_of(phase)):
            if (x := self._code[i]).level == Level.ROW and x not in self._scratch:
                self._scratch.save(x, self._values[i])

    def _on_each_row(self, phase: Phase, first: Value) -> None:
        f, block = self._f, self._block
        left = f.binary("sub", self._batch.fields["count"], first)
        blanks = [ir.constant(Type("float", block), 0)] * len(phase.reductions)
        count = 1 if block == 1 else f.first_if("ult", left, block)
        with f.loop(count, carried=blanks) as rows:
            row = self._addresses(phase, rows.index, f.binary("add", first, rows.index))
            partials = self._on_chunks(phase, row)
            for i, array, address in row.writes:
                if array.width == 1:
                    self._write(array, self._spread(i, 1, rows.index), address, 1)
            for k, i in enumerate(phase.reductions):
                total = instructions.reduced(f, self._code[i].param, partials[k])
                rows.carried[k] = f.with_lane(rows.carried[k], rows.index, total)
        self._values.update(zip(phase.reductions, rows.carried, strict=True))

    def _keeps_sums(self) -> bool:
        """Whether to use `RunningSums`, for which rows go singly and not in blocks."""
        routine, (phase, *later) = self._routine, self._phases
        # A CPU has twice as many vector registers as lanes, and the sums may fill half.
        chunks = -(-routine.width // self._chunk)
        fits = (
            chunks <= self._chunk and chunks * len(phase.on_elements) <= _MOST_UNROLLED
        )
        needs_blocks = later or any(self._code[i].op != "input" for i in phase.on_rows)
        is_sum = routine.accumulates and routine.writes[0].level == Level.ELEMENT
        return is_sum and fits and not needs_blocks

    def _addresses(self, phase: Phase, number: Value, entry: Value) -> _Row:
        """Finds one row's addresses, and may prefetch the end of a later row."""
        own, later = self._batch, self._batch.entry(entry, self._ahead)
        loaded = [i for i in phase.on_elements if i in self._inputs]
        short = [i for i, array in self._inputs.items() if array.width == 1]
        fetched = [i for i in (*loaded, *short) if i in self._unfetched]
        self._unfetched.difference_update(fetched)
        ahead = {i: own.row(self._inputs[i], later) for i in fetched}
        for i, address in ahead.items():
            array = self._inputs[i]
            size = array.row_bytes
            # A row that starts inside a cache line may reach into one more line.
            if array.width == 1 or (size % LINE_BYTES and LINE_BYTES % size):
                own.prefetch(own.element(array, address, array.width - 1))
        pairs = zip(self._outputs_of(phase), self._written, strict=False)
        writes = [(i, array, own.row(array, entry)) for i, array in pairs]
        inputs = {i: own.row(self._inputs[i], entry) for i in loaded}
        return _Row(number, inputs, ahead, writes)

    def _on_chunks(self, phase: Phase, row: _Row) -> list[Value]:
        """Goes over one row. Returns a vector of partial results for each reduction."""
        width, chunk = self._routine.width, self._chunk
        whole = width - width % chunk
        hows = (self._code[i].param for i in phase.reductions)
        partials = [instructions.neutral(how, _SUM_LANES) for how in hows]
        if self._sums:  # a loop could not pick a register for each chunk
            for start in range(0, whole, chunk):
                partials = self._on_chunk(phase, row, start, chunk, partials)
        elif whole:
            with self._f.loop(whole, chunk, partials) as loop:
                loop.carried = self._on_chunk(
                    phase, row, loop.index, chunk, loop.carried
                )
            partials = loop.carried
        if width > max(whole, 1):
            partials = self._on_chunk(phase, row, whole, width - whole, partials)
        return partials

    def _on_chunk(
        self,
        phase: Phase,
        row: _Row,
        column: ir.Number,
        count: int,
        partials: list[Value],
    ) -> list[Value]:
        f, own, lanes = self._f, self._batch, ir.padded(count)
        values: dict[int, Value] = {}

        def operand(i: int) -> Value:
            x = self._code[i]
            if i not in values and x.level == Level.ELEMENT:
                saved = self._scratch.load(x, lanes, row.number, column)
                values[i] = from_words(f, saved, x.dtype)
            elif i not in values:
                values[i] = self._spread(i, lanes, row.number)
            return values[i]

        # Load first, since a load may branch, and LLVM optimizes less across a branch.
        for i in sorted(phase.on_elements, key=lambda i: i not in self._inputs):
            if array := self._inputs.get(i):
                if i in row.ahead and _may_start_line(array, column):
                    own.prefetch(own.element(array, row.ahead[i], column))
                address = own.element(array, row.inputs[i], column)
                values[i] = own.load(array, [address], count)
            elif self._code[i].op == "input":  # `COLUMN`: each element's index
                index = (
                    ir.constant(ir.INDEX, column) if isinstance(column, int) else column
                )
                start = f.splat(f.cast("trunc", index, "i32"), lanes)
                values[i] = f.binary("add", start, ir.vector(start.type, range(lanes)))
            else:
                values[i] = self._computed(i, lanes, operand)
            if any(i in later.restored for later in self._phases):
                self._scratch.save(self._code[i], values[i], row.number, column)
        for i, array, address in row.writes:
            if self._sums:
                self._sums.add(column, operand(i))
            elif array.width > 1:
                self._write(
                    array, operand(i), own.element(array, address, column), count
                )
        reductions = (self._code[i] for i in phase.reductions)
        return [
            instructions.combined_by_lane(f, x.param, so_far, operand(x.args[0]), count)
            for x, so_far in zip(reductions, partials, strict=True)
        ]

    def _write(self, array: Array, x: Value, address: Value, count: int) -> None:
        if self._routine.accumulates:
            x = self._f.binary("fadd", self._batch.load(array, [address], count), x)
        self._batch.store(array, x, address, count)
