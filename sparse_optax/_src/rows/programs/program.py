"""Expressions on the rows of one table, and running them in JAX."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.rows import shards

# The elementwise functions that a program may use, by the names of their primitives.
ELEMENTWISE: dict[str, Callable] = {
    name: getattr(lax, name)
    for name in (
        *("abs", "add", "cbrt", "ceil", "clamp", "div", "eq", "exp", "exp2", "expm1"),
        *("floor", "ge", "gt", "is_finite", "le", "log", "log1p", "logistic", "lt"),
        *("max", "min", "mul", "ne", "neg", "pow", "rem", "rsqrt", "select_n"),
        *("shift_left", "shift_right_arithmetic", "shift_right_logical", "sign"),
        *("sqrt", "square", "stop_gradient", "sub", "tanh"),
    )
} | {name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")}
ELEMENTWISE["round"] = jnp.round  # a tie goes to the even neighbour

# For `is_scaling`: the operands that keep a result a multiple of input 0. "x" is such a
# multiple and "c" a number that all rows share, so "div" allows x / c but not c / x.
_SCALINGS = {"mul": ("xc", "cx"), "div": ("xc",), "neg": ("x",), "select_n": ("cxx",)}


class NotLocalError(Exception):
    """Raised for work that no `Program` can do. The caller then uses gathered rows.

    Attributes:
        tables: The tables whose rows the work is on, if they are known.
        eqn: The equation that does the work, if it is known.
    """

    tables: frozenset = frozenset()
    eqn: Any = None


class Level(enum.IntEnum):
    """Whether a value has one number for the whole table, each row or each element."""

    TABLE = enum.auto()
    ROW = enum.auto()
    ELEMENT = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Expr:
    """An expression on the rows of a table, as a node in a graph of operations.

    Attributes:
        op: One of `ELEMENTWISE`, or "bitcast", "convert", "integer_pow", "spread" (from
            a row to its elements), "reduce" (a row to a number), "take" (from a shared
            vector), or a leaf: "input", "shared" or "constant".
        param: The exponent of "integer_pow", "sum" or "max" for "reduce", the index of
            an "input", the array of "shared" or "take", or the bytes of a "constant".
        table: The table whose rows the expression depends on, if any.
    """

    op: str
    dtype: np.dtype
    level: Level
    args: tuple["Expr", ...] = ()
    param: Any = None
    table: Hashable = None

    @classmethod
    def constant(cls, value: ArrayLike, dtype: DTypeLike) -> Self:
        bits = np.asarray(value).astype(dtype).tobytes()
        return cls("constant", np.dtype(dtype), Level.TABLE, param=bits)

    @property
    def number(self) -> Any:
        is_constant = self.op == "constant"
        return np.frombuffer(self.param, self.dtype)[0] if is_constant else None


class Instruction(NamedTuple):
    op: str
    dtype: np.dtype
    level: Level
    args: tuple[int, ...]
    param: Any


@dataclasses.dataclass(frozen=True)
class Program:
    """Instructions in running order, with no duplicates. Programs compare by value."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, outputs: Sequence[Expr]) -> tuple[Self, list[Any]]:
        """Returns the program for `outputs`, and the shared arrays that it reads."""
        instructions: dict[Instruction, int] = {}
        shared: dict[Any, int] = {}

        @functools.cache
        def position(node: Expr) -> int:
            param = node.param
            if node.op in ("shared", "take"):
                param = shared.setdefault(param, len(shared))
            args = tuple(map(position, node.args))
            own = Instruction(node.op, node.dtype, node.level, args, param)
            return instructions.setdefault(own, len(instructions))

        results = tuple(map(position, outputs))
        return cls(tuple(instructions), results), list(shared)

    @property
    def inputs(self) -> set[int]:
        return {x.param for x in self.instructions if x.op == "input"}

    def shared_by(self, op: str) -> list[int]:
        return sorted({x.param for x in self.instructions if x.op == op})

    @property
    def is_scaling(self) -> bool:
        """Whether the program only multiplies input 0 by a number that rows share."""
        shared, scaled = set(), set()
        for i, (op, _, _, args, param) in enumerate(self.instructions):
            kinds = "".join(
                "x" if x in scaled else "c" if x in shared else "?" for x in args
            )
            if (op, param) == ("input", 0) or kinds in _SCALINGS.get(op, ()):
                scaled.add(i)
            elif op not in ("input", "take", "spread", "reduce") and set(kinds) <= {
                "c"
            }:
                shared.add(i)
        return len(self.outputs) == 1 and self.outputs[0] in scaled

    def evaluate(self, inputs: Sequence, shared: Sequence, reduce: Any = None) -> list:
        """Runs the program in JAX. `inputs[0]` must have the full shape of the rows.

        `reduce(x, how)` must reduce each row of `x`, where `how` is "sum" or "max".
        """
        values: list[jax.Array] = []
        for op, dtype, _, positions, param in self.instructions:
            args = [values[i] for i in positions]
            match op:
                case "input":
                    value = inputs[param]
                case "shared":
                    value = shared[param].reshape(())
                case "constant":
                    value = jnp.asarray(np.frombuffer(param, dtype)[0])
                case "take":
                    value = shards.take(shared[param], *args)
                case "spread":
                    value = jnp.broadcast_to(args[0], inputs[0].shape)
                case "reduce":
                    value = reduce(*args, param)
                case "convert":
                    value = args[0]
                case "bitcast":
                    value = lax.bitcast_convert_type(args[0], dtype)
                case "integer_pow":
                    value = lax.integer_pow(args[0], param)
                case _:
                    value = ELEMENTWISE[op](*jnp.broadcast_arrays(*args))
            values.append(value.astype(dtype))
        return [values[i] for i in self.outputs]
