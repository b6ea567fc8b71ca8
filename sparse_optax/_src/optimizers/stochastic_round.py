"""Stochastic rounding as a stage of its own."""

from typing import NamedTuple

import jax
import optax

from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.optimizer import Stepper
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Identity
from sparse_optax._src.state import states


@states.register(salt="StochasticRoundState")
class StochasticRoundState(NamedTuple):
    """State of `stochastic_round`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array


def stochastic_round(seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """Makes `w + update` round stochastically for each 16-bit table `w`.

    The sum rounds up or down at random, and is right on average, so updates below the
    table's resolution still add up. Other leaves' updates keep their values. Put this
    last in a pipeline with none of our optimizers, which already round this way.
    `update` needs `params`.

    Args:
        seed: Seeds the rounding.

    Examples:
        >>> table = jnp.ones((1, 10_000), jnp.bfloat16)
        >>> tx = so.chain(optax.sgd(1e-3), so.stochastic_round())
        >>> grad = so.SparseGrad([0], jnp.ones((1, 10_000)), num_rows=1)
        >>> table, _ = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> round(float(table.mean(dtype=jnp.float32)), 3)
        0.999
    """
    stepper = Stepper("stochastic", seed)
    init_fn = lambda params: StochasticRoundState(**stepper.start(params))

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **_: object
    ) -> tuple[Leaves, optax.OptState]:
        for leaf in flat:
            leaves.require_params(leaf, "stochastic_round")
        return stepper.apply(Identity(), queue, flat, state)

    return stages.queueing_stage(
        init_fn, update_fn, stages.WholeOptimizer, takes_final=True
    )
