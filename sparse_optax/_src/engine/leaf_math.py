"""Arithmetic that treats a sparse gradient and a dense one alike."""

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes
from sparse_optax._src.engine import step
from sparse_optax._src.engine.leaves import Gradient, Leaf
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.sparse.entries import Entries


def coalesced(grad: Gradient) -> Gradient:
    if isinstance(grad, Entries):
        return grad.coalesced()
    return dtypes.widen(jnp.asarray(grad))


def values_of(grad: Gradient) -> jax.Array:
    return grad.values if isinstance(grad, Entries) else grad


def scaled(grad: Gradient, factor: jax.Array) -> Gradient:
    """Returns `grad` times the scalar `factor`, with repeated ids summed."""
    grad = coalesced(grad)
    values = values_of(grad) * factor
    return grad.with_values(values) if isinstance(grad, Entries) else values


@rule
class _Squares(Rule):
    def __call__(self, rows: Rows) -> tuple[jax.Array]:
        return (rows.sum(jnp.square(rows.gradient)).ravel(),)


def sum_of_squares(grad: Gradient) -> jax.Array:
    if isinstance(grad, Entries) and dtypes.is_float(grad.dtype) and grad.split_parts():
        return step.total(_Squares(), Leaf("", grad, None))
    values = values_of(coalesced(grad))
    return jnp.sum(jnp.square(jnp.abs(values) if jnp.iscomplexobj(values) else values))
