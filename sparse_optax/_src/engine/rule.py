"""What an optimizer's maths is written against."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.rows.shards import Shard


@dataclasses.dataclass(frozen=True)
class Rows:
    """Gathered rows, in float32 or wider, with repeats already summed.

    Attributes:
        gradient: One row each.
        params: The same rows of the table, if the optimizer reads them.
        shard: The part of each row that this device holds.
        row_axes: How many leading axes of these arrays number the rows.
    """

    gradient: jax.Array
    params: Any
    shard: Shard
    row_axes: int = 1

    def sum(self, x: jax.Array) -> jax.Array:
        """The sum of each whole row, with its axes kept."""
        total = jnp.sum(x, axis=tuple(range(self.row_axes, x.ndim)), keepdims=True)
        axes = self.shard.all_column_axes
        return jax.lax.psum(total, axes) if axes else total

    def mean(self, x: jax.Array) -> jax.Array:
        """The mean of each whole row, with its axes kept; 0 if it is empty."""
        parts = [jax.lax.axis_size(axis) for axis in self.shard.all_column_axes]
        return self.sum(x) / max(math.prod((*x.shape[self.row_axes :], *parts)), 1)

    def decayed_gradient(self, weight_decay: ArrayLike) -> jax.Array:
        if self.params is None:
            return self.gradient
        return self.gradient + weight_decay * self.params


@dataclasses.dataclass(frozen=True)
class Rule:
    """One step of an algorithm on gathered rows. Its fields are scalars.

    A subclass defines `__call__(rows, *slots) -> (update, *slots)`. It knows
    nothing of ids, padding, storage dtypes or devices. A slot with one number
    per row arrives shaped like the result of `rows.mean`.
    """

    # The fused twin in `rows/native/rules.h`, which takes the fields in order.
    kernel: ClassVar[str | None] = None
    __call__: ClassVar[Callable[..., tuple[jax.Array, ...]]]


@dataclasses.dataclass(frozen=True)
class Identity(Rule):
    """Passes an update on, so that the engine only sums and rounds it."""

    kernel = "add"

    def __call__(self, rows: Rows) -> tuple[jax.Array]:
        return (rows.gradient,)


def saturate(x: jax.Array) -> jax.Array:
    """Keeps a sum of squares finite."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max)


def root(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of zero, not infinity, at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def denominator(squares: jax.Array, eps: ArrayLike) -> jax.Array:
    """`sqrt(squares) + eps`, but infinite where that is zero: 0 / 0 is no step."""
    total = root(squares) + eps
    return jnp.where(total == 0, jnp.inf, total)
