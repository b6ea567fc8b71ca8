"""Arithmetic that treats a sparse gradient and a dense one alike."""

from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes, sparse_grad
from sparse_optax._src.sparse_grad import is_sparse


def coalesced(grad: Any) -> Any:
    """`grad` in float32 or wider, with repeats summed and padding zeroed."""
    return grad.coalesce() if is_sparse(grad) else dtypes.widen(jnp.asarray(grad))


def values_of(grad: Any) -> jax.Array:
    """The exact values of a coalesced `grad`."""
    return sparse_grad.entries(grad).values if is_sparse(grad) else grad


def with_values(grad: Any, values: jax.Array) -> Any:
    """A coalesced `grad` with other values, whatever those hold for padding."""
    if not is_sparse(grad):
        return values
    return sparse_grad.from_entries(sparse_grad.entries(grad).with_values(values))


def scaled(grad: Any, factor: jax.Array) -> Any:
    """`coalesced(grad)` times a scalar."""
    grad = coalesced(grad)
    return with_values(grad, values_of(grad) * factor)


def sum_of_squares(grad: Any) -> jax.Array:
    values = values_of(coalesced(grad))
    return jnp.sum(jnp.square(jnp.abs(values) if jnp.iscomplexobj(values) else values))
