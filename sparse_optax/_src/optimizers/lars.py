"""Layer-wise adaptive rate scaling around another optimizer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.numerics import root
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import leaf_math, leaves, stages, together
from sparse_optax._src.engine.leaves import Gradient, Leaf, Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.engine.step import Part
from sparse_optax._src.lazy.lazy import as_stage, lazy
from sparse_optax._src.rows import shards


@rule
class _Scaled(Rule):
    scale: Any

    def __call__(self, rows: Rows) -> tuple[jax.Array]:
        return (rows.gradient * self.scale,)


def with_lars(
    tx: optax.GradientTransformation,
    *,
    offset: hp.Scalar = 0.5,
    trust: hp.Scalar = 1.0,
    weight_decay: hp.Scalar = 0.0,
    min_scale: hp.Scalar = 0.0,
    max_scale: hp.Scalar = math.inf,
) -> optax.GradientTransformationExtraArgs:
    """Scales the step of `tx`, leaf by leaf, as Caffe2's `Lars` does.

    With `g` the gradient before `tx` and `w` the parameter:

        scale = trust / (norm(g) / norm(w) + weight_decay + offset)

    The scale is 1 if `w` is zero, and is then clipped to `[min_scale, max_scale]`. For
    a sparse leaf, `w` is the listed rows. The state is that of `tx`, whose `rounding`
    applies after the scaling. `update` needs `params`.

    Args:
        tx: The optimizer. A stock one is made `lazy`.
        offset: Keeps the scale finite when the gradient is small.
        trust: Multiplies the scale.
        weight_decay: The weight decay of `tx`. It only enters the scale.
        min_scale: The smallest scale.
        max_scale: The largest scale.

    Examples:
        >>> table, tx = jnp.full(2, 2.0), so.with_lars(so.sgd(1.0))
        >>> grad = so.SparseGrad([1], [3.0], num_rows=2)
        >>> so.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
        [2.0, 0.5]
    """
    hp.check_non_negative(
        offset=offset, trust=trust, weight_decay=weight_decay, min_scale=min_scale
    )
    lowest = 0.0 if jax_internals.is_traced(min_scale) else float(min_scale)  # type: ignore[arg-type]
    hp.check_range("max_scale", max_scale, lowest, ends="[]")
    inner = lazy(as_stage(tx))

    def scale_of(leaf: Leaf, counters: list[jax.Array]) -> jax.Array:
        squares = (leaf_math.sum_of_squares(leaf.grad, x) for x in (None, leaf.param))
        grad_norm, norm = (root(shards.sum_over_shards(x, counters)) for x in squares)
        divisor = grad_norm / jnp.where(norm > 0, norm, 1) + weight_decay + offset
        scale = jnp.where(divisor > 0, trust / jnp.where(divisor > 0, divisor, 1), 1)
        return jnp.clip(jnp.where(norm > 0, scale, 1), min_scale, max_scale)

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **extra: Any
    ) -> tuple[Leaves, optax.OptState]:
        leaves.check_floats(flat)
        for leaf in flat:
            leaves.require_params(leaf, "with_lars")
            leaves.refuse_before_exact(leaf, "reads the stored parameters")
        flat = together.coalesced(queue.run(flat), unless_split=True)
        counters = [x for x in jax.tree.leaves(state) if not jnp.ndim(x)]
        each = lambda: [scale_of(leaf, counters) for leaf in flat]
        scales = together.on_a_mesh(each, flat.grads)
        with stages.followed():
            steps, state = stages.update_in_turn(inner, queue, flat, state, extra)

        def scaled(step: Leaf, scale: jax.Array) -> Gradient:
            if not step.is_sparse:
                return leaf_math.scaled(step.grad, scale)
            step.grad.check_may_change()
            return queue.add(Part(_Scaled(scale)), step, step.grad.stamp)[0]

        return steps.with_grads(map(scaled, steps, scales)), state

    def init_fn(params: optax.Params) -> optax.OptState:
        leaves.check_params(params)
        return inner.init(params)

    return stages.queueing_stage(init_fn, update_fn)
