"""Writing one function of LLVM IR as text, which is quicker than with `llvmlite.ir`.

Pointers are typed, as in `i8*`, because LLVM 15 reads no opaque pointers by default.
Later versions accept typed pointers too.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` elements."""

    element: str
    lanes: int | None = None

    @classmethod
    def of(cls, dtype: np.dtype, lanes: int | None = None) -> "Type":
        """Returns the type for `dtype`. A bfloat16 is only ever held as its bits."""
        if dtype.kind == "f":
            return cls(_FLOAT_NAMES[dtype.itemsize], lanes)
        return cls("i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}", lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


BYTE_POINTER, INDEX, WORD = Type("i8*"), Type("i64"), Type("i32")


class Value(NamedTuple):
    """A register or a constant. `str` gives its type and name, as in `i32 %v1`."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Number: TypeAlias = Value | int


def vector(type: Type, elements: Iterable[object]) -> Value:
    return Value(type, f"<{', '.join(f'{type.element} {x}' for x in elements)}>")


def constant(type: Type, number: float | np.generic) -> Value:
    if type.element in _FLOAT_NAMES.values():
        text = f"0x{np.float64(number).view(np.uint64):016X}"
    else:
        text = str(int(number))
    return vector(type, [text] * type.lanes) if type.lanes else Value(type, text)


def padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


@dataclasses.dataclass
class Loop:
    """A loop that is being written.

    Attributes:
        index: The counter.
        carried: The values that pass between iterations. The body replaces each item
            with its next value. After the loop, they hold the final values.
    """

    index: Value
    carried: list[Value]


class Function:
    """The IR of one function's body. Each method appends instructions to it.

    With `is_aligned`, each load and store promises an address that is a multiple of its
    size. A GPU would otherwise move one byte at a time.
    """

    def __init__(self, is_aligned: bool = False) -> None:
        self._alignment = "" if is_aligned else ", align 1"
        self._lines = ["entry:"]
        self._block = "entry"
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}

    def module(self, header: str, convention: str = "ccc") -> str:
        """Returns a module that defines this function, with the signature `header`."""
        first = f"define {convention} void {header} nounwind {{"
        return "\n".join([first, *self._lines, "ret void", "}", *self._declarations])

    def _new(self, type: Type) -> Value:
        return Value(type, f"%v{next(self._numbers)}")

    def assign(self, type: Type, expression: str) -> Value:
        result = self._new(type)
        self._lines.append(f"{result.name} = {expression}")
        return result

    def binary(self, op: str, a: Value, b: Number) -> Value:
        """Applies an instruction such as "add" or "icmp ult"."""
        b = constant(a.type, b) if isinstance(b, int) else b
        type = a.type._replace(element="i1") if "cmp" in op else a.type
        return self.assign(type, f"{op} {a}, {b.name}")

    def cast(self, op: str, x: Value, element: str) -> Value:
        type = x.type._replace(element=element)
        return x if type == x.type else self.assign(type, f"{op} {x} to {type}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.assign(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def first_if(self, op: str, a: Value, b: Number) -> Value:
        """Returns `a` if `icmp op` holds for `a` and `b`, and else `b`."""
        b = constant(a.type, b) if isinstance(b, int) else b
        return self.select(self.binary(f"icmp {op}", a, b), a, b)

    def call(self, result: Type | None, name: str, *args: Value) -> Value:
        types = ", ".join(str(x.type) for x in args)
        self._declarations[f"declare {result or 'void'} @{name}({types})"] = None
        expression = f"call {result or 'void'} @{name}({', '.join(map(str, args))})"
        if result:
            return self.assign(result, expression)
        self._lines.append(expression)
        return args[0]

    def shuffle(self, x: Value, lanes: Iterable[int], filler: str = "undef") -> Value:
        """Picks `lanes` of `x`. Indices past its end pick from the vector `filler`."""
        lanes = list(lanes)
        type, mask = (
            x.type._replace(lanes=len(lanes)),
            vector(Type("i32", len(lanes)), lanes),
        )
        return self.assign(type, f"shufflevector {x}, {x.type} {filler}, {mask}")

    def resized(self, x: Value, lanes: int) -> Value:
        """Drops lanes from the end of `x`, or appends zeros."""
        if (old := x.type.lanes or 1) == lanes:
            return x
        return self.shuffle(x, (min(i, old) for i in range(lanes)), "zeroinitializer")

    def lane(self, x: Value, lane: int) -> Value:
        return self.assign(Type(x.type.element), f"extractelement {x}, i32 {lane}")

    def with_lane(self, x: Value, lane: Value, scalar: Value) -> Value:
        """Sets one lane. `insertelement` at a variable index would use memory."""
        lanes = x.type.lanes or 1
        own = self.splat(self.cast("trunc", lane, "i32"), lanes)
        is_own = self.binary("icmp eq", own, vector(own.type, range(lanes)))
        return self.select(is_own, self.splat(scalar, lanes), x)

    def packed(self, scalars: list[Value]) -> Value:
        result = Value(scalars[0].type._replace(lanes=len(scalars)), "undef")
        for lane, x in enumerate(scalars):
            result = self.assign(
                result.type, f"insertelement {result}, {x}, i32 {lane}"
            )
        return result

    def splat(self, x: Value, lanes: int) -> Value:
        type = x.type._replace(lanes=lanes)
        first = self.assign(type, f"insertelement {type} undef, {x}, i32 0")
        return self.assign(
            type,
            f"shufflevector {first}, {type} undef, <{lanes} x i32> zeroinitializer",
        )

    def offset(self, pointer: Value, index: Number, stride: Number = 1) -> Value:
        if index == 0:
            return pointer
        index = constant(INDEX, index) if isinstance(index, int) else index
        distance = self.binary("mul", self.cast("zext", index, "i64"), stride)
        return self.assign(BYTE_POINTER, f"getelementptr i8, {pointer}, {distance}")

    def load(self, type: Type, pointer: Value) -> Value:
        typed = self.cast("bitcast", pointer, f"{type}*")
        return self.assign(type, f"load {type}, {typed}{self._alignment}")

    def store(self, x: Value, pointer: Value) -> None:
        typed = self.cast("bitcast", pointer, f"{x.type}*")
        self._lines.append(f"store {x}, {typed}{self._alignment}")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextlib.contextmanager
    def loop(
        self, end: Number, step: int = 1, carried: Iterable[Value] = ()
    ) -> Iterator[Loop]:
        """Repeats the code written inside, counting from 0. `end` must be positive."""
        if end == step:  # one turn needs no loop
            yield Loop(constant(INDEX, 0), list(carried))
            return
        before, body, after = self._block, self._label(), self._label()
        self._lines.append(f"br label %{body}")
        self._start(body)
        firsts, top = [constant(INDEX, 0), *carried], len(self._lines)
        own = [self._new(x.type) for x in firsts]
        loop = Loop(own[0], own[1:])
        yield loop
        following = self.binary("add nuw", loop.index, step)
        goes_on = self.binary("icmp ult", following, end)
        self._lines.append(f"br {goes_on}, label %{body}, label %{after}")
        self._carry(top, own, before, firsts, [following, *loop.carried])
        self._start(after)

    def _carry(
        self, top: int, own: list[Value], before: str, firsts: list, nexts: list
    ) -> None:
        """Inserts a phi at line `top` for each loop variable in `own`.

        A variable has its value from `firsts` in the first turn, then from `nexts`.
        """
        self._lines[top:top] = [
            f"{x.name} = phi {x.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
            for x, a, b in zip(own, firsts, nexts, strict=True)
        ]

    def while_(
        self,
        goes_on: Callable[..., Value],
        body: Callable[..., list[Value]],
        firsts: list[Value],
    ) -> list[Value]:
        """Writes a loop like `jax.lax.while_loop`, whose body may run zero times."""
        before, (test, turn, after) = self._block, (self._label() for _ in range(3))
        self._lines.append(f"br label %{test}")
        self._start(test)
        own, top = [self._new(x.type) for x in firsts], len(self._lines)
        self._lines.append(f"br {goes_on(*own)}, label %{turn}, label %{after}")
        self._start(turn)
        nexts = body(*own)
        self._lines.append(f"br label %{test}")
        self._carry(top, own, before, firsts, nexts)
        self._start(after)
        return own

    @contextlib.contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        """Emits the `with` block's code under `if condition`. None means always."""
        if condition is None:
            yield
            return
        inside, after = self._label(), self._label()
        self._lines.append(f"br {condition}, label %{inside}, label %{after}")
        self._start(inside)
        yield
        self._lines.append(f"br label %{after}")
        self._start(after)

    def either(
        self,
        condition: Value,
        if_true: Callable[[], Value],
        if_false: Callable[[], Value],
    ) -> Value:
        """Emits an if-else, and returns the value of the branch taken at run time."""
        labels, after, results = [self._label(), self._label()], self._label(), []
        self._lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, write in zip(labels, (if_true, if_false), strict=True):
            self._start(label)
            result = write()
            results.append(f"[{result.name}, %{self._block}]")
            self._lines.append(f"br label %{after}")
        self._start(after)
        return self.assign(result.type, f"phi {result.type} {', '.join(results)}")
