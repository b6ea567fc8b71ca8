"""Checks on the arguments of optimizers. The value of a traced one is not checked."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import dtypes, jax_internals

Scalar = jax.typing.ArrayLike
Rounding = Literal["stochastic", "nearest"]
DType = jax.typing.DTypeLike | None


def check_range(
    name: str, value: object, low: float = 0.0, high: float = math.inf, ends: str = "[)"
) -> None:
    """Raises unless `value` is a scalar from `low` to `high`. "[)" excludes `high`."""
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, but has shape {jnp.shape(value)}.")
    if hasattr(value, "dtype") and dtypes.is_16_bit(value.dtype):
        raise TypeError(
            f"{name} is {value.dtype}, which turns 0.999 into 1.0. Pass it as float32; "
            "with optax.inject_hyperparams, set hyperparam_dtype=jnp.float32."
        )
    if jax_internals.is_traced(value):
        return
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"{name} is {number:g}, but must lie in {interval}.")


def check_non_negative(**values: object) -> None:
    for name, value in values.items():
        check_range(name, value)


def as_schedule(
    value: optax.ScalarOrSchedule,
    name: str = "learning_rate",
    highest: float = math.inf,
) -> optax.Schedule:
    """Returns `value` as a schedule that checks its results lie in `[0, highest]`."""

    def checked(number: Scalar) -> Scalar:
        check_range(name, number, 0, highest, "[)" if highest == math.inf else "[]")
        return number

    if callable(value):
        return lambda count: checked(value(count))
    checked(value)
    return lambda _: value


def as_decay(
    rate: optax.Schedule, weight_decay: optax.ScalarOrSchedule
) -> optax.Schedule:
    """Returns the schedule `rate * weight_decay`: the fraction a row loses per step."""
    strength = as_schedule(weight_decay, "weight_decay")
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        return strength
    return lambda count: rate(count) * strength(count)


def check_rounding(mode: str, seed: Scalar) -> None:
    if mode not in ("stochastic", "nearest"):
        raise ValueError(
            f"rounding must be 'stochastic' or 'nearest', but is {mode!r}."
        )
    if not isinstance(seed, int) and (
        jnp.ndim(seed) != 0 or not jnp.issubdtype(jnp.result_type(seed), jnp.integer)
    ):
        raise TypeError(f"seed must be an integer, but is {seed!r}.")


def storage_dtype(name: str, dtype: DType) -> np.dtype | None:
    """Validates the `dtype` that a user chose for a state array. None is passed on."""
    if dtype is None:
        return None
    if isinstance(dtype, jax.Array):
        raise TypeError(
            f"{name} is an array: optax.inject_hyperparams calls a dtype class as if "
            f"it were a schedule. Name it by a string, as in {name}='bfloat16'."
        )
    if not dtypes.is_float(jnp.dtype(dtype)):
        raise TypeError(
            f"{name} is {jnp.dtype(dtype)}, but must be float32, float64, bfloat16, "
            "float16 or None."
        )
    return jnp.dtype(dtype)
