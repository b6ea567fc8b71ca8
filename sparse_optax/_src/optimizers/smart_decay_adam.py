"""Adam that catches up on the steps a row has missed."""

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
from sparse_optax._src.engine.optimizer import Slot, Stepper, next_clock, optimizer
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.optimizers.adam import check_moments, moment_slots
from sparse_optax._src.state import row_axes as row_axes_lib
from sparse_optax._src.state import states


@states.register(salt="SmartDecayAdamState", is_lazy=True)
class SmartDecayAdamState(NamedTuple):
    """State of `smart_decay_adam`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        mu: First moments, shaped like the parameters.
        nu: Second moments, shaped like the parameters.
        last_seen: The `clock` after each row's last update.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    mu: optax.Updates
    nu: optax.Updates
    last_seen: optax.Updates


@rule
class _SmartDecayAdam(Rule):
    learning_rate: Any
    one_minus_b1: Any
    one_minus_b2: Any
    eps: Any
    now: Any

    def __call__(
        self, rows: Rows, mu: jax.Array, nu: jax.Array, last_seen: jax.Array
    ) -> tuple:
        g, c1, c2 = rows.gradient, self.one_minus_b1, self.one_minus_b2
        k = jnp.maximum(self.now - last_seen, 1).astype(g.dtype)
        missed = mu * (1 - c1) * (1 - (1 - c1) ** (k - 1)) / c1
        mu = unless_overflowed((1 - c1) ** k * mu + c1 * g, g * g)
        nu = saturate((1 - c2) ** k * nu + c2 * g * g)
        divisor = denominator(unsaturated(nu), self.eps)
        update = -self.learning_rate * (mu + missed) / divisor
        return update, mu, nu, jnp.full_like(last_seen, self.now)


def smart_decay_adam(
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
    """Caffe2's `SmartDecaySparseAdam`: Adam that estimates the steps a row missed.

    A row that was last listed `k` steps ago gets `k` steps of decay, and
    the momentum steps that it missed:

        missed = mu * b1 * (1 - b1^(k - 1)) / (1 - b1)
        mu = b1^k * mu + (1 - b1) * g
        nu = b2^k * nu + (1 - b2) * g^2
        w -= learning_rate * (mu + missed) / (sqrt(nu) + eps)

    **A row can jump after a long gap**, since `missed` is divided by the root of
    `nu` after all `k` decays. With the defaults, a row that comes back after 30,000
    steps with a thousandth of its last gradient moves 800 times as far as under dense
    Adam. Use it to reproduce Caffe2.

    There is no bias correction. The arguments are those of `rowwise_adam`.

    Examples:
        >>> tx = so.smart_decay_adam(0.01)
        >>> grad = so.SparseGrad([1], [[4.0, -2.0]], num_rows=3)
        >>> tx.update(grad, tx.init(jnp.ones((3, 2))))[1].last_seen.tolist()
        [0, 1, 0]
    """
    rate = hp.as_schedule(learning_rate)
    check_moments(b1, b2, eps)
    slots = moment_slots(mu_dtype, nu_dtype)
    slots["last_seen"] = Slot(jnp.uint32, per_row=True)
    return optimizer(
        lambda s: _SmartDecayAdam(rate(s.count), 1 - b1, 1 - b2, eps, next_clock(s)),
        SmartDecayAdamState,
        Stepper(rounding, seed, slots, row_axes=row_axes_lib.checked(row_axes)),
    )
