"""Adam and AdamW as optax defines them, and our row-wise Adam."""

from typing import Any

import jax
import optax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.numerics import denominator
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Mask, Stepper
from sparse_optax._src.engine.rule import Rows, rule
from sparse_optax._src.exact.optimizer import ExactStep, exact_optimizer
from sparse_optax._src.optimizers import adam as lazy_adam


@rule
class _OptaxAdam(lazy_adam.Adam):
    lookahead: Any  # the weight of the gradient itself, for Nesterov
    correction: Any
    eps_root: Any

    def update(self, rows: Rows, mu: jax.Array, nu: jax.Array) -> jax.Array:
        step = self.scale * mu
        if self.lookahead is not None:
            step += self.lookahead * rows.gradient
        return step / denominator(nu * self.correction + self.eps_root, self.eps)


def _check_moments(b1: Any, b2: Any, eps: hp.Scalar) -> None:
    lazy_adam.check_moments(b1, b2, eps)
    if not jax_internals.is_traced(b1, b2) and float(b1) > float(b2):
        raise ValueError(
            f"b1 is {float(b1):g}, which is above b2, {float(b2):g}. The steps of a "
            "skipped row then have no closed form. Use "
            "optax.adamw in a sparse_optax.TrainState."
        )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    eps_root: hp.Scalar = 0.0,
    mu_dtype: hp.DType = None,
    *,
    nesterov: bool = False,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes `optax.adam` sparsely. This is `adamw` with no weight decay.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.adam(0.1)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=100)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> [round(x, 3) for x in so.exact.current(table, state)[:3].tolist()]
        [-0.167, -0.074, 0.0]
    """
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        weight_decay=0.0,
        nesterov=nesterov,
        nu_dtype=nu_dtype,
        rounding=rounding,
        seed=seed,
        row_axes=row_axes,
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    eps_root: hp.Scalar = 0.0,
    mu_dtype: hp.DType = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes `optax.adamw`, at a cost that depends on the batch and not the table.

    A skipped row gets its missed momentum and weight decay only when next needed. So
    pass `opt_state=` when taking gradients, and evaluate the model on `current(...)`.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        b1: The decay of the first moment. It may not exceed `b2`.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        eps_root: Added to the second moment under the root.
        mu_dtype: By default float32, or float64 for a float64 table.
        weight_decay: Each step shrinks every row by this fraction times the learning
            rate. A number, or a schedule.
        mask: A prefix tree of booleans, or a function from the parameters to one,
            that says which leaves decay. By default all do.
        nesterov: Use Nesterov momentum, as `optax.nadamw` does.
        nu_dtype: Like `mu_dtype`. For 16 bits choose bfloat16: float16 underflows.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.
        row_axes: How many leading axes of a leaf number its rows: 1 by default, and 2
            for a stack of tables. A number, or a prefix tree of them.

    Examples:
        >>> table, tx = jnp.ones(100), so.exact.adamw(0.1, weight_decay=1.0)
        >>> grad = so.SparseGrad([0], [4.0], num_rows=100)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> [round(x, 3) for x in so.exact.current(table, state)[:3].tolist()]
        [0.8, 0.9, 0.9]
    """
    _check_moments(b1, b2, eps)
    hp.check_range("eps_root", eps_root)
    rate = hp.as_schedule(learning_rate)
    decay = hp.as_decay(rate, weight_decay)

    def make_step(count: jax.Array) -> ExactStep:
        # Compute the bias corrections exactly as optax does, so that they round alike.
        t = optax.safe_increment(count)
        scale, correction = -rate(count) / (1 - b1**t), 1 / (1 - b2**t)
        lookahead = (1 - b1) * scale if nesterov else None
        if nesterov:
            scale = -rate(count) * b1 / (1 - b1 ** optax.safe_increment(t))
        betas = b1, 1 - b1, b2, 1 - b2
        listed = _OptaxAdam(scale, *betas, eps, None, lookahead, correction, eps_root)
        return ExactStep(listed, decay(count))

    slots = lazy_adam.moment_slots(mu_dtype, nu_dtype)
    return exact_optimizer(make_step, Stepper(rounding, seed, slots), row_axes, mask)


def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: hp.Scalar = 0.9,
    b2: hp.Scalar = 0.999,
    eps: hp.Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    mu_dtype: hp.DType = None,
    nu_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes `sparse_optax.rowwise_adam` as if all rows were listed, with decay.

    It has one second moment per row. Weight decay and all arguments are as in `adamw`.

    Examples:
        >>> state = so.exact.rowwise_adam(0.01).init(jnp.ones((1000, 64)))
        >>> state.mu.shape, state.nu.shape
        ((1000, 64), (1000,))
    """
    _check_moments(b1, b2, eps)
    rate = hp.as_schedule(learning_rate)
    decay = hp.as_decay(rate, weight_decay)

    def make_step(count: jax.Array) -> ExactStep:
        kind = lazy_adam.RowwiseAdam
        listed = lazy_adam.bias_corrected(kind, count, rate, b1, b2, eps, False)
        return ExactStep(listed, decay(count))

    slots = lazy_adam.moment_slots(mu_dtype, nu_dtype, per_row=True)
    return exact_optimizer(make_step, Stepper(rounding, seed, slots), row_axes, mask)
