"""Stochastic gradient descent, with or without momentum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import (
    Mask,
    Slot,
    Stepper,
    WeightDecay,
    optimizer,
)
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.state import states


@states.register(salt="SgdState", is_lazy=True)
class SgdState(NamedTuple):
    """State of `sgd`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        velocity: The momentum with the learning rate in it, or None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    velocity: optax.Updates | None = None


@rule
class _Sgd(Rule):
    learning_rate: Any
    weight_decay: Any = 0.0

    def __call__(self, rows: Rows) -> tuple:
        return (-self.learning_rate * rows.decayed_gradient(self.weight_decay),)


@rule
class _Momentum(Rule):
    learning_rate: Any
    momentum: Any
    nesterov: Any
    weight_decay: Any = 0.0

    def __call__(self, rows: Rows, velocity: jax.Array) -> tuple:
        push = self.learning_rate * rows.decayed_gradient(self.weight_decay)
        velocity = self.momentum * velocity + push
        ahead = self.momentum * velocity + push
        return -jnp.where(self.nesterov != 0, ahead, velocity), velocity


def momentum_slots(
    name: str, momentum: hp.Scalar | None, dtype: hp.DType
) -> dict[str, Slot]:
    slot = Slot(hp.storage_dtype("accumulator_dtype", dtype))
    if momentum is None:
        return {}
    hp.check_range("momentum", momentum, 0, 1, "[]")
    return {name: slot}


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: hp.Scalar | None = None,
    nesterov: bool = False,
    weight_decay: hp.Scalar = 0.0,
    weight_decay_mask: Mask = None,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """SGD with lazy momentum, as Caffe2's `MomentumSGDUpdate` family defines it.

    For each listed row `w` with gradient `g`:

        g = g + weight_decay * w
        velocity = momentum * velocity + learning_rate * g
        w -= momentum * velocity + learning_rate * g  if nesterov  else  velocity

    Rows that are not listed do not move. The rate is inside the velocity, so
    under a schedule this differs from `optax.sgd`. On a float16 table,
    `accumulator_dtype="float16", rounding="nearest"` is `FP16MomentumSGDUpdate`
    with `fp32_update=1`.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        momentum: The decay of the velocity. With None there is no such state.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The strength of coupled (L2) decay of listed rows.
        weight_decay_mask: A prefix tree of booleans, or a function from the
            parameters to one, that says which leaves decay. By default all do.
        accumulator_dtype: The velocity's dtype. By default float32, or float64 for a
            float64 table.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.

    Examples:
        >>> table, tx = jnp.zeros(3), so.sgd(1.0, momentum=0.5)
        >>> state = tx.init(table)
        >>> for _ in range(2):
        ...     grad = so.SparseGrad([1], [1.0], num_rows=3)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> table.tolist()
        [0.0, -2.5, 0.0]
    """
    rate = hp.as_schedule(learning_rate)
    slots = momentum_slots("velocity", momentum, accumulator_dtype)

    def make_rule(state: SgdState) -> Rule:
        if momentum is None:
            return _Sgd(rate(state.count))
        return _Momentum(rate(state.count), momentum, nesterov)

    decay = WeightDecay(weight_decay, weight_decay_mask)
    stepper = Stepper(rounding, seed, slots, weight_decay=decay)
    return optimizer(make_rule, SgdState, stepper)
