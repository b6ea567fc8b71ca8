"""Row-wise Adagrad with decoupled weight decay."""

import optax

from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Mask, Stepper
from sparse_optax._src.exact.optimizer import ExactStep, exact_optimizer
from sparse_optax._src.optimizers.adagrad import RowwiseAdagrad, accumulator_slot


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: hp.Scalar = 1e-5,
    initial_accumulator_value: hp.Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """`sparse_optax.rowwise_adagrad`, with AdamW's weight decay on every row.

    `weight_decay` and `mask` work as in `adamw`, and the other arguments as in
    `sparse_optax.rowwise_adagrad`. The accumulator is the state's `nu`.

    Examples:
        >>> table, tx = jnp.ones(100), so.exact.rowwise_adagrad(0.5, weight_decay=1.0)
        >>> grad = so.SparseGrad([0], [4.0], num_rows=100)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> print(so.exact.current(table, state)[:3].round(3))
        [0.  0.5 0.5]
    """
    hp.check_range("eps", eps)
    rate = hp.as_schedule(learning_rate)
    decay = hp.as_decay(rate, weight_decay)
    nu = accumulator_slot(initial_accumulator_value, accumulator_dtype, per_row=True)
    make_step = lambda count: ExactStep(RowwiseAdagrad(-rate(count), eps), decay(count))
    return exact_optimizer(
        make_step, Stepper(rounding, seed, {"nu": nu}), row_axes, mask
    )
