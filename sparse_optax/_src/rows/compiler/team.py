"""The GPU threads that share one row, and the kernel boilerplate around them.

A *team* is up to 32 neighbouring threads of a warp, each of which is one of its
*members*. Narrow rows get small teams, so that a warp works on several rows at once.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparse_optax._src.rows.compiler import instructions, ir, memory
from sparse_optax._src.rows.compiler.ir import BYTE_POINTER, WORD, Type, Value

THREADS_PER_BLOCK = 128
_WARP = 32


class Kernel(NamedTuple):
    """A kernel's LLVM IR, and what its caller must know.

    Attributes:
        arrays: The names of the arrays that it takes, in order.
        sizes: The names of the int32 numbers in its array "sizes", in order.
    """

    text: str
    name: str
    arrays: tuple[str, ...]
    sizes: tuple[str, ...]
    team_size: int


class Chunk(NamedTuple):
    """The consecutive elements of a row that one thread works on at a time.

    Attributes:
        column: The index of the first element.
        is_own: False for a thread past the row's end, which reloads the last chunk but
            must neither store nor sum it. None if no thread is past the end.
    """

    column: Value
    is_own: Value | None


class Team:
    """Writes a kernel in which each team works on rows of `width` elements.

    Attributes:
        number: The team's index in the launch.
        member: This thread's index in the team.
        lanes: The number of elements in a chunk.
    """

    def __init__(self, width: int) -> None:
        self.f = f = ir.Function(is_aligned=True)
        self.width = width
        # A thread loads up to 4 floats (16 bytes) at once. The count must divide the
        # row's width, so that every load is aligned.
        self.lanes = next(n for n in (4, 2, 1) if width % n == 0)
        self._num_chunks = width // self.lanes
        self._size = min(ir.padded(self._num_chunks), _WARP)
        self._arrays: list[str] = []
        self._sizes: list[str] = []

        thread, block = (
            f.call(WORD, f"llvm.nvvm.read.ptx.sreg.{x}.x") for x in ("tid", "ctaid")
        )
        first = f.binary("mul", block, THREADS_PER_BLOCK // self._size)
        self.number = f.binary("add", first, f.binary("udiv", thread, self._size))
        self.member = f.binary("and", thread, self._size - 1)
        place_in_warp = f.binary("and", thread, _WARP - self._size)
        self._mask = f.binary(
            "shl", ir.constant(WORD, 2**self._size - 1), place_in_warp
        )

    def kernel(self, purpose: str, arrays: Sequence[str]) -> Kernel:
        """Returns the finished kernel. `arrays` names all that it takes, in order."""
        assert set(self._arrays) <= set(arrays), (self._arrays, arrays)
        parameters = ", ".join(f"{BYTE_POINTER} %{name}" for name in arrays)
        module = lambda name: self.f.module(f"@{name}({parameters})", "ptx_kernel")
        # XLA may confuse two kernels that have the same name, so add a hash of the IR.
        digest = hashlib.sha256(module("").encode()).hexdigest()[:12]
        name = f"sparse_optax_{purpose}_{digest}"
        return Kernel(module(name), name, tuple(arrays), tuple(self._sizes), self._size)

    def array(self, name: str) -> Value:
        self._arrays.append(name)
        return Value(BYTE_POINTER, f"%{name}")

    def size(self, name: str) -> Value:
        """Loads the size `name` at run time, so tables of any size share a kernel."""
        if name not in self._sizes:
            self._sizes.append(name)
        return self.word(self.array("sizes"), self._sizes.index(name))

    def word(self, array: Value, index: ir.Number) -> Value:
        return self.f.load(WORD, self.f.offset(array, index, 4))

    def _address(
        self, array: Value, dtype: np.dtype, row: Value, chunk: Chunk | None
    ) -> Value:
        if chunk is None:
            return self.f.offset(array, row, dtype.itemsize)
        start = self.f.offset(array, row, memory.bytes_of(self.width, dtype))
        return memory.offset(self.f, start, chunk.column, dtype)

    def load(
        self, array: Value, dtype: np.dtype, row: Value, chunk: Chunk | None = None
    ) -> Value:
        """Loads a `chunk` of `row`, or with no chunk the scalar `array[row]`."""
        f, address = self.f, self._address(array, dtype, row, chunk)
        if chunk:
            return memory.elements(f, address, dtype, self.lanes)
        return memory.widened(f, f.load(Type.of(dtype), address), dtype)

    def store(
        self,
        x: Value,
        array: Value,
        dtype: np.dtype,
        row: Value,
        chunk: Chunk | None = None,
    ) -> None:
        """Stores `x` at the place that `load` reads. One thread writes each element."""
        f = self.f
        with f.when(chunk.is_own if chunk else f.binary("icmp eq", self.member, 0)):
            address = self._address(array, dtype, row, chunk)
            f.store(memory.narrowed(f, x, dtype), address)

    @property
    def has_one_turn(self) -> bool:
        return self._num_chunks <= self._size

    @contextlib.contextmanager
    def chunks(self, carried: list[Value] | None = None) -> Iterator[Chunk]:
        """Repeats the code in the `with` block for each of this thread's chunks.

        That code may replace the items of `carried`, which pass between iterations.
        """
        f, carried = self.f, [] if carried is None else carried
        end = -(-self._num_chunks // self._size) * self._size
        with f.loop(end, self._size, carried) as loop:
            number = f.binary("add", f.cast("trunc", loop.index, "i32"), self.member)
            is_own = None
            if end > self._num_chunks:
                is_own = f.binary("icmp ult", number, self._num_chunks)
                number = f.first_if("ult", number, self._num_chunks - 1)
            carried[:] = loop.carried
            yield Chunk(f.binary("mul", number, self.lanes), is_own)
            loop.carried = list(carried)

    def zeros(self) -> Value:
        return ir.constant(Type("float", self.lanes), 0)

    def combined_if(
        self, condition: Value | None, how: str, own: Value, x: Value
    ) -> Value:
        both = instructions.combined(self.f, how, own, x)
        return both if condition is None else self.f.select(condition, both, own)

    def reduced(self, how: str, chunk: Value) -> Value:
        """Reduces all threads' chunks to one "sum" or "max", which each thread gets."""
        f, own = self.f, instructions.reduced(self.f, how, chunk)
        for bit in range(self._size.bit_length() - 1):
            partner = (ir.constant(WORD, x) for x in (1 << bit, _WARP - 1))
            name = "llvm.nvvm.shfl.sync.bfly.f32"
            other = f.call(own.type, name, self._mask, own, *partner)
            own = instructions.combined(f, how, own, other)
        return own

    def wait_for_all(self) -> None:
        """Makes each thread wait until the whole team has finished its loads."""
        if self._size > 1:
            self.f.call(None, "llvm.nvvm.bar.warp.sync", self._mask)

    def added_while(
        self,
        total: Value,
        first: Value,
        holds: Callable[[Value], Value],
        term: Callable[[Value], Value],
    ) -> Value:
        """Adds `term(i)` to `total`, from `i = first` on, for as long as `holds(i)`.

        Once `holds` is false, it must be so for each later `i`.
        """
        f, at_once = self.f, 4  # add 4 terms an iteration, so that their loads overlap

        def add(i: Value, total: Value) -> list[Value]:
            later = [f.binary("add", i, k) for k in range(1, at_once)]
            flags = list(map(holds, later))
            safe = (f.select(*x, i) for x in zip(flags, later, strict=True))
            for flag, x in zip(
                [None, *flags], list(map(term, [i, *safe])), strict=True
            ):
                total = self.combined_if(flag, "sum", total, x)
            return [f.binary("add", i, at_once), total]

        return f.while_(lambda i, _: holds(i), add, [first, total])[1]
