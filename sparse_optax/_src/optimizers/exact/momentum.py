"""SGD and RMSprop as optax defines them. Momentum also moves skipped rows."""

from typing import Any

import jax
import optax

from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.numerics import (
    denominator,
    saturate,
    unless_overflowed,
    unsaturated,
)
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Slot, Stepper
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.exact.optimizer import ExactStep, exact_optimizer
from sparse_optax._src.optimizers.sgd import momentum_slots


@rule
class _Trace(Rule):
    """Applies `optax.trace`, then scales. It has no slot if `momentum` is None."""

    scale: Any
    momentum: Any
    nesterov: bool = jax.tree.static()

    def __call__(self, rows: Rows, *slots: jax.Array) -> tuple:
        return self.smoothed(rows.gradient, *slots)

    def smoothed(self, step: jax.Array, trace: jax.Array | None = None) -> tuple:
        if trace is None:
            return (self.scale * step,)
        trace = step + self.momentum * trace
        ahead = step + self.momentum * trace if self.nesterov else trace
        return self.scale * ahead, trace


@rule
class _RmsProp(Rule):
    """RMSprop. The slots are `nu`, then `mu` if `centered`, then any momentum."""

    scale: Any
    decay: Any
    one_minus_decay: Any
    correction: Any
    eps_root: Any
    eps: Any
    trace: _Trace
    centered: bool = jax.tree.static()

    def __call__(self, rows: Rows, nu: jax.Array, *slots: jax.Array) -> tuple:
        g = rows.gradient
        mix = lambda old, new: self.decay * old + self.one_minus_decay * new
        moments = [saturate(mix(nu, g * g))]
        variance = unsaturated(moments[0]) * self.correction
        if self.centered:
            moments.append(unless_overflowed(mix(slots[0], g), g * g))
            variance -= (moments[1] * self.correction) ** 2
        step = self.scale * g / denominator(variance + self.eps_root, self.eps)
        update, *trace = self.trace.smoothed(step, *slots[self.centered :])
        return update, *moments, *trace


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: hp.Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: hp.DType = None,
    *,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes `optax.sgd`, with momentum on all rows, at a cost set by the batch.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        momentum: The decay of the momentum, or None for none.
        nesterov: Use Nesterov momentum.
        accumulator_dtype: The momentum's dtype. By default float32, or float64 for
            a float64 table.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.
        row_axes: As in `adamw`.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.sgd(1.0, momentum=0.5)
        >>> state = tx.init(table)
        >>> for row in (0, 1, 2):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=100)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> print(so.exact.current(table, state)[:3])
        [-1.75 -1.5  -1.  ]
    """
    rate = hp.as_schedule(learning_rate)

    def make_step(count: jax.Array) -> ExactStep:
        return ExactStep(_Trace(-rate(count), momentum, bool(nesterov)))

    slots = momentum_slots("trace", momentum, accumulator_dtype)
    return exact_optimizer(make_step, Stepper(rounding, seed, slots), row_axes)


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: hp.Scalar = 0.9,
    eps: hp.Scalar = 1e-8,
    initial_scale: hp.Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: hp.Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes `optax.rmsprop`, at a cost that depends on the batch and not the table.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        decay: The decay of the moments.
        eps: Keeps the divisor from zero.
        initial_scale: Where the second moment starts.
        eps_in_sqrt: Whether `eps` is added under the root.
        centered: Divide by the standard deviation, not by the root mean square.
        momentum: The decay of the momentum, or None for none.
        nesterov: Use Nesterov momentum.
        bias_correction: Correct the moments as Adam does.
        accumulator_dtype: The dtype of the moments and momentum. By default float32,
            or float64 for a float64 table.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.
        row_axes: As in `adamw`.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.rmsprop(1.0, decay=0.75)
        >>> grad = so.SparseGrad([1], [3.0], num_rows=100)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> print(so.exact.current(table, state)[:3].round(3))
        [ 0. -2.  0.]
    """
    rate = hp.as_schedule(learning_rate)
    hp.check_range("decay", decay, 0, 1, "[]")
    hp.check_non_negative(eps=eps, initial_scale=initial_scale)
    dtype = hp.storage_dtype("accumulator_dtype", accumulator_dtype)
    slots = {"nu": Slot(dtype, initial_scale)}
    if centered:
        slots["mu"] = Slot(dtype)
    trace = _Trace(1.0, momentum, bool(nesterov))
    under, beside = (eps, 0.0) if eps_in_sqrt else (0.0, eps)

    def make_step(count: jax.Array) -> ExactStep:
        bias = decay ** optax.safe_increment(count) if bias_correction else 0
        numbers = -rate(count), decay, 1 - decay, 1 / (1 - bias), under, beside
        return ExactStep(_RmsProp(*numbers, trace, bool(centered)))

    slots |= momentum_slots("trace", momentum, dtype)
    return exact_optimizer(make_step, Stepper(rounding, seed, slots), row_axes)
