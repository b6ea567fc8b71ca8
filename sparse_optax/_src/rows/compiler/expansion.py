"""Rewriting a program in the basic operations of `instructions.py`, with XLA's results.

A narrow float or integer is computed as a 32-bit one of the same value. To remember how
an input is stored, its `param` becomes a pair: its position, and its stored dtype.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows import packing, rounding
from sparse_optax._src.rows.compiler import elementary, instructions
from sparse_optax._src.rows.compiler.terms import (
    COMPARISONS,
    Draft,
    Term,
    apply,
    where,
)
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Instruction, NotLocalError, Program

DTYPES = "float32", "bfloat16", "float16", "int32", "uint32", "int8", "uint8", "bool"
_BASIC = *COMPARISONS, "add", "sub", "mul", "and", "or", "xor"
_BASIC_ON_FLOATS = "abs", "neg", "sqrt"
# These operations only copy a value, so their narrow results need no rounding.
_MOVES = "input", "shared", "constant", "take", "spread", "select_n", "stop_gradient"


def expanded(program: Program) -> Program:
    """Returns `program` in basic operations. Some of its instructions may be unused.

    Raises:
        NotLocalError: For a dtype or an operation that cannot be compiled.
    """
    draft = Draft()
    return draft.program(_expand_into(draft, program))


def _expand_into(
    draft: Draft, program: Program, inputs: Sequence[Term] = ()
) -> list[Term]:
    terms: list[Term] = []
    for x in program.instructions:
        is_packed_input = x.op == "input" and x.dtype == packing.DTYPE
        if x.dtype.name not in DTYPES and not is_packed_input:
            raise NotLocalError(x.dtype)
        if x.op == "input" and inputs:
            term = inputs[x.param]
        else:
            term = _expanded(draft, x, [terms[i] for i in x.args])
        if dtypes.is_16_bit(x.dtype) and x.op not in _MOVES:
            if x.op == "bitcast":
                raise NotLocalError(x)
            (term,) = _expand_into(draft, _cast_to(x.dtype), [term])
        if dtypes.is_8_bit_integer(x.dtype) and x.op not in _MOVES:
            term = _low_byte(term, is_signed=x.dtype.kind == "i")
        terms.append(term)
    return [terms[i] for i in program.outputs]


def _low_byte(x: Term, is_signed: bool) -> Term:
    """Wraps `x` around, as an integer of 8 bits would."""
    return apply("shift_right_arithmetic", x << 24, 24) if is_signed else x & 255


@functools.cache
def _cast_to(dtype: np.dtype) -> Program:
    like = jax.ShapeDtypeStruct((2,), np.float32)
    cast = lambda x: rounding.round_with_bits(dtype, x, rounding.PLAIN, np.uint32(0))
    return Program.of(splitting.of_rule(cast, [like]).outputs)[0]


def _expanded(draft: Draft, x: Instruction, args: list[Term]) -> Term:
    dtype = instructions.held_as(x.dtype)
    match x.op:
        case "input":
            return draft.add(x.op, dtype, x.level, param=(x.param, x.dtype))
        case "shared" | "reduce":
            return draft.add(x.op, dtype, x.level, args, x.param)
        case "constant":
            return draft.constant(np.frombuffer(x.param, x.dtype), dtype)
        case "take" if dtype.kind != "b":
            return draft.add(x.op, dtype, x.level, args, x.param)
        case "spread" | "stop_gradient":
            return args[0]
        case "bitcast":
            return args[0].view(dtype)
        case "convert":
            return _converted(args[0], x.dtype)
        case "select_n":
            which, result, *others = args
            for number, case in enumerate(others, 1):
                is_chosen = which if which.dtype == bool else which >= number
                result = where(is_chosen, case, result)
            return result
        case "integer_pow":
            return _integer_pow(args[0], x.param)
        case "pow" if args[1].number in range(-4, 5):
            return _integer_pow(args[0], int(args[1].number))
        case "pow":
            args = [args[0], args[1].astype(np.float32)]
        case "shift_right_arithmetic" | "shift_right_logical" if x.dtype.itemsize == 1:
            # The bits above the byte are the ones that get shifted in.
            args = [_low_byte(args[0], x.op == "shift_right_arithmetic"), args[1]]
    is_float = args[0].dtype.kind == "f"
    if x.op in _BASIC or (is_float and x.op in _BASIC_ON_FLOATS):
        return apply(x.op, *args)
    if function := (_ON_FLOATS if is_float else _ON_INTEGERS).get(x.op):
        return function(*args)
    raise NotLocalError(x.op)


def _converted(x: Term, dtype: np.dtype) -> Term:
    if dtype.kind == "b":
        return x.differs(0)
    held = instructions.held_as(dtype)
    if x.dtype.kind != "f" or held.kind == "f":
        return x.astype(held)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    in_range = where(x.equals(x), x.astype(held), 0)
    return where(x <= least, least, where(x >= most, most, in_range))


def _integer_pow(x: Term, exponent: int) -> Term:
    if exponent < 0:
        return 1 / _integer_pow(x, -exponent)
    if exponent < 2:
        return x if exponent else x.draft.constant(1, x.dtype)
    half = _integer_pow(x * x, exponent // 2)
    return x * half if exponent % 2 else half


def _extreme(comparison: str, a: Term, b: Term) -> Term:
    """Returns the larger or the smaller of two terms, or NaN if either is NaN."""
    if b.number is not None:
        a, b = b, a  # the NaN test of `a` below folds away if `a` is a constant
    result = where(apply(comparison, a, b), a, b)
    return where(a.equals(a), result, a) if a.dtype.kind == "f" else result


_maximum, _minimum = (
    functools.partial(_extreme, "gt"),
    functools.partial(_extreme, "lt"),
)


def _quotient(a: Term, b: Term) -> Term:
    """Divides floats. Like XLA, it multiplies by the reciprocal of a constant."""
    if b.number is not None and 2.0**-126 <= abs(float(b.number)) <= 2.0**126:
        return a * (1 / b)
    return apply("div", a, b)


def _safe_divisor(a: Term, b: Term) -> Term:
    """Returns `b`, or 1 where dividing the integer `a` by it would trap."""
    if b.number is not None and b.number > 0:
        return b
    traps = b.equals(0)
    if a.dtype.kind == "i":
        traps |= b.equals(-1) & a.equals(np.iinfo(a.dtype).min)
    return where(traps, 1, b)


def _shifted(op: str, x: Term, amount: Term) -> Term:
    """Shifts by any amount. LLVM leaves a shift by 32 or more undefined."""
    is_short = (amount >= 0) & (amount < 32)
    if op == "shift_right_arithmetic":
        return apply(op, x, where(is_short, amount, 31))
    return where(is_short, apply(op, x, amount), 0)


_ON_ALL: dict[str, Callable[..., Term]] = {
    "clamp": lambda low, x, high: _minimum(_maximum(low, x), high),
    "max": _maximum,
    "min": _minimum,
    "square": lambda x: x * x,
}
_ON_FLOATS: dict[str, Callable[..., Term]] = {
    **_ON_ALL,
    **elementary.FUNCTIONS,
    "div": _quotient,
    "is_finite": lambda x: abs(x) < np.inf,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sign": lambda x: where(abs(x) > 0, apply("copysign", 1, x), x),
}
_ON_INTEGERS: dict[str, Callable[..., Term]] = {
    **_ON_ALL,
    **{
        f"shift_{kind}": functools.partial(_shifted, f"shift_{kind}")
        for kind in ("left", "right_arithmetic", "right_logical")
    },
    "abs": lambda x: where(x < 0, 0 - x, x),
    "div": lambda a, b: where(b.equals(0), -1, a / _safe_divisor(a, b)),
    "neg": lambda x: 0 - x,
    "not": lambda x: ~x,
    "rem": lambda a, b: where(b.equals(0), a, apply("rem", a, _safe_divisor(a, b))),
    "sign": lambda x: where(x < 0, -1, (x > 0).astype(x.dtype)),
}
