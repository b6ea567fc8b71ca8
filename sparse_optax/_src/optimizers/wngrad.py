"""WNGrad: one adaptive rate for each leaf."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.numerics import saturate
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import leaf_math, leaves, stages, together
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.optimizer import Stepper, scalars
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.rows import shards
from sparse_optax._src.state import states


@states.register(salt="WngradState", is_lazy=True)
class WngradState(NamedTuple):
    """State of `wngrad`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        b: One scalar for each leaf, which divides its learning rate.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    b: optax.Updates


def wngrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: hp.Scalar = 1e-5,
    initial_b: hp.Scalar = 100.0,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """WNGrad (Wu, Ward and Bottou, 2018), as Caffe2's `Wngrad` defines it.

    For each leaf `w` with gradient `g`:

        w -= learning_rate * g / (b + eps)
        b += norm(g)^2 / (b + eps)

    A sparse step equals the dense one. (Caffe2's `SparseWngrad` leaves `eps`
    out of the second line.)

    Args:
        learning_rate: A number that is not negative, or a schedule.
        eps: Added to `b`.
        initial_b: Where `b` starts. It must be positive.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables.
        seed: Seeds stochastic rounding.

    Examples:
        >>> table, tx = jnp.zeros(2), so.wngrad(1.0, eps=0.0, initial_b=2.0)
        >>> grad = so.SparseGrad([1], [4.0], num_rows=2)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> table.tolist(), float(state.b)
        ([0.0, -2.0], 10.0)
    """
    schedule = hp.as_schedule(learning_rate)
    hp.check_range("eps", eps)
    hp.check_range("initial_b", initial_b, ends="()")
    stepper = Stepper(rounding, seed)

    def init_fn(params: optax.Params) -> WngradState:
        return WngradState(**stepper.start(params), b=scalars(params, initial_b))

    def update_fn(flat: Leaves, state: optax.OptState, /, **_: object) -> Stepped:
        leaves.check_floats(flat)
        rate, steps, new_b = schedule(state.count), [], []
        old_b = map(jnp.asarray, flat.arrays_in(state.b, "b"))
        grads = together.coalesced(flat, unless_split=True).grads
        for grad, b in zip(grads, old_b, strict=True):
            squares = shards.sum_over_shards(leaf_math.sum_of_squares(grad), kept_in=b)
            steps.append(leaf_math.scaled(grad, -rate / (b + eps)))
            new_b.append(saturate((b + squares / (b + eps)).astype(b.dtype)))
        state = state._replace(b=flat.put_into(state.b, new_b))
        return stepper.finish(flat.with_grads(steps), state)

    return stages.flat_stage(init_fn, update_fn, stages.WholeOptimizer)
