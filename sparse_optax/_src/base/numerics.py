"""Arithmetic that keeps overflow and zeros from spoiling results or derivatives."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def saturate(x: jax.Array) -> jax.Array:
    """Caps an infinite sum of squares at the largest float. `unsaturated` undoes it."""
    # Not `minimum`: XLA would compute that twice, and so copy a dense leaf's old state.
    return jnp.where(x == jnp.inf, jnp.finfo(x.dtype).max, x)


def unsaturated(x: jax.Array) -> jax.Array:
    """Turns the largest float back into infinity, so that dividing by it gives 0."""
    return jnp.where(x == jnp.finfo(x.dtype).max, jnp.inf, x)


def unless_overflowed(x: jax.Array, square: jax.Array) -> jax.Array:
    """Returns `x`, or zero where `square`, the square of a gradient, has overflowed.

    `x`, such as a momentum, grows with that gradient, but `saturate` caps the sum of
    squares. So `x / sqrt(sum)` would make later steps huge. An infinite `x` gives NaN.
    """
    return jnp.where(square == jnp.inf, 0 * x, x)


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """Returns the square root. Its derivative at zero is zero, not infinity."""
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    slope = jnp.where(x == 0, 0, 0.5 / jnp.sqrt(jnp.where(x == 0, 1, x)))
    return root(x), slope * tangent


def denominator(squares: jax.Array, eps: ArrayLike) -> jax.Array:
    """Returns `sqrt(squares) + eps`, with 0 made infinite: dividing by it gives 0."""
    total = root(squares) + eps
    return jnp.where(total == 0, jnp.inf, total)
