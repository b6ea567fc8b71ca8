"""Follow the regularized leader."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.numerics import root, saturate, unless_overflowed
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Slot, Stepper, optimizer
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.state import states


@states.register(salt="FtrlState", is_lazy=True)
class FtrlState(NamedTuple):
    """State of `ftrl`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        n: Sums of squared gradients, shaped like the parameters.
        z: Sums of adjusted gradients, shaped like the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    n: optax.Updates
    z: optax.Updates


@rule
class _Ftrl(Rule):
    learning_rate: Any
    beta: Any
    l1: Any
    l2: Any

    def __call__(self, rows: Rows, n: jax.Array, z: jax.Array) -> tuple:
        g, w = rows.gradient, rows.params
        # The formulas divide by the learning rate, so skip the step if the rate is 0.
        moves = self.learning_rate > 0
        rate = jnp.where(moves, self.learning_rate, 1)
        squares = n + g * g
        g, new_n = unless_overflowed(g, squares), saturate(squares)
        new_z = z + g - (root(new_n) - root(n)) * w / rate
        divisor = (self.beta + root(new_n)) / rate + self.l2
        shrunk = jnp.sign(new_z) * jnp.maximum(jnp.abs(new_z) - self.l1, 0)
        new_w = -shrunk / jnp.where(divisor == 0, jnp.inf, divisor)
        pairs = (new_w - w, 0), (new_n, n), (new_z, z)
        return tuple(jnp.where(moves, new, old) for new, old in pairs)


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: hp.Scalar = 1.0,
    lambda1: hp.Scalar = 0.001,
    lambda2: hp.Scalar = 0.001,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal (McMahan et al., 2013): Caffe2's `SparseFtrl`.

    For each listed row `w` with gradient `g`, and `lr` the learning rate:

        z += g - (sqrt(n + g^2) - sqrt(n)) * w / lr
        n += g^2
        w = -sign(z) * max(|z| - lambda1, 0) / ((beta + sqrt(n)) / lr + lambda2)

    The row is replaced, not nudged, so small weights become exactly zero, and a
    listed row with a zero gradient moves too. `update` needs `params`.

    Args:
        learning_rate: A number or a schedule. A step at rate 0 changes nothing.
        beta: Damps the first steps.
        lambda1: The strength of L1 regularization.
        lambda2: The strength of L2 regularization.
        accumulator_dtype: The dtype of `n` and `z`. By default float32, or float64 for
            a float64 table.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.

    Examples:
        >>> table, tx = jnp.zeros((2, 2)), so.ftrl(1.0, lambda1=1.0, lambda2=0.0)
        >>> grad = so.SparseGrad([1], [[3.0, 0.5]], num_rows=2)
        >>> so.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
        [[0.0, 0.0], [-0.5, 0.0]]
    """
    rate = hp.as_schedule(learning_rate)
    hp.check_non_negative(beta=beta, lambda1=lambda1, lambda2=lambda2)
    slot = Slot(hp.storage_dtype("accumulator_dtype", accumulator_dtype))
    return optimizer(
        lambda state: _Ftrl(rate(state.count), beta, lambda1, lambda2),
        FtrlState,
        Stepper(rounding, seed, {"n": slot, "z": slot}, reads_params="ftrl"),
    )
