"""Arithmetic that treats a sparse gradient and a dense one alike."""

from collections.abc import Callable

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


def is_split(grad: Gradient) -> bool:
    return isinstance(grad, Entries) and grad.may_stay_split


def scaled(grad: Gradient, factor: jax.Array) -> Gradient:
    """Returns `grad` times the scalar `factor`, in float32 or wider."""
    if isinstance(grad, Entries) and grad.may_stay_split and not grad.known.unique:
        return grad.times(factor)
    grad = coalesced(grad)
    values = values_of(grad) * factor
    return grad.with_values(values) if isinstance(grad, Entries) else values


@rule
class _RowSums(Rule):
    """Sums `fn` over each row: of the table if that is read, else of the gradient."""

    fn: Callable = jax.tree.static()

    def __call__(self, rows: Rows) -> tuple[jax.Array]:
        x = rows.gradient if rows.params is None else rows.params
        return (rows.sum(self.fn(x).astype(x.dtype)).ravel(),)


def _total(fn: Callable, grad: Gradient, table: jax.Array | None = None) -> jax.Array:
    """Sums `fn` over `grad`, or over the rows of `table` that `grad` lists."""
    if is_split(grad):  # sum each row on its owner, so that none gathers the batch
        return step.total(_RowSums(fn), Leaf("", grad, table), table is not None)
    if table is None:
        return jnp.sum(fn(values_of(coalesced(grad))))
    rows = grad.coalesced().rows_of(table) if isinstance(grad, Entries) else table
    return _total(fn, rows)


def _squared(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(x) if jnp.iscomplexobj(x) else x)


def _is_fault(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(x)


def sum_of_squares(grad: Gradient, table: jax.Array | None = None) -> jax.Array:
    """Returns the squared norm of `grad`, or of the rows of `table` that it lists."""
    return _total(_squared, grad, table)


def has_fault(grad: Gradient) -> jax.Array:
    return _total(_is_fault, grad) > 0
