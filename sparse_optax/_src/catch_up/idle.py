"""Finding an optimizer's *idle step*: what it does to a row with no gradient.

The optimizer's program is evaluated symbolically, with zero for the gradient. Each
array must come out as a sum of terms, where a term is a `Source` times a number that
all rows share. The result of many idle steps then has the same form as that of one.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows.programs import constants
from sparse_optax._src.rows.programs.program import Expr, Level, Program
from sparse_optax._src.rows.programs.splitting import Shared

# In a dict of a table and its state arrays, this is the key of the table.
PARAMS = "table"


class Source(NamedTuple):
    """The part of a term that differs between rows.

    With `x` for the stored array named `array`, it is `x`, `sign(x)`, or `x` divided by
    the `Divisor` of the array named `over`. With no `array`, it is the constant 1.
    `str(source)` is a key in saved states, so its format must not change.
    """

    array: str | None = None
    is_sign: bool = False
    over: str | None = None

    def __str__(self) -> str:
        over = f" over {self.over}" if self.over else ""
        return f"{'sign of ' * self.is_sign}{self.array or 'one'}{over}"

    @classmethod
    def parse(cls, key: str) -> Self:
        array, _, over = key.removeprefix("sign of ").partition(" over ")
        is_sign = key.startswith("sign of ")
        return cls(None if key == "one" else array, is_sign, over or None)

    @property
    def is_plain(self) -> bool:
        return self.array is not None and not (self.is_sign or self.over)


class Divisor(NamedTuple):
    """`sqrt(factor * nu + under) + beside`, where `nu` is a row's second moment."""

    factor: Any
    under: Any
    beside: Any


class IdleStep(NamedTuple):
    """A step with a zero gradient. Its numbers are `Expr`s until `evaluated` is called.

    Attributes:
        terms: `terms[array][str(source)]` is the coefficient of `source`. A state
            array's terms add up to its new value, and the table's to its update. State
            arrays that do not change are left out.
        divisor: The divisor of every source that has an `over`.
        inside_signs: For each array `x` that appears as `sign(c * x)`, the number `c`.
    """

    terms: dict[str, dict[str, Any]]
    divisor: Divisor | None = None
    inside_signs: dict[str, Any] = {}  # noqa: RUF012

    @property
    def is_still(self) -> bool:
        return self.terms == {PARAMS: {}}

    def decay_of(self, array: str) -> Any:
        return self.terms.get(array, {}).get(array)

    def evaluated(self) -> Self:
        """Replaces each `Expr` with its value. `Split.run` must have run already."""
        nodes, tree = jax.tree.flatten(self)
        program, shared = Program.of(nodes)
        numbers = [jnp.asarray(x.value) for x in shared]
        return tree.unflatten(program.evaluate((), numbers))


class _Sum(NamedTuple):
    terms: dict[Source, Expr]
    divisor: Divisor | None = None


class _Root(NamedTuple):
    """The value `scale * divisor`, or `scale / divisor` if `is_inverse`."""

    nu: str
    divisor: Divisor
    scale: Expr
    is_inverse: bool = False


class _IsZero(NamedTuple):
    root: _Root


# What an expression evaluates to. An `Expr` is a number that all rows share, and None
# is any form that we cannot follow.
_Value = Expr | _Sum | _Root | _IsZero | None
_ONE = Source()


def _is_zero(value: _Value) -> bool:
    return isinstance(value, Expr) and value.number == 0


def _is_overflow(value: _Value) -> bool:
    if not isinstance(value, Expr) or (number := value.number) is None:
        return False
    return dtypes.is_float(value.dtype) and abs(number) >= jnp.finfo(value.dtype).max


@dataclasses.dataclass
class Reader:
    """Evaluates the expressions of one table for a zero gradient.

    Attributes:
        names: Maps the number of each input to the name of its stored array. The input
            that has no name is the gradient.
        dtype: The dtype of the shared numbers in the result.
    """

    names: Mapping[int, str]
    dtype: np.dtype

    def __post_init__(self) -> None:
        self._inside_signs: dict[str, Expr] = {}
        self._value: Callable[[Expr], _Value] = functools.cache(self._evaluate)
        # Nodes compare by identity, so the cache makes equal expressions one object.
        self._node: Callable[..., Expr] = functools.cache(Expr)
        self._zero, self._one = self._constant(0), self._constant(1)

    def is_zero(self, node: Expr) -> bool:
        return _is_zero(self._value(node))

    def idle_step(self, results: Mapping[str, Expr]) -> IdleStep | None:
        """Returns the closed form of `results` for a zero gradient, or else None."""
        sums = {name: self._as_sum(self._value(x)) for name, x in results.items()}
        if None in sums.values():
            return None
        changing = {
            name: x
            for name, x in sums.items()
            if x and (name == PARAMS or x.terms != {Source(name): self._one})
        }
        sources = {source for x in changing.values() for source in x.terms}
        roots = {x.over for x in sources} - {None}
        divisors = {x.divisor for x in changing.values()} - {None}
        only_decays = lambda name: (
            name not in (PARAMS, None)
            and (name not in changing or changing[name].terms.keys() == {Source(name)})
        )
        fading = roots | {x.array for x in sources if x.is_sign or x.over}
        involved = {*changing, *roots, *(x.array for x in sources)} - {None}
        if (
            len(roots) > 1
            or len(divisors) > 1
            or not all(map(only_decays, fading))
            or not all(dtypes.is_float(results[x].dtype) for x in involved)  # type: ignore[index]
        ):
            return None
        return IdleStep(
            {k: {str(s): c for s, c in x.terms.items()} for k, x in changing.items()},
            next(iter(divisors)) if roots else None,
            {x.array: self._inside_signs[x.array] for x in sources if x.is_sign},  # type: ignore[index, misc]
        )

    def _constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Expr:
        new = Expr.constant(value, self.dtype if dtype is None else dtype)
        return self._node(new.op, new.dtype, new.level, (), new.param)

    def _shared(self, op: str, dtype: np.dtype, *args: Expr, param: Any = None) -> Expr:
        numbers = [x.number for x in args]
        if op == "convert" and args[0].dtype == dtype:
            return args[0]
        if op == "convert" and numbers[0] is not None:
            return self._constant(numbers[0], dtype)
        if (number := constants.apply(op, numbers, dtype, param)) is not None:
            return self._constant(number, dtype)
        return self._node(op, np.dtype(dtype), Level.TABLE, args, param)

    def _wide(self, op: str, *args: Expr) -> Expr:
        """Applies `op` to shared numbers in `self.dtype`, and skips `+ 0` and `* 1`."""
        a, *rest = (self._shared("convert", self.dtype, x) for x in args)
        neutral = self._zero if op == "add" else self._one
        if rest == [neutral]:
            return a
        if a is neutral and op in ("add", "mul"):
            return rest[0]
        if a is self._zero and op in ("mul", "div"):
            return a
        return self._shared(op, self.dtype, a, *rest)

    def _evaluate(self, node: Expr) -> _Value:
        if node.op == "input":
            if node.param not in self.names:
                return self._constant(0, node.dtype)
            return _Sum({Source(self.names[node.param]): self._one})
        args = list(map(self._value, node.args))
        if node.op == "spread" or (node.op == "reduce" and _is_zero(args[0])):
            return args[0]
        if node.op in ("reduce", "take"):
            return None
        # Zero times anything, even NaN, counts as zero. `sparsify` assumes the same.
        factors = {"mul": args, "div": args[:1]}.get(node.op, [])
        if any(map(_is_zero, factors)):
            return self._constant(0, node.dtype)
        if node.op == "select_n":
            return self._chosen(*args)
        if all(isinstance(x, Expr) for x in args):
            return self._shared(node.op, node.dtype, *args, param=node.param)  # type: ignore[arg-type]
        return self._on_rows(node, *args)

    def _on_rows(self, node: Expr, a: _Value, b: _Value = None, *_: _Value) -> _Value:
        minus_one = self._constant(-1)
        match node.op, a, b:
            case "convert", _, _:
                is_same = node.dtype == node.args[0].dtype
                return a if is_same or dtypes.is_float(node.dtype) else None
            case "stop_gradient", _, _:
                return a
            case "neg", _, _:
                return self._times(a, minus_one)
            case "add", _, _:
                return self._plus(a, b)
            case "sub", _, _:
                return self._plus(a, self._times(b, minus_one))
            case "mul", _, _:
                return self._times(a, b) or self._times(b, a)
            case "div", _, _ if dtypes.is_float(node.dtype):
                inverse = self._power(b, -1)
                return self._times(a, inverse) or self._times(inverse, a)
            case "sqrt" | "rsqrt", _, _:
                return self._power(a, 0.5 if node.op == "sqrt" else -0.5)
            case "integer_pow", _, _:
                return self._power(a, node.param)
            case "pow", _, Expr():
                return self._power(a, b.number)
            case "sign", _, _ if (term := self._only_term(a)) is not None:
                name, number = term
                if self._inside_signs.setdefault(name, number) is number:
                    return _Sum({Source(name, True): self._wide("sign", number)})
            # This library's rules test for a zero divisor and for overflow. Catching up
            # has its own guards against both, so the tests can be dropped here.
            case "eq", _Root(is_inverse=False), _ if _is_zero(b):
                return _IsZero(a)  # type: ignore[arg-type]
            case "eq", _Sum(), _ if _is_overflow(b):
                return self._constant(False, bool)
        return None

    def _as_sum(self, value: _Value) -> _Sum | None:
        if isinstance(value, Expr):
            number = self._shared("convert", self.dtype, value)
            return _Sum({} if _is_zero(value) else {_ONE: number})
        return value if isinstance(value, _Sum) else None

    def _only_term(self, value: _Value) -> tuple[str, Expr] | None:
        """Returns `(name, c)` if `value` is `c` times one stored array, else None."""
        if isinstance(value, _Sum) and len(value.terms) == 1:
            ((source, number),) = value.terms.items()
            return (source.array, number) if source.is_plain else None  # type: ignore[return-value]
        return None

    def _merged(self, merge: Callable, *values: _Value) -> _Sum | None:
        """Merges sums term by term: `a * x` and `b * x` give `merge(a, b) * x`."""
        sums: list[Any] = list(map(self._as_sum, values))
        if None in sums or len(divisors := {x.divisor for x in sums} - {None}) > 1:
            return None
        terms = {
            source: merge(*(x.terms.get(source, self._zero) for x in sums))
            for source in functools.reduce(operator.or_, (x.terms for x in sums))
        }
        return _Sum(terms, next(iter(divisors), None))

    def _plus(self, a: _Value, b: _Value) -> _Value:
        a, b = (b, a) if isinstance(a, Expr) else (a, b)
        if _is_zero(b):
            return a
        if isinstance(a, _Root) and not a.is_inverse and isinstance(b, Expr):
            beside = self._wide("add", a.divisor.beside, self._wide("div", b, a.scale))
            return a._replace(divisor=a.divisor._replace(beside=beside))
        return self._merged(functools.partial(self._wide, "add"), a, b)

    def _times(self, a: _Value, b: _Value) -> _Value:
        match a, b:
            case Expr(), Expr():
                return self._wide("mul", a, b)
            case _Sum(), Expr():
                return self._merged(lambda number: self._wide("mul", number, b), a)
            case _Root(), Expr():
                return a._replace(scale=self._wide("mul", a.scale, b))
            case _Sum(), _Root(is_inverse=True) if all(x.is_plain for x in a.terms):
                terms = {x._replace(over=b.nu): c for x, c in a.terms.items()}
                return self._times(_Sum(terms, b.divisor), b.scale)
        return None

    def _power(self, base: _Value, exponent: float | None) -> _Value:
        if exponent == 1:
            return base
        if exponent == -1 and isinstance(base, Expr):
            return self._wide("div", self._one, base)
        if exponent == -1 and isinstance(base, _Root):
            scale = self._wide("div", self._one, base.scale)
            return base._replace(scale=scale, is_inverse=not base.is_inverse)
        if exponent in (0.5, -0.5) and isinstance(base, _Sum):
            terms = dict(base.terms)
            under = terms.pop(_ONE, self._zero)
            if term := self._only_term(_Sum(terms)):
                divisor = Divisor(term[1], under, self._zero)
                return _Root(term[0], divisor, self._one, bool(exponent < 0))
        return None

    def _chosen(self, which: _Value, *cases: _Value) -> _Value:
        """Evaluates a `select_n`. Returns None if the choice differs between rows."""

        def choose(*numbers: Expr) -> Expr:
            if len(set(numbers)) == 1:
                return numbers[0]
            return self._shared("select_n", numbers[0].dtype, which, *numbers)  # type: ignore[arg-type]

        if all(map(_is_zero, cases)) or all(x == cases[0] for x in cases):
            return cases[0]
        if isinstance(which, _IsZero):
            is_guard = which.root == cases[0] and _is_overflow(cases[1])
            return cases[0] if is_guard else None
        if not isinstance(which, Expr):
            return None
        if which.number is not None:
            return cases[int(which.number)]
        if all(isinstance(x, Expr) for x in cases):
            return choose(*cases)  # type: ignore[arg-type]
        return self._merged(choose, *cases)


def is_bias_correction(node: Expr) -> bool:
    """Returns whether `node` is `a` or `a / (1 - b ** count)` for constants a and b."""

    def is_one_less_power(shared: Shared) -> bool:
        match shared.made:
            case ("convert_element_type", [source]):
                return is_one_less_power(source)
            case ("sub", [one, Shared(made=("pow", [base, _]))]):
                return one.number == 1 and base.number is not None
        return False

    match node.op, node.args:
        case "convert", [source]:
            return is_bias_correction(source)
        case "mul", [a, b] if a.number is not None or b.number is not None:
            return is_bias_correction(a) and is_bias_correction(b)
        case "div", [a, Expr(op="shared") as b]:
            return a.number is not None and is_one_less_power(b.param)
    return node.number is not None
