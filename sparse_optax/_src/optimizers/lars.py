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
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.lazy.lazy import as_stage, lazy
from sparse_optax._src.rows import shards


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
        rows = leaf.grad.rows_of(leaf.param) if leaf.is_sparse else leaf.param
        grad_norm, norm = (
            root(shards.sum_over_shards(leaf_math.sum_of_squares(x), kept_in=counters))
            for x in (leaf.grad, rows)
        )
        divisor = grad_norm / jnp.where(norm > 0, norm, 1) + weight_decay + offset
        scale = jnp.where(divisor > 0, trust / jnp.where(divisor > 0, divisor, 1), 1)
        return jnp.clip(jnp.where(norm > 0, scale, 1), min_scale, max_scale)

    def update_fn(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        leaves.check_floats(flat)
        for leaf in flat:
            leaves.require_params(leaf, "with_lars")
            leaves.refuse_before_exact(leaf, "reads the stored parameters")
        flat = together.coalesced(flat)
        counters = [x for x in jax.tree.leaves(state) if not jnp.ndim(x)]
        scales = [scale_of(leaf, counters) for leaf in flat]
        with stages.followed():
            steps, state = inner.update(flat.unflatten(), state, flat.params, **extra)
        scaled = map(leaf_math.scaled, flat.replaced_by(steps).grads, scales)
        return flat.with_grads(scaled).unflatten(), state

    def init_fn(params: optax.Params) -> optax.OptState:
        leaves.check_params(params)
        return inner.init(params)

    return stages.flat_stage(init_fn, update_fn)
