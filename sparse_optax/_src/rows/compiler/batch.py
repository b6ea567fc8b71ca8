"""Reading the `Batch` that a routine is called with. `native/routine.h` defines it.

A batch is a list of *entries*. Each names a stored row, and has its own rows in the
gradient and in the output.
"""

from typing import NamedTuple

import numpy as np

from sparse_optax._src.rows.compiler import ir, memory
from sparse_optax._src.rows.compiler.ir import BYTE_POINTER, INDEX, WORD, Type, Value
from sparse_optax._src.rows.programs.routine import FIRST_STORED, GRADIENT, ID, WEIGHT

# The fields of the C++ structs, in order. Each has 8 bytes.
FIELDS = (
    *("count", "rows", "sources", "targets", "weights", "gradient", "is_summed"),
    *("output", "stored", "shared", "scalars", "scratch"),
)
ARRAY_FIELDS = "data", "count", "row_bytes"
ARGUMENT = Value(BYTE_POINTER, "%batch")
LINE_BYTES = 64
_FLOAT = np.dtype(np.float32)


class Array(NamedTuple):
    """An input or output, with one row for each entry (listed id) of the batch.

    Attributes:
        numbers: Points to each entry's row number. If None, entry `i` uses row `i`.
        is_summed: For a 16-bit gradient, a run-time flag that is true if repeated ids
            have been summed, so that `data` holds float32.
        itemsize: With `is_summed`, the bytes in an element, which depend on it.
    """

    data: Value
    numbers: Value | None
    dtype: np.dtype
    width: int
    is_summed: Value | None = None
    itemsize: Value | None = None

    @property
    def row_bytes(self) -> int:
        return memory.bytes_of(self.width, self.dtype)


class Batch:
    """Writes the code that reads a batch. Create it and its arrays before any loop."""

    def __init__(self, f: ir.Function) -> None:
        self._f = f
        self.fields = {name: self._field(ARGUMENT, FIELDS, name) for name in FIELDS}
        self._last_entry = f.binary("sub", self.fields["count"], 1)

    def _field(self, structs: Value, names: tuple, name: str, number: int = 0) -> Value:
        address = self._f.offset(structs, number * len(names) + names.index(name), 8)
        is_number = name in ("count", "is_summed")
        return self._f.load(INDEX if is_number else BYTE_POINTER, address)

    def input(self, number: int, dtype: np.dtype, width: int) -> Array:
        f, fields = self._f, self.fields
        if number in (ID, WEIGHT):
            return Array(fields["rows" if number == ID else "weights"], None, dtype, 1)
        if number != GRADIENT:
            data = self._field(
                fields["stored"], ARRAY_FIELDS, "data", number - FIRST_STORED
            )
            return Array(data, fields["rows"], dtype, width)
        array = Array(fields["gradient"], fields["sources"], dtype, width)
        if dtype == _FLOAT:
            return array
        is_summed = f.binary("icmp ne", fields["is_summed"], 0)
        sizes = ir.constant(INDEX, 4), ir.constant(INDEX, dtype.itemsize)
        return array._replace(itemsize=f.select(is_summed, *sizes), is_summed=is_summed)

    def output(self, dtype: np.dtype, width: int) -> Array:
        fields = self.fields
        return Array(fields["output"], fields["targets"], dtype, width)

    def vector(self, number: int) -> tuple[Value, Value]:
        """Returns the data of a shared vector, and the index of its last element."""
        field = lambda name: self._field(
            self.fields["shared"], ARRAY_FIELDS, name, number
        )
        last = self._f.binary("sub", field("count"), 1)
        return field("data"), self._f.cast("trunc", last, "i32")

    def entry(self, start: Value, steps: int) -> Value:
        """Returns the entry `steps` after `start`, but at most the last entry."""
        entry = self._f.binary("add", start, steps)
        return self._f.first_if("ult", entry, self._last_entry)

    def row(self, array: Array, entry: Value) -> Value:
        f, number = self._f, entry
        if array.numbers:
            number = f.cast(
                "zext", f.load(WORD, f.offset(array.numbers, entry, 4)), "i64"
            )
        if array.itemsize is None:
            return f.offset(array.data, number, array.row_bytes)
        return self.element(array, array.data, f.binary("mul", number, array.width))

    def element(self, array: Array, start: Value, index: ir.Number) -> Value:
        if array.itemsize is None:
            return memory.offset(self._f, start, index, array.dtype)
        return self._f.offset(start, index, array.itemsize)

    def load(self, array: Array, addresses: list[Value], lanes: int | None) -> Value:
        """Loads `lanes` elements from `addresses[0]`, or with None, one per address."""
        f = self._f

        def load_as(dtype: np.dtype) -> Value:
            if lanes:
                return memory.elements(f, addresses[0], dtype, lanes)
            loaded = [f.load(Type.of(dtype), x) for x in addresses]
            return memory.widened(f, f.packed(loaded), dtype)

        if array.is_summed is None:
            return load_as(array.dtype)
        return f.either(
            array.is_summed, lambda: load_as(_FLOAT), lambda: load_as(array.dtype)
        )

    def store(self, array: Array, x: Value, address: Value, lanes: int) -> None:
        f = self._f
        f.store(f.resized(memory.narrowed(f, x, array.dtype), lanes), address)

    def prefetch(self, address: Value) -> None:
        to_read, into_all_caches, of_data = (ir.constant(WORD, x) for x in (0, 3, 1))
        name = "llvm.prefetch.p0i8"
        self._f.call(None, name, address, to_read, into_all_caches, of_data)
