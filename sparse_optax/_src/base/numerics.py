"""Arithmetic that stays finite, as do its derivatives."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def saturate(x: jax.Array) -> jax.Array:
    """Keeps a sum of squares finite for storage. `unsaturated` undoes this."""
    # Not `minimum`: XLA would compute it twice, and so copy a dense leaf's old state.
    return jnp.where(x == jnp.inf, jnp.finfo(x.dtype).max, x)


def unsaturated(x: jax.Array) -> jax.Array:
    """Makes a saturated sum infinite again, so that dividing by it gives no step."""
    return jnp.where(x == jnp.finfo(x.dtype).max, jnp.inf, x)


def unless_overflowed(x: jax.Array, square: jax.Array) -> jax.Array:
    """`x`, which is computed from a gradient, or zero where its `square` overflows.

    Later steps would divide `x` by the root of a saturated sum, which is too small. An
    infinite gradient still shows, as NaN.
    """
    return jnp.where(square == jnp.inf, 0 * x, x)


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of zero, not infinity, at zero."""
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    slope = jnp.where(x == 0, 0, 0.5 / jnp.sqrt(jnp.where(x == 0, 1, x)))
    return root(x), slope * tangent


def denominator(squares: jax.Array, eps: ArrayLike) -> jax.Array:
    """`sqrt(squares) + eps`, but infinite where that is zero, so that 0 / 0 gives 0."""
    total = root(squares) + eps
    return jnp.where(total == 0, jnp.inf, total)
