"""The basic operations in LLVM IR, on scalars or on vectors of any length.

No operation is fused or reordered, so every CPU gives the same bits.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows import packing
from sparse_optax._src.rows.compiler import ir
from sparse_optax._src.rows.compiler.ir import Type, Value
from sparse_optax._src.rows.programs.program import Instruction

# The instruction for floats, for signed integers, and for unsigned ones or booleans.
_BINARY = {
    **{op: (f"f{op}", op, op) for op in ("add", "sub", "mul", "and", "or", "xor")},
    **{op: (f"f{op}", f"s{op}", f"u{op}") for op in ("div", "rem")},
    **{
        op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}")
        for op in ("lt", "le", "gt", "ge")
    },
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "shift_left": ("shl",) * 3,
    "shift_right_arithmetic": ("ashr",) * 3,
    "shift_right_logical": ("lshr",) * 3,
}
_INTRINSICS = {"abs": "fabs", "copysign": "copysign", "sqrt": "sqrt"}


def apply(f: ir.Function, x: Instruction, args: Sequence[Value], of: np.dtype) -> Value:
    """Writes the elementwise instruction `x`. `of` is its first operand's dtype."""
    first = args[0]
    if x.op in _BINARY:
        return f.binary(_BINARY[x.op][{"f": 0, "i": 1}.get(of.kind, 2)], *args)
    if x.op in _INTRINSICS:
        lanes = f"v{first.type.lanes}" if first.type.lanes else ""
        name = f"llvm.{_INTRINSICS[x.op]}.{lanes}f{8 * of.itemsize}"
        return f.call(first.type, name, *args)
    match x.op:
        case "neg":
            return f.assign(first.type, f"fneg {first}")
        case "select_n":
            return f.select(first, args[2], args[1])
        case "bitcast":
            return f.cast("bitcast", first, Type.of(x.dtype).element)
    assert x.op == "convert", x.op
    return converted(f, first, of, x.dtype)


def held_as(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a value of `dtype` is held while it is worked on."""
    if dtype in (packing.DTYPE, jnp.int8):
        return np.dtype(np.int32)
    return np.dtype(np.uint32) if dtype == jnp.uint8 else dtypes.widened_dtype(dtype)


def converted(f: ir.Function, x: Value, old: np.dtype, new: np.dtype) -> Value:
    """Converts `x` to `new`. If `new` has 16 bits, `x` must be rounded already."""
    element = Type.of(new).element
    if old == new:
        return x
    if old == jnp.bfloat16:
        return f.cast("bitcast", f.binary("shl", f.cast("zext", x, "i32"), 16), element)
    if new == jnp.bfloat16:
        return f.cast(
            "trunc", f.binary("lshr", f.cast("bitcast", x, "i32"), 16), element
        )
    if old.kind == new.kind == "f":
        op = "fpext" if old.itemsize < new.itemsize else "fptrunc"
    elif old.kind == "f":
        op = "fptosi" if new.kind == "i" else "fptoui"
    elif new.kind == "f":
        op = "sitofp" if old.kind == "i" else "uitofp"
    elif old.itemsize > new.itemsize:
        op = "trunc"
    else:  # `f.cast` emits nothing between int32 and uint32
        op = "sext" if old.kind == "i" else "zext"
    return f.cast(op, x, element)


def neutral(how: str, lanes: int) -> Value:
    """Returns a vector that changes nothing when it is `combined` with another."""
    return ir.constant(Type("float", lanes), -0.0 if how == "sum" else -np.inf)


def combined(f: ir.Function, how: str, a: Value, b: Value) -> Value:
    """Returns the "sum" or the "max" of two floats. Either keeps a NaN."""
    if how == "sum":
        return f.binary("fadd", a, b)
    larger = f.select(f.binary("fcmp ogt", a, b), a, b)
    return f.select(f.binary("fcmp uno", a, a), a, larger)


def combined_by_lane(
    f: ir.Function, how: str, own: Value, x: Value, count: int
) -> Value:
    """Combines `x[i]` into `own[i % len(own)]` for each `i < count`, using `how`."""
    lanes, spare = own.type.lanes or 1, x.type.lanes or 1
    for start in range(0, count, lanes):
        picks = (i if i < count else spare for i in range(start, start + lanes))
        own = combined(f, how, own, f.shuffle(x, picks, neutral(how, spare).name))
    return own


def reduced(f: ir.Function, how: str, x: Value) -> Value:
    """Reduces `x`, whose length is a power of 2, by repeatedly combining its halves."""
    while half := (x.type.lanes or 1) // 2:
        low, high = f.shuffle(x, range(half)), f.shuffle(x, range(half, 2 * half))
        x = combined(f, how, low, high)
    return f.lane(x, 0)
