"""Averaging the gradients of several micro-batches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import checks, dtypes, jax_internals, trees, warning
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.pipeline import gating
from sparse_optax._src.pipeline.gating import AccumulateState
from sparse_optax._src.rows import backlog, ops
from sparse_optax._src.rows.arrays import Arrays
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state import row_axes as row_axes_lib


def _placeholder_type() -> type:
    seen: list[object] = []
    optax.tree.map_params(seen.append, None, None)
    return type(seen[0])


# The type of the dummy parameters that `optax.tree.map_params` passes to `init`.
_PLACEHOLDER = _placeholder_type()
# Changing one of these three may change the buffers' shapes, and break saved states:
# the steps at which `every_k` is sampled for its maximum, the number of elements above
# which a buffer hints at a stack of tables, and the largest maximum that is accepted.
_SAMPLED_STEPS = np.r_[: 2**16, 2**16 : 2**31 : 2**16].astype(np.int32)
_HUGE_BUFFER = 2**26
_MOST_ROOM = 1024
# The buffer of a leaf's ids. It is None if the leaf is summed densely.
_Ids = jax.Array | None
_BAD_SCHEDULE = (
    "accumulate: the schedule every_k gave {}. It must give whole numbers from 1 to "
    "max_every_k."
)


def accumulate(
    tx: optax.GradientTransformation,
    every_k: int | optax.Schedule,
    *,
    max_ids: PrefixTree,
    max_every_k: int | None = None,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Steps `tx` once for every `every_k` micro-batches, on their mean gradient.

    This is `optax.MultiSteps` with no table-sized buffer: it keeps the listed
    ids and rows. For the other micro-batches it returns updates that change nothing.

    Args:
        tx: The transformation. A stock one runs as in `chain`.
        every_k: The number of micro-batches in a step, or a schedule that gives it
            from the number of steps taken.
        max_ids: A prefix tree that gives, for each leaf, the most ids that one
            micro-batch lists, repeats and padding included; 0 for a dense leaf.
            A gradient with more ids raises an error when the step is traced.
        max_every_k: How many micro-batches the buffers hold if `every_k` is a schedule.
            By default, the schedule's maximum over the first 65,536 steps and a sample
            of later ones. A larger `every_k` raises, or under `jit` gives NaN.
        row_axes: How many leading axes of a leaf number its rows: 2 for a stack of
            tables. A number, or a prefix tree of them. By default that of `tx`.

    Examples:
        >>> table, tx = jnp.zeros(3), so.accumulate(so.sgd(1.0), 2, max_ids=1)
        >>> state = tx.init(table)
        >>> for row in (0, 2):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=3)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        ...     print(table)
        [0. 0. 0.]
        [-0.5  0.  -0.5]
    """
    for limit in jax.tree.leaves(max_ids):
        checks.check_count("max_ids", limit, 0)
    has_ids = any(jax.tree.leaves(max_ids))
    room = _room_for(every_k, max_every_k, has_ids)
    inner, given_axes = as_stage(tx), row_axes_lib.checked(row_axes)

    def init_fn(params: optax.Params) -> AccumulateState:
        leaves.check_params(params, floats_only=False)
        inner_state = inner.init(params)
        declared = row_axes_lib.declared(params, inner_state)

        buffers: dict[str, Arrays] = {}

        def no_values(param: ArrayLike, limit: int, count: int, name: str) -> jax.Array:
            param = jnp.asarray(param)
            dtype = dtypes.widened_dtype(param.dtype)
            if not limit or not param.ndim:
                buffers[name] = Arrays(ids=jnp.full(room * limit, -1, jnp.int32))
                return ops.full_like(param, 0, dtype)
            if row_axes is None:
                count = max(declared[name] or [_likely_axes(param.shape, limit, room)])
            count = min(count, param.ndim)
            buffers[name] = backlog.empty(param, room * limit, limit, count, dtype)
            return buffers[name].values

        no_ids = lambda _, limit, name: buffers[name].ids if limit else None
        if isinstance(params, _PLACEHOLDER):
            # `optax.tree.map_params` passes a placeholder to find the state that is
            # shaped like the parameters. The buffers are not, so leave it out of them.
            indices = values = max_ids
        else:
            limits = trees.broadcast_prefix(max_ids, params, "max_ids")
            counts = row_axes_lib.for_each_leaf(given_axes, params)
            names = jax.tree.map_with_path(lambda path, _: trees.name_of(path), params)
            values = boxes.for_each_param(no_values, params, limits, counts, names)
            indices = boxes.for_each_param(no_ids, params, limits, names)
        return AccumulateState(
            # In `stages.outline`, `every_k_of` reads `room` from this array's size.
            mini_step=jnp.zeros(room if stages.is_outlining.value else (), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            indices=indices,
            values=values,
            inner_state=inner_state,
        )

    def stored(
        leaf: Leaf, ids: _Ids, values: jax.Array, mini_step: jax.Array, k: ArrayLike
    ) -> tuple[_Ids, jax.Array]:
        """Returns a leaf's buffers after adding this micro-batch, divided by `k`."""
        limit = 0 if ids is None else len(ids) // room
        _check_limit(leaf, limit)
        if ids is None or not leaf.is_sparse:
            earlier = jnp.where(mini_step == 0, 0, values)
            return None, earlier + leaf.grad.astype(values.dtype) / k
        if callable(every_k):  # clear ids left by an earlier step with a larger `k`
            ids = jnp.where(mini_step == 0, -1, ids)
        grad, held = leaf.grad, Arrays(ids=ids, values=values)
        batch = Arrays(ids=grad.ids, values=grad.values, parts=grad.split_parts())
        held = backlog.with_batch(held, batch, limit, mini_step, k)
        return held.ids, held.values

    def update_fn(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        ids = flat.arrays_in(state.indices, "indices")
        values = flat.arrays_in(state.values, "values")
        k = divisor = every_k
        if callable(every_k):
            most = room if has_ids else None
            k, divisor = _scheduled(every_k(state.gradient_step), most)
        means, mini_step = [], state.mini_step
        for i, leaf in enumerate(flat):
            leaf = _in_held_form(leaf, ids[i], values[i])
            held = stored(leaf, ids[i], values[i], mini_step, divisor)
            ids[i], values[i] = held
            means.append(leaf.grad.from_split(*held) if leaf.is_sparse else values[i])
        is_full = jnp.asarray(mini_step) == k - 1
        updates, inner_state = gating.gated_update(
            inner, is_full, flat.with_grads(means), state.inner_state, extra
        )
        steps = optax.safe_increment(state.gradient_step)
        return updates, AccumulateState(
            mini_step=jnp.where(is_full, 0, mini_step + 1),
            gradient_step=jnp.where(is_full, steps, state.gradient_step),
            indices=flat.put_into(state.indices, ids),
            values=flat.put_into(state.values, values),
            inner_state=inner_state,
        )

    sizes = dict(max_ids=max_ids, max_every_k=max_every_k, row_axes=row_axes)
    return stages.wrapper(
        stages.flat_stage(init_fn, update_fn),
        lambda change, x: accumulate(change(tx, x.inner_state), every_k, **sizes),
    )


def _room_for(every_k: int | Callable, max_every_k: int | None, has_ids: bool) -> int:
    """Returns how many micro-batches the buffers of ids must hold."""
    if not callable(every_k):
        checks.check_count("every_k", every_k, 1)
        return every_k
    if max_every_k is not None:
        checks.check_count("max_every_k", max_every_k, 1)
        return max_every_k
    if not has_ids:
        return 1
    with jax.ensure_compile_time_eval():
        largest = np.max(jax.vmap(every_k)(jnp.asarray(_SAMPLED_STEPS)))
    if not 1 <= largest <= _MOST_ROOM:
        raise ValueError(
            f"The largest value of the schedule every_k is {largest}. Pass the largest "
            "that your run reaches as max_every_k."
        )
    return int(largest)


def _scheduled(k: ArrayLike, room: int | None) -> tuple[jax.Array, jax.Array]:
    """Returns `k` as an int32, and as a float divisor that is NaN if `k` is invalid."""
    k = jnp.asarray(k)
    whole = jnp.clip(k, 1, room).astype(jnp.int32)
    if jax_internals.is_traced(whole):
        report = lambda require, x: require(x[0] == x[1], _BAD_SCHEDULE, x[0])
        jax_internals.check_under_checkify(report, jnp.stack([k, whole]))
    elif k != whole:
        raise ValueError(_BAD_SCHEDULE.format(k))
    return whole, jnp.where(k == whole, whole, jnp.nan)


def _likely_axes(shape: tuple[int, ...], limit: int, room: int) -> int:
    """Guesses a leaf's `row_axes`. If the guess is wrong, `update` raises later.

    The guess is 1, unless the buffer would be huge and a micro-batch has more ids than
    the leaf has rows. Such a leaf is taken for a stack of tables.
    """
    is_huge = lambda axes: room * limit * math.prod(shape[axes:]) > _HUGE_BUFFER
    axes = 1
    while axes < len(shape) - 1 and limit > math.prod(shape[:axes]) and is_huge(axes):
        axes += 1
    return axes


@functools.lru_cache(maxsize=32)
def every_k_of(tx: optax.GradientTransformation, params: trees.Shapes) -> list[int]:
    """Lists the largest `every_k` of each `accumulate` in `tx`, inner ones first."""
    found, state = list[int](), stages.outline(tx, params.tree())
    flags.mapped(lambda x: found.append(x.mini_step.size), AccumulateState, state)
    return found


def _in_held_form(leaf: Leaf, ids: _Ids, values: jax.Array) -> Leaf:
    if not leaf.is_sparse:
        return leaf
    if ids is not None:
        axes, own = len(leaf.grad.shape) + 1 - values.ndim, leaf.grad.row_axes
        fitted = leaf.over(axes)
        if own < axes and fitted.grad.ids.size > len(ids):
            raise ValueError(
                f"{leaf.where} is looked up over {own} axes, but `accumulate` numbers "
                f"its rows over {axes}. Pass row_axes={own} for this leaf."
            )
        return fitted
    warning.warn_dense(
        f"{leaf.where} lists {leaf.grad.ids.size} ids, but its max_ids is 0, so it "
        "is summed densely and each step costs the whole table. Raise max_ids, or mark "
        "the leaf False in `sparse=` to accept this."
    )
    return leaf.with_grad(leaf.grad.coalesced().dense())


def _check_limit(leaf: Leaf, limit: int) -> None:
    if not leaf.is_sparse and limit:
        raise ValueError(
            f"{leaf.where} has a dense gradient, but its max_ids is {limit}. Set "
            "max_ids to 0 for this leaf."
        )
    if leaf.is_sparse and (count := leaf.grad.ids.size) > limit:
        raise ValueError(
            f"{leaf.where} lists {count} ids, but its max_ids is {limit}. Raise "
            f"max_ids for this leaf to at least {count}."
        )
