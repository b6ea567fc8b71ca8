"""Adam, with a second moment per element or per row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.numerics import (
    denominator,
    saturate,
    unless_overflowed,
    unsaturated,
)
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Slot, Stepper, optimizer
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.state import row_axes as row_axes_lib
from sparse_optax._src.state import states


@states.register(salt="AdamState", is_lazy=True)
class AdamState(NamedTuple):
    """State of `adam` and `scale_by_adam`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        mu: First moments, shaped like the parameters.
        nu: Second moments, shaped like the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    mu: optax.Updates
    nu: optax.Updates


@states.register(salt="RowwiseAdamState", is_lazy=True)
class RowwiseAdamState(NamedTuple):
    """State of `rowwise_adam` and `scale_by_rowwise_adam`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        mu: First moments, shaped like the parameters.
        nu: One second moment for each row.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    mu: optax.Updates
    nu: optax.Updates


@rule
class Adam(Rule):
    scale: Any  # the bias correction, times minus the learning rate if there is one
    b1: Any
    one_minus_b1: Any  # computed in Python, since `1 - b1` in float32 loses digits
    b2: Any
    one_minus_b2: Any
    eps: Any
    adaptive: Any  # whether to divide by the root of `nu`; None means always

    def square(self, rows: Rows) -> jax.Array:
        return rows.gradient * rows.gradient

    def update(self, rows: Rows, mu: jax.Array, nu: jax.Array) -> jax.Array:
        divisor = denominator(nu, self.eps)
        if self.adaptive is not None:
            divisor = jnp.where(self.adaptive != 0, divisor, 1)
        return self.scale * mu / divisor

    def __call__(self, rows: Rows, mu: jax.Array, nu: jax.Array) -> tuple:
        square = self.square(rows)
        mu = unless_overflowed(self.b1 * mu + self.one_minus_b1 * rows.gradient, square)
        nu = saturate(self.b2 * nu + self.one_minus_b2 * square)
        return self.update(rows, mu, unsaturated(nu)), mu, nu


@rule
class RowwiseAdam(Adam):
    def square(self, rows: Rows) -> jax.Array:
        return rows.mean(rows.gradient * rows.gradient)


def _one_minus_power(beta: hp.Scalar, t: jax.Array) -> jax.Array:
    return -jnp.expm1(t * jnp.log1p(beta - 1))


def _rectifier(b2: hp.Scalar, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns RAdam's step factor at step `t`, and whether to divide by `sqrt(nu)`."""
    limit, rate = 2 / (1 - b2) - 1, -jnp.log1p(b2 - 1)
    # `length` is the paper's rho_t. In float32 its usual formula is inaccurate near the
    # threshold of 5, so early steps use its Taylor series in `rate * t`.
    series = lambda x: x / 6 - x**3 / 360
    early = t + series(rate) - t * series(rate * t)
    length = jnp.where(rate * t < 0.2, early, limit - 2 * t / jnp.expm1(rate * t))
    tractable = length >= 5
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return jnp.sqrt(jnp.where(tractable, ratio, 1)), tractable


def bias_corrected(
    kind: type[Adam], count: Any, rate: Any, b1: Any, b2: Any, eps: Any, rectified: bool
) -> Adam:
    """Returns the rule for step `count + 1`. `rate` is None for `scale_by_*`."""
    t = jnp.asarray(count).astype(float) + 1
    factor, adaptive = _rectifier(b2, t) if rectified else (1.0, True)
    factor = jnp.where(adaptive, factor * jnp.sqrt(_one_minus_power(b2, t)), 1)
    scale = factor / _one_minus_power(b1, t)
    scale = scale if rate is None else -rate(count) * scale
    return kind(scale, b1, 1 - b1, b2, 1 - b2, eps, adaptive if rectified else None)


def check_moments(b1: hp.Scalar, b2: hp.Scalar, eps: hp.Scalar) -> None:
    hp.check_range("b1", b1, 0, 1)
    hp.check_range("b2", b2, 0, 1)
    hp.check_range("eps", eps)


def moment_slots(mu_dtype: hp.DType, nu_dtype: hp.DType, per_row: bool = False) -> dict:
    return {
        "mu": Slot(hp.storage_dtype("mu_dtype", mu_dtype)),
        "nu": Slot(hp.storage_dtype("nu_dtype", nu_dtype), per_row=per_row),
    }


def _adam(
    rate: optax.Schedule | None,
    b1: hp.Scalar,
    b2: hp.Scalar,
    eps: hp.Scalar,
    moment_dtypes: tuple[hp.DType, hp.DType],
    rounding: hp.Rounding,
    seed: int,
    *,
    rectified: bool = False,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds Adam, row-wise if given `row_axes`. With no `rate`, it only rescales."""
    per_row = row_axes is not None
    check_moments(b1, b2, eps)
    kind = RowwiseAdam if per_row else Adam
    slots = moment_slots(*moment_dtypes, per_row)
    return optimizer(
        lambda state: bias_corrected(kind, state.count, rate, b1, b2, eps, rectified),
        RowwiseAdamState if per_row else AdamState,
        Stepper(rounding, seed, slots, is_direction=rate is None, row_axes=row_axes),
    )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    rectified: bool = False,
    mu_dtype: hp.DType = None,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Lazy Adam, as Caffe2's `Adam` and `SparseAdam` define it.

    At step `t`, for each listed row `w` with gradient `g`:

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g^2
        w -= learning_rate * sqrt(1 - b2^t) / (1 - b1^t) * mu / (sqrt(nu) + eps)

    Unlike dense Adam, rows that are not listed neither decay nor keep moving with their
    momentum. `optax.adam` also differs in adding `eps` after the bias correction.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        rectified: Use RAdam (Liu et al., 2020), which takes plain momentum steps
            until the second moment can be trusted.
        mu_dtype: By default float32, or float64 for a float64 table.
        nu_dtype: Like `mu_dtype`. For 16 bits choose bfloat16: float16 underflows.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.

    Examples:
        >>> table = jnp.ones((3, 2))
        >>> grad = so.SparseGrad([1], [[4.0, -2.0]], num_rows=3)
        >>> tx = so.adam(0.5)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> [round(x, 3) for x in table[1].tolist()]
        [0.5, 1.5]
    """
    rate, moment_dtypes = hp.as_schedule(learning_rate), (mu_dtype, nu_dtype)
    return _adam(rate, b1, b2, eps, moment_dtypes, rounding, seed, rectified=rectified)


def scale_by_adam(
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    *,
    rectified: bool = False,
    mu_dtype: hp.DType = None,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Gives the direction of `adam`: its bias-corrected `mu / (sqrt(nu) + eps)`.

    The arguments are those of `adam`. Rounding applies to the state only.

    Examples:
        >>> tx = so.scale_by_adam()
        >>> grad = so.SparseGrad([1], [[4.0, -2.0]], num_rows=3)
        >>> tx.update(grad, tx.init(jnp.ones((3, 2))))[0].values.round(3).tolist()
        [[1.0, -1.0]]
    """
    moment_dtypes = (mu_dtype, nu_dtype)
    return _adam(None, b1, b2, eps, moment_dtypes, rounding, seed, rectified=rectified)


def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    mu_dtype: hp.DType = None,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Lazy Adam with one second moment per row: Caffe2's `RowWiseSparseAdam`.

    The rule and the arguments are those of `adam`, except that

        nu = b2 * nu + (1 - b2) * mean(g^2)

    which nearly halves the state. Every leaf is treated as rows along its first
    axis; use `partition` to give dense layers another optimizer.

    Args:
        row_axes: How many leading axes of a leaf number its rows: 1 by default, and 2
            for a stack of tables. A number, or a prefix tree of them.

    Examples:
        >>> state = so.rowwise_adam(0.01).init(jnp.ones((1000, 64)))
        >>> state.mu.shape, state.nu.shape
        ((1000, 64), (1000,))
    """
    rate, moment_dtypes = hp.as_schedule(learning_rate), (mu_dtype, nu_dtype)
    row_axes = row_axes_lib.checked(row_axes)
    return _adam(rate, b1, b2, eps, moment_dtypes, rounding, seed, row_axes=row_axes)


def scale_by_rowwise_adam(
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    *,
    mu_dtype: hp.DType = None,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives `rowwise_adam`'s direction: the bias-corrected `mu / (sqrt(nu) + eps)`.

    The arguments are those of `rowwise_adam`. Rounding applies to the state only.

    Examples:
        >>> tx = so.scale_by_rowwise_adam()
        >>> grad = so.SparseGrad([1], [[4.0, 0.0, 0.0, 0.0]], num_rows=3)
        >>> tx.update(grad, tx.init(jnp.ones((3, 4))))[0].values.round(3).tolist()
        [[2.0, 0.0, 0.0, 0.0]]
    """
    moment_dtypes, row_axes = (mu_dtype, nu_dtype), row_axes_lib.checked(row_axes)
    return _adam(None, b1, b2, eps, moment_dtypes, rounding, seed, row_axes=row_axes)
