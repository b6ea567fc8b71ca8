"""Loading and storing a routine's operands, in the same way on every device."""

from collections.abc import Sequence

import numpy as np

from sparse_optax._src.rows.compiler import instructions, ir
from sparse_optax._src.rows.compiler.ir import WORD, Type, Value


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
