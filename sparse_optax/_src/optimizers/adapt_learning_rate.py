"""A learning rate for each leaf that adapts as training goes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.numerics import root
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import leaf_math, leaves, stages, together
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.engine.optimizer import Stepper, scalars
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.lazy.lazy import as_stage, lazy
from sparse_optax._src.rows import shards
from sparse_optax._src.state import states


@states.register(salt="AdaptLearningRateState", is_lazy=True)
class AdaptLearningRateState(NamedTuple):
    """State of `adapt_learning_rate`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        learning_rate: One scalar for each leaf: the rate of its next step.
        inner_state: The state of the `direction` transformation.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    learning_rate: optax.Updates
    inner_state: optax.OptState


def adapt_learning_rate(
    direction: optax.GradientTransformation,
    initial_learning_rate: hp.Scalar,
    *,
    lr_alpha: hp.Scalar = 0.01,
    normalized: bool = True,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Descends along `direction` at a rate that Caffe2's `LearningRateAdaption` sets.

    For each leaf `w`, with gradient `g` and direction `d` of the same step:

        w -= lr * d
        lr *= 1 - lr_alpha * cosine(g, d)    if normalized
        lr += lr_alpha * sum(g * d)          otherwise

    `g` and `d` mostly agree, so the first form shrinks the rate and the second
    grows it. Nothing keeps the rate positive.

    Args:
        direction: A `scale_by_*` transformation. A stock one is made `lazy`.
        initial_learning_rate: Where every leaf's rate starts.
        lr_alpha: How fast the rates change.
        normalized: Which of the two forms to use.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables.
        seed: Seeds stochastic rounding.

    Examples:
        >>> tx = so.adapt_learning_rate(so.scale_by_adam(), 1.0, lr_alpha=0.25)
        >>> grad = so.SparseGrad([1], [4.0], num_rows=2)
        >>> float(tx.update(grad, tx.init(jnp.zeros(2)))[1].learning_rate)
        0.75
    """
    if isinstance(direction, stages.WholeOptimizer):
        raise TypeError(
            "adapt_learning_rate got a whole optimizer, whose sign would make it "
            "climb. Pass a direction, such as sparse_optax.scale_by_adam()."
        )
    hp.check_range("initial_learning_rate", initial_learning_rate)
    hp.check_range("lr_alpha", lr_alpha, -math.inf, ends="()")
    stepper = Stepper(rounding, seed)
    inner = lazy(as_stage(direction))

    def adapted(rate: jax.Array, grad: Gradient, step: Gradient) -> jax.Array:
        # Stages never reorder ids, so the rows of `grad` and `step` line up.
        g, d = leaf_math.values_of(grad), leaf_math.values_of(leaf_math.coalesced(step))
        total = lambda x: shards.sum_over_shards(jnp.sum(x), kept_in=rate)
        if not normalized:
            return (rate + lr_alpha * total(g * d)).astype(rate.dtype)
        g, d = (x / jnp.maximum(root(total(x * x)), 1e-12) for x in (g, d))
        return (rate * (1 - lr_alpha * total(g * d))).astype(rate.dtype)

    def init_fn(params: optax.Params) -> AdaptLearningRateState:
        return AdaptLearningRateState(
            **stepper.start(params),
            learning_rate=scalars(params, initial_learning_rate),
            inner_state=inner.init(params),
        )

    def update_fn(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        leaves.check_floats(flat)
        flat = together.coalesced(flat)
        with stages.followed():
            directions, inner_state = inner.update(
                flat.unflatten(), state.inner_state, flat.params, **extra
            )
        directions = flat.replaced_by(directions).grads
        rates = flat.arrays_in(state.learning_rate, "learning_rate")
        rates = [jnp.asarray(rate) for rate in rates]
        steps = flat.with_grads(map(leaf_math.scaled, directions, (-r for r in rates)))
        rates = list(map(adapted, rates, flat.grads, directions))
        state = state._replace(
            learning_rate=flat.put_into(state.learning_rate, rates),
            inner_state=inner_state,
        )
        return stepper.finish(steps, state)

    return stages.flat_stage(init_fn, update_fn, stages.WholeOptimizer)
