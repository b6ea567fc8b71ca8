"""The dtypes that tables may have, and the dtypes that we compute in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_float(dtype: object) -> bool:
    """Whether our own optimizers can train this dtype."""
    floats = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64
    return dtype is not None and dtype in floats  # `np.dtype(float) == None` is true


def is_inexact(dtype: object) -> bool:
    """Whether a table may have this dtype."""
    return is_float(dtype) or dtype in (jnp.complex64, jnp.complex128)


def is_16_bit(dtype: object) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def is_8_bit_integer(dtype: object) -> bool:
    return dtype in (jnp.int8, jnp.uint8)


def has_16_bits(*trees: object) -> bool:
    return any(is_16_bit(getattr(x, "dtype", None)) for x in jax.tree.leaves(trees))


def wide_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Returns the dtype to compute in: the smallest to hold float32 and `dtypes`."""
    inexact = (widened_dtype(jnp.dtype(x)) for x in dtypes if is_inexact(x))
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *inexact))


def widened_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float32) if is_16_bit(dtype) else dtype


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if has_16_bits(x) else x
