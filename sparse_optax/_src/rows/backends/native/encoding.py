"""Writing a `Program` as the instructions of `program.h`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows.backends.native.registers import Value, assembled
from sparse_optax._src.rows.programs.program import (
    Instruction,
    Level,
    NotLocalError,
    Program,
)

_FLOATS, _INTEGERS = ("float32", "bfloat16", "float16"), ("int32", "uint32")
_SIGN, _TRUE = 2**31, 2**32 - 1  # the sign bit, and a register's bits for True
# Where an output goes, and the level of that array. The int is the index of a stored
# array to write. None means that the output is returned as the update.
Target = tuple[int | None, Level]


class Encoder:
    """Encodes a `Program` for the native interpreter.

    Args:
        program: Its input 0 is the gradient, and input `i + 1` the stored array `i`.
        shared: The scalars and vectors that `program` reads.
        targets: A `Target` for each output.

    Attributes:
        code: The instructions, as int32 words.
        num_short: How many short registers the code uses; see `registers.py`.
        vectors: The shared vectors that the "take" instructions index.

    Raises:
        NotLocalError: For a dtype or an operation that the kernels lack.
    """

    def __init__(self, program: Program, shared: Sequence, targets: Sequence) -> None:
        self.vectors: list[jax.Array] = []
        self._shared, self._values = shared, {}  # type: ignore[var-annotated]
        values: list[Value] = []
        for x in program.instructions:
            if x.dtype.name not in (*_FLOATS, *_INTEGERS, "bool"):
                raise NotLocalError(x.dtype)
            types = [program.instructions[i].dtype for i in x.args]
            values.append(self._lower(x, [values[i] for i in x.args], types))
        writes = []
        for output, (array, level) in zip(program.outputs, targets, strict=True):
            op = "emit" if array is None else "store"
            writes.append(Value(op, level, (self._at(values[output], level),), array))
        self.code, self._scalars, self.num_short = assembled(writes)

    def scalars(self) -> jax.Array:
        """Returns the scalars as uint32 bits, to be loaded into the first registers."""

        def bits(x: Value) -> jax.Array:
            if x.op == "constant":
                return jnp.uint32(x.source)
            if x.op == "reciprocal":
                value = 1 / jax.lax.bitcast_convert_type(bits(x.source), jnp.float32)
            else:
                value = dtypes.widen(jnp.asarray(self._shared[x.source]).reshape(()))
            if value.dtype == bool:
                return value * np.uint32(_TRUE)
            return jax.lax.bitcast_convert_type(value, jnp.uint32)

        return jnp.hstack(list(map(bits, self._scalars)))

    def _once(self, *fields: Any) -> Value:
        """Returns `Value(*fields)`, cached so that equal work is encoded only once."""
        return self._values.setdefault(fields, Value(*fields))

    def _constant(self, value: float | int) -> Value:
        """Returns a constant. A float becomes float32; an int is taken as raw bits."""
        bits = value if isinstance(value, int) else np.float32(value).view(np.uint32)
        return self._once("constant", Level.TABLE, (), int(bits))

    def _at(self, value: Value, level: Level) -> Value:
        """Broadcasts `value` to `level`. A scalar is copied there by `x | x`."""
        if value.level == level:
            return value
        if value.level == Level.TABLE:
            return self._once("or", level, (value, value))
        return self._once("spread", level, (value,))

    def _op(self, op: str, *operands: Value | float) -> Value:
        args = [x if isinstance(x, Value) else self._constant(x) for x in operands]
        level = max(Level.ROW, *(x.level for x in args))
        # Multiplying by a reciprocal is several times faster, for one more rounding.
        if op == "div" and (args[1].level, level) == (Level.TABLE, Level.ELEMENT):
            reciprocal = self._once("reciprocal", Level.TABLE, (), args[1])
            return self._op("mul", args[0], reciprocal)
        op, args = _combined(op, args, level)
        args = [x if x.level == Level.TABLE else self._at(x, level) for x in args]
        return self._once(op, level, tuple(args))

    def _lower(self, x: Instruction, args: list[Value], types: list) -> Value:
        match x.op:
            case "input":
                op = "load" if x.param else "load_values"
                return self._once(op, x.level, (), x.param - 1 if x.param else None)
            case "shared":
                return self._once("shared", x.level, (), x.param)
            case "constant":
                (value,) = np.frombuffer(x.param, x.dtype)
                if x.dtype.name in _FLOATS:
                    return self._constant(float(value))
                bits = int(value) * (_TRUE if x.dtype == bool else 1)
                return self._constant(bits % 2**32)
            case "take":
                return self._take(x, args[0], types[0])
            case "spread":
                return self._at(args[0], x.level)
            case "stop_gradient":
                return args[0]
            case "select_n" if types[0].name == "bool" and len(args) == 3:
                return self._op(x.op, *args)
            case "and" | "or" | "xor":
                return self._op(x.op, *args)
            case "not":
                return self._op("xor", *args, _TRUE)
            case "ne":
                is_equal = self._lower(x._replace(op="eq"), args, types)
                return self._op("xor", is_equal, _TRUE)
            case "gt" | "ge":
                mirrored = x._replace(op="lt" if x.op == "gt" else "le")
                return self._lower(mirrored, args[::-1], types)
            case "convert":
                result = self._convert(args[0], types[0].name, x.dtype.name)
            case "sum":
                result = self._once("sum", x.level, (self._at(args[0], Level.ELEMENT),))
            case _ if types[0].name in _FLOATS:
                to_float = lambda arg, dtype: self._convert(arg, dtype.name, "float32")
                result = self._on_floats(x, *map(to_float, args, types))
            case _:
                result = self._on_integers(x.op, types[0].name, *args)
        if dtypes.is_16_bit(x.dtype):
            return self._op(f"round_to_{x.dtype.name}", result)
        return result

    def _take(self, x: Instruction, index: Value, dtype: np.dtype) -> Value:
        if x.dtype == bool:
            raise NotLocalError(x)
        if dtype.name == "uint32":
            index = self._op("select_n", self._op("int_lt", index, 0), index, _SIGN - 1)
        self.vectors.append(dtypes.widen(self._shared[x.param]))
        index = self._at(index, Level.ROW)
        return self._once("take", Level.ROW, (index,), len(self.vectors) - 1)

    def _convert(self, value: Value, source: str, target: str) -> Value:
        op, is_float = self._op, source in _FLOATS
        if source == "bool" and target != "bool":
            return op("and", value, 1.0 if target in _FLOATS else 1)
        if target == "bool":
            return op("xor", op("eq" if is_float else "int_eq", value, 0), _TRUE)
        if is_float == (target in _FLOATS):
            return value
        if is_float:
            raise NotLocalError(target)
        return op(f"from_{source}", value)

    def _on_floats(self, x: Instruction, a: Value, *rest: Value) -> Value:
        op = self._op
        match x.op:
            case "neg":
                return op("xor", a, _SIGN)
            case "abs":
                return op("and", a, _SIGN - 1)
            case "sign":
                is_signed = op("lt", 0.0, op("and", a, _SIGN - 1))
                return op("select_n", is_signed, a, op("or", op("and", a, _SIGN), 1.0))
            case "is_finite":
                return op("lt", op("and", a, _SIGN - 1), np.inf)
            case "square":
                return op("mul", a, a)
            case "rsqrt":
                return op("div", 1.0, op("sqrt", a))
            case "logistic":
                return op("div", 1.0, op("add", 1.0, op("exp", op("xor", a, _SIGN))))
            case "clamp":
                return op("min", op("max", rest[0], a), rest[1])
            case "integer_pow":
                power = self._power(a, abs(x.param))
                return op("div", 1.0, power) if x.param < 0 else power
        return op(x.op, a, *rest)

    def _power(self, base: Value, exponent: int) -> Value:
        if exponent < 2:
            return base if exponent else self._constant(1.0)
        half = self._power(self._op("mul", base, base), exponent // 2)
        return self._op("mul", base, half) if exponent % 2 else half

    def _on_integers(self, name: str, dtype: str, *args: Value) -> Value:
        op = self._op
        if dtype in _INTEGERS:
            signed = lambda x: op("xor", x, _SIGN) if dtype == "uint32" else x
            is_less = lambda a, b: op("int_lt", signed(a), signed(b))
            match name:
                case "add" | "sub" | "mul" | "eq":
                    return op(f"int_{name}", *args)
                case "lt":
                    return is_less(*args)
                case "le":
                    return op("xor", is_less(*args[::-1]), _TRUE)
                case "max":
                    return op("select_n", is_less(*args), *args)
                case "min":
                    return op("select_n", is_less(*args), *args[::-1])
        raise NotLocalError(name)


def _combined(op: str, args: list[Value], level: Level) -> tuple[str, list[Value]]:
    """Fuses `op` with the instructions that make its operands. Results are the same."""
    made_by = [x.op if x.level == level else None for x in args]
    match op, *made_by:
        case "add", "mul", "mul":
            return "mul_add_mul", [*args[0].args, *args[1].args]
        case "add", "mul", _:
            return "mul_add", [*args[0].args, args[1]]
        case "add", _, "mul":
            return "mul_add", [*args[1].args, args[0]]
        case "select_n", "eq", _, _:
            return "select_eq", [*args[0].args, *args[1:]]
    return op, args
