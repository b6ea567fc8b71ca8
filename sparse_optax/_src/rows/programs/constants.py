"""Elementwise primitives on numbers that are known while tracing."""

from collections.abc import Callable, Sequence

import numpy as np

from sparse_optax._src.base import jaxprs
from sparse_optax._src.base.jax_internals import Eqn

FUNCTIONS: dict[str, Callable] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "select_n": lambda which, *cases: cases[int(which)],
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def apply(
    name: str, numbers: Sequence[object], dtype: np.dtype, exponent: int | None = None
) -> np.ndarray | None:
    """Applies primitive `name` in NumPy. Gives None for an unknown name or operand."""
    if name not in FUNCTIONS or any(x is None for x in numbers):
        return None
    with np.errstate(all="ignore"):
        value = FUNCTIONS[name](*numbers, *([] if exponent is None else [exponent]))
        return np.asarray(value).astype(dtype)


def result_of(eqn: Eqn, numbers: Sequence[object]) -> np.ndarray | None:
    if eqn.primitive.name not in FUNCTIONS or jaxprs.has_options(eqn):
        return None
    dtype = eqn.outvars[0].aval.dtype
    return apply(eqn.primitive.name, numbers, dtype, eqn.params.get("y"))
