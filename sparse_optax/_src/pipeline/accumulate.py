"""Averaging the gradients of several micro-batches."""

import contextvars
import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, sparse_grad, warning
from sparse_optax._src.engine import leaves, prefixes, stages, states
from sparse_optax._src.engine import row_axes as row_axes_lib
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.pipeline import gating
from sparse_optax._src.pipeline.lazy import as_stage
from sparse_optax._src.rows import flags, ops, shards
from sparse_optax._src.sparse_grad import is_sparse


def _placeholder_type() -> type:
    seen: list[Any] = []
    optax.tree.map_params(seen.append, None, None)
    return type(seen[0])


# What `optax.tree.map_params` gives `init`, to find the state that follows parameters.
_PLACEHOLDER = _placeholder_type()
# While this is set, `init` shows `every_k` as the length of `mini_step`.
_shows_every_k = contextvars.ContextVar("sparse_optax_shows_every_k", default=False)


@states.register
class AccumulateState(NamedTuple):
    """State of `accumulate`.

    Attributes:
        mini_step: Micro-batches held, from 0 to `every_k - 1`.
        gradient_step: Steps that the inner transformation has taken.
        indices: For a sparse leaf, `every_k * max_ids` ids; else None.
        values: Their rows, or a dense leaf's sum, divided by `every_k`.
        inner_state: The state of the inner transformation.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    indices: Any
    values: optax.Updates
    inner_state: optax.OptState


def accumulate(
    tx: optax.GradientTransformation,
    every_k: int,
    *,
    max_ids: Any,
    row_axes: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Steps `tx` once for every `every_k` micro-batches, on their mean gradient.

    This is `optax.MultiSteps` with no table-sized buffer: it keeps the listed
    ids and rows. The updates in between change nothing.

    Args:
        tx: The transformation. A stock one is made `lazy`.
        every_k: The number of micro-batches in a step.
        max_ids: A prefix tree that gives, for each leaf, the most ids that one
            micro-batch lists, repeats and padding included; 0 for a dense leaf.
            More raise an error when the step is traced.
        row_axes: How many leading axes of a leaf number its rows: 1 by default, and 2
            for a stack of tables. A number, or a prefix tree of them.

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
    _check_count("every_k", every_k, 1)
    for limit in jax.tree.leaves(max_ids):
        _check_count("max_ids", limit, 0)
    inner, row_axes = as_stage(tx), row_axes_lib.checked(row_axes)

    def init_fn(params: optax.Params) -> AccumulateState:
        leaves.check_params(params, floats_only=False)

        def no_ids(_: Any, limit: int) -> jax.Array | None:
            return jnp.full(every_k * limit, -1, jnp.int32) if limit else None

        def no_values(param: Any, limit: int, count: int) -> jax.Array:
            param = jnp.asarray(param)
            dtype = dtypes.widened_dtype(param.dtype)
            if not limit or not param.ndim:
                return ops.full_like(param, 0, dtype)
            ids = jnp.full(every_k * limit, -1, jnp.int32)
            return jnp.zeros_like(ops.gather(param, ids, min(count, param.ndim)), dtype)

        if isinstance(params, _PLACEHOLDER):
            # Pending entries are not rows of a table, so `map_params` must skip them.
            indices = values = max_ids
        else:
            limits = prefixes.broadcast(max_ids, params, "max_ids")
            indices = states.for_each_param(no_ids, params, limits)
            values = states.for_each_param(
                no_values, params, limits, row_axes_lib.for_each_leaf(row_axes, params)
            )
        return AccumulateState(
            mini_step=jnp.zeros(every_k if _shows_every_k.get() else (), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            indices=indices,
            values=values,
            inner_state=inner.init(params),
        )

    def stored(leaf: Leaf, ids: Any, values: Any, mini_step: jax.Array) -> tuple:
        """The ids and values of a leaf with this micro-batch added."""
        limit = 0 if ids is None else len(ids) // every_k
        _check_limit(leaf, limit)
        if not is_sparse(leaf.grad):
            earlier = jnp.where(mini_step == 0, 0, values)
            return None, earlier + leaf.grad.astype(values.dtype) / every_k
        new = sparse_grad.entries(leaf.grad)
        new_ids = jnp.pad(new.ids, (0, limit - new.ids.size), constant_values=-1)
        rows = new.values.astype(values.dtype) / every_k

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            held, new = shards.alike(held, new)
            return jax.lax.dynamic_update_slice_in_dim(held, new, mini_step * limit, 0)

        return write(ids, new_ids), write(values, rows)

    def update_fn(updates: Any, state: Any, params: Any, **extra: Any) -> tuple:
        flat, tree = leaves.flatten(updates, params)
        ids = states.arrays_of(state.indices, flat, "indices")
        values = states.arrays_of(state.values, flat, "values")
        means = []
        for i, leaf in enumerate(flat):
            leaf = _in_held_form(leaf, ids[i], values[i])
            ids[i], values[i] = stored(leaf, ids[i], values[i], state.mini_step)
            if is_sparse(leaf.grad):
                held = sparse_grad.entries(leaf.grad).replaced(ids[i], values[i])
                means.append(sparse_grad.from_entries(held))
            else:
                means.append(values[i])
        is_full = jnp.asarray(state.mini_step) == every_k - 1
        updates, inner_state = gating.gated_update(
            inner, is_full, tree.unflatten(means), state.inner_state, params, extra
        )
        steps = optax.safe_increment(state.gradient_step)
        return updates, AccumulateState(
            mini_step=jnp.where(is_full, 0, state.mini_step + 1),
            gradient_step=jnp.where(is_full, steps, state.gradient_step),
            indices=states.with_arrays(state.indices, flat, ids),
            values=states.with_arrays(state.values, flat, values),
            inner_state=inner_state,
        )

    return stages.stage(init_fn, update_fn)


def every_k_of(tx: optax.GradientTransformation, params: Any) -> list[int]:
    """That of each `accumulate` in `tx`, in the order of `flags.mapped`."""
    token, found = _shows_every_k.set(True), list[int]()
    try:
        state = jax.eval_shape(lambda params: tx.init(params), params)
    finally:
        _shows_every_k.reset(token)
    flags.mapped(lambda x: found.append(x.mini_step.size), AccumulateState, state)
    return found


def _in_held_form(leaf: Leaf, ids: Any, values: jax.Array) -> Leaf:
    if not is_sparse(leaf.grad):
        return leaf
    if ids is not None:
        return row_axes_lib.fitted(leaf, len(leaf.grad.shape) + 1 - values.ndim)
    warning.warn_dense(
        f"{leaf.where} lists {leaf.grad.indices.size} ids, but its max_ids is 0, so it "
        "is summed densely and each step costs the whole table. Raise max_ids, or mark "
        "the leaf False in `sparse=` to accept this."
    )
    return dataclasses.replace(leaf, grad=leaf.grad.coalesce().to_dense())


def _check_count(name: str, value: Any, lowest: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < lowest:
        raise ValueError(
            f"{name} must be a Python integer of at least {lowest}, but is {value!r}."
        )


def _check_limit(leaf: Leaf, limit: int) -> None:
    if not is_sparse(leaf.grad):
        if limit:
            raise ValueError(
                f"{leaf.where} has a dense gradient, but its max_ids is {limit}. Set "
                "max_ids to 0 for this leaf."
            )
    elif (count := leaf.grad.indices.size) > limit:
        raise ValueError(
            f"{leaf.where} lists {count} ids, but its max_ids is {limit}. Raise "
            f"max_ids for this leaf to at least {count}."
        )
