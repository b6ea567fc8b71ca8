"""Loading and storing a routine's operands, in the same way on every device."""

from collections.abc import Sequence

import numpy as np

from sparse_optax._src.rows import packing
from sparse_optax._src.rows.compiler import instructions, ir
from sparse_optax._src.rows.compiler.ir import WORD, Type, Value


def offset(f: ir.Function, start: Value, index: ir.Number, dtype: np.dtype) -> Value:
    """Returns the address of element `index`, which is even if `dtype` is packed."""
    if dtype != packing.DTYPE:
        return f.offset(start, index, dtype.itemsize)
    half = index // 2 if isinstance(index, int) else f.binary("lshr", index, 1)
    return f.offset(start, half)


def bytes_of(count: int, dtype: np.dtype) -> int:
    return count // 2 if dtype == packing.DTYPE else count * dtype.itemsize


def elements(f: ir.Function, address: Value, dtype: np.dtype, count: int) -> Value:
    """Loads and widens `count` elements. Zeros fill the vector to a power of 2."""
    lanes = ir.padded(count)
    if dtype != packing.DTYPE:
        x = f.load(Type.of(dtype, count), address)
        return widened(f, f.resized(x, lanes), dtype)
    # Each lane gets the 32 bits that hold its element, and shifts the others out.
    words = Type("i32", -(-lanes // 8))
    packed = f.resized(f.load(Type("i8", count // 2), address), 4 * (words.lanes or 1))
    x = f.assign(words, f"bitcast {packed} to {words}")
    x = f.shuffle(x, (i // 8 for i in range(lanes)))
    to_the_top = ir.vector(x.type, (28 - 4 * (i % 8) for i in range(lanes)))
    return f.binary("ashr", f.binary("shl", x, to_the_top), 28)


def widened(f: ir.Function, x: Value, dtype: np.dtype) -> Value:
    return instructions.converted(f, x, dtype, instructions.held_as(dtype))


def narrowed(f: ir.Function, x: Value, dtype: np.dtype) -> Value:
    """Undoes `widened`. `x` must be rounded already."""
    return instructions.converted(f, x, instructions.held_as(dtype), dtype)


def scalar(f: ir.Function, words: Value, number: int, dtype: np.dtype) -> Value:
    """Loads the scalar `words[number]`. Each scalar takes 4 bytes, even a boolean."""
    address = f.offset(words, number, 4)
    if dtype.kind == "b":
        return f.binary("icmp ne", f.load(WORD, address), 0)
    return f.load(Type.of(dtype), address)


def taken(
    f: ir.Function, vector: Sequence[Value], indices: Value, dtype: np.dtype
) -> Value:
    """Reads a shared `vector` at the int32 `indices`, which it clips.

    `vector` holds the address of its elements, and the index of the last one.
    """
    (data, last), lanes = vector, indices.type.lanes or 1
    indices = f.first_if("sgt", indices, 0)
    indices = f.first_if("slt", indices, f.splat(last, lanes))
    addresses = (f.offset(data, f.lane(indices, k), 4) for k in range(lanes))
    return f.packed([f.load(Type.of(dtype), address) for address in addresses])
