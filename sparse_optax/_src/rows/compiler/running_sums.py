"""Keeping a bag's sum in registers, until an entry of another bag comes.

To load and store the sum for each entry takes longer than the work on a short row.
"""

import contextlib
from collections.abc import Iterator

from sparse_optax._src.rows.compiler import ir
from sparse_optax._src.rows.compiler.batch import Array, Batch
from sparse_optax._src.rows.compiler.ir import Value


class RunningSums:
    """Writes a loop over a batch, which adds each entry to its row of `output`."""

    def __init__(self, f: ir.Function, batch: Batch, output: Array, chunk: int) -> None:
        self._f, self._batch, self._output = f, batch, output
        starts = range(0, output.width, chunk)
        self._counts = {start: min(chunk, output.width - start) for start in starts}
        self._sums: dict[ir.Number, Value] = {}

    @contextlib.contextmanager
    def entries(self) -> Iterator[Value]:
        """Repeats the `with` block for each entry. The block must `add` each chunk."""
        f, batch = self._f, self._batch
        first = self._loaded(batch.row(self._output, ir.constant(ir.INDEX, 0)))
        with f.loop(batch.fields["count"], 1, first) as loop:
            address = batch.row(self._output, loop.index)

            def change_rows(*held: Value) -> list[Value]:
                self._store(*held)
                return self._loaded(address)

            is_other = lambda last, *_: f.binary("icmp ne", last, address)
            _, *sums = f.while_(is_other, change_rows, loop.carried)  # at most once
            self._sums = dict(zip(self._counts, sums, strict=True))
            yield loop.index
            loop.carried = [address, *self._sums.values()]
        self._store(*loop.carried)

    def add(self, column: ir.Number, x: Value) -> None:
        self._sums[column] = self._f.binary("fadd", self._sums[column], x)

    def _loaded(self, row: Value) -> list[Value]:
        """Returns the address `row`, and then the chunks that lie there."""
        batch, output = self._batch, self._output
        load = lambda start, n: batch.load(
            output, [batch.element(output, row, start)], n
        )
        return [row, *map(load, self._counts, self._counts.values())]

    def _store(self, row: Value, *sums: Value) -> None:
        batch, output = self._batch, self._output
        for (start, count), x in zip(self._counts.items(), sums, strict=True):
            batch.store(output, x, batch.element(output, row, start), count)
