"""`exp`, `log` and the like for float32, built from arithmetic that works on vectors.

Exponentials and logarithms compute in float64. Plain Taylor series are then accurate
enough that nearly every result is the correctly rounded one.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sparse_optax._src.rows.compiler.terms import Term, apply, clamped, where

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_LN_2 = math.log(2)
# Adding this to a small float64 rounds it to an integer, held in the sum's lowest bits.
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS
_FAR_OUT = 200.0  # `exp` clamps `x` to +-this, where float32 already gives inf or 0


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluates a polynomial whose constant coefficient is first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _exp_minus(x: Term, subtracted: float) -> Term:
    """Returns `exp(x) - subtracted`, as `2^n * exp(rest)` for a small `rest`."""
    x = clamped(x, -_FAR_OUT, _FAR_OUT)
    shifted = x * (1 / _LN_2) + _ROUNDER
    rest = x - (shifted - _ROUNDER) * _LN_2
    biased = shifted.view(np.int64) + _EXPONENT_BIAS
    power_of_two = (biased << _MANTISSA_BITS).view(np.float64)
    growth = rest * _polynomial(rest, [1 / math.factorial(k) for k in range(1, 9)])
    return power_of_two * growth + (power_of_two - subtracted)


def _exp(x: Term) -> Term:
    return _exp_minus(x, 0)


def _expm1(x: Term) -> Term:
    return where(x.equals(0), x, _exp_minus(x, 1))


def _log(x: Term) -> Term:
    """Returns `n * log(2) + log(m)`, where `x = 2^n * m` and `m` is near 1."""
    least = _bits(math.sqrt(0.5))
    shifted = x.view(np.int64) + (_bits(1) - least)
    m = ((shifted & (2**_MANTISSA_BITS - 1)) + least).view(np.float64)
    biased = ((shifted >> _MANTISSA_BITS) + _bits(_ROUNDER)).view(np.float64)
    n = biased - (_ROUNDER + _EXPONENT_BIAS)
    s = (m - 1) / (m + 1)  # `log(m)` is `2 * atanh(s)`
    result = n * _LN_2 + s * _polynomial(s * s, [2 / k for k in range(1, 15, 2)])
    result = where(x < np.inf, result, x)
    return where(x.equals(0), -np.inf, where(x < 0, np.nan, result))


def _log1p(x: Term) -> Term:
    # Below 2^-26, `log1p(x)` rounds to `x`. Above, `1 + x` is exact in float64.
    return where(abs(x) < 2.0**-26, x, _log(1 + x))


def _tanh(x: Term) -> Term:
    growth = _expm1(x + x)
    return growth / (growth + 2)


def _cbrt(x: Term) -> Term:
    return apply("copysign", _exp(_log(abs(x)) / 3), x)


def _in_float64(fn: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *args: fn(*(x.astype(np.float64) for x in args)).astype(np.float32)


def _round(x: Term) -> Term:
    """Rounds ties to even. LLVM's own rounding would call a library on old CPUs."""
    whole_from = 2.0**23  # no float32 from here on has a fraction
    rounded = apply("copysign", abs(x) + whole_from - whole_from, x)
    return where(abs(x) < whole_from, rounded, x)


def _floor(x: Term) -> Term:
    nearest = _round(x)
    return where(nearest > x, nearest - 1, nearest)


def _pow(x: Term, y: Term) -> Term:
    """Returns `x ** y`, with the special cases of C's `pow`."""
    if y.number == 0.5:
        size = apply("sqrt", abs(x))
    elif y.number == -0.5:
        size = 1 / apply("sqrt", abs(x))
    else:
        size = _in_float64(lambda x, y: _exp(y * _log(abs(x))))(x, y)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(np.inf))
    is_whole = lambda z: _round(z).equals(z)
    is_odd = is_whole(y) & ~is_whole(y * 0.5)
    is_complex = (x < 0) & (x > -np.inf) & ~is_whole(y)
    signed = where(is_odd, apply("copysign", size, x), size)
    return where(is_one, 1, where(is_complex, np.nan, signed))


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "cbrt": _in_float64(_cbrt),
    "ceil": lambda x: -_floor(-x),
    "exp": _in_float64(_exp),
    "exp2": _in_float64(lambda x: _exp(x * _LN_2)),
    "expm1": _in_float64(_expm1),
    "floor": _floor,
    "log": _in_float64(_log),
    "log1p": _in_float64(_log1p),
    "logistic": _in_float64(lambda x: 1 / (1 + _exp(-x))),
    "pow": _pow,
    "round": _round,
    "tanh": _in_float64(_tanh),
}
