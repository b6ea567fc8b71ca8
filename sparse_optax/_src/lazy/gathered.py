"""Running a stock transformation on gathered copies of the listed rows.

Padding is gathered as rows of zeros, but the transformation may turn those into NaN or
noise, and then count them in a norm. So if it reduces over the rows, we evaluate its
jaxpr ourselves, and mask the padding in each reduction.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, jax_internals, jaxprs, kinds, trees
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.engine import leaf_math, together
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.lazy.row_analysis import Reductions, RowAxis
from sparse_optax._src.lazy.stock_call import StockCall
from sparse_optax._src.lazy.traced_update import TracedUpdate
from sparse_optax._src.rows import ops, order
from sparse_optax._src.rows.order import replacing


def run(call: StockCall, reductions: Reductions) -> tuple[Leaves, optax.OptState]:
    """Runs `call` on gathered rows, and masks padding in each of `reductions`."""
    flat, owners = together.coalesced(call.flat), call.owners
    sparse = flat.sparse

    # Gathering merges the row axes of a stack of tables into one. `update` may branch
    # on `ndim`, so axes of length 1 are added to restore the rank.
    spare = {i: tuple(range(1, grad.row_axes)) for i, grad in sparse.items()}
    expand = lambda rows, i: jnp.expand_dims(rows, spare[i]) if spare.get(i) else rows
    squeeze = lambda rows, i: jnp.squeeze(rows, spare[i]) if spare.get(i) else rows
    listed = lambda x, i: expand(sparse[i].rows_of(x), i) if i in sparse else x

    params = None
    if flat.params is not None:
        rows = (listed(leaf.param, i) for i, leaf in enumerate(flat))
        params = flat.tree.unflatten(map(dtypes.widen, rows))
    state = trees.map_by_path(lambda path, x: listed(x, owners.get(path)), call.state)
    values = (expand(leaf_math.values_of(x), i) for i, x in enumerate(flat.grads))
    arguments = flat.tree.unflatten(values), state, params
    if any(map(any, reductions)):
        traced = TracedUpdate(call.update, arguments)
        is_padding = {i: grad.ids < 0 for i, grad in sparse.items()}
        in_turn = iter(reductions)
        results = _run_masked(traced.jaxpr, traced.arrays, in_turn, is_padding)
        steps, new_state = traced.results.filled(results)
        # Make the update's ids depend on any read of the table. Otherwise a read that
        # only feeds the state (such as a norm) makes XLA copy the table to write it.
        positions = trees.by_path(traced.inputs[2])
        for i, grad in sparse.items():
            if (position := positions.get(flat[i].path)) in traced.inputs_read:
                ids = order.after(grad.ids, traced.arrays[position])
                sparse[i] = dataclasses.replace(grad, ids=ids)
    else:
        steps, new_state = call.update(*arguments)
    whole, old = trees.by_path(call.state), trees.by_path(state)

    def written(path: str, rows: jax.Array) -> jax.Array:
        if path not in owners:
            return rows
        ids = sparse[owners[path]].ids
        rows = squeeze(replacing(ids, old[path], rows), owners[path])
        return ops.scatter(jnp.asarray(whole[path]), ids, rows)

    updates = flat.tree.flatten_up_to(steps)
    for i, grad in sparse.items():
        updates[i] = grad if grad.is_final else grad.with_values(squeeze(updates[i], i))
    return flat.with_grads(updates), trees.map_by_path(written, new_state)


def _run_masked(
    jaxpr: Jaxpr,
    arguments: Sequence[jax.Array],
    reductions: Iterator[Sequence[RowAxis | None]],
    is_padding: Mapping[int, jax.Array],
) -> list[jax.Array]:
    """Runs `jaxpr` on gathered rows, and keeps padding rows out of its reductions.

    `reductions` yields, for each reduction in turn, the row axis of each operand.
    `is_padding` maps each table to a flag for each of its gathered rows.
    """
    run = functools.partial(_run_masked, reductions=reductions, is_padding=is_padding)

    def apply(eqn: Eqn, operands: list[jax.Array]) -> list[jax.Array]:
        name = eqn.primitive.name
        with jax_internals.context_of(eqn):
            if name in kinds.INLINED:
                return run(jaxprs.called_jaxpr(eqn), operands)
            if name == "cond":
                index, *rest = operands
                branch = lambda body: functools.partial(run, body, rest)
                return jax.lax.switch(index, list(map(branch, eqn.params["branches"])))
            if name in kinds.NEUTRAL:
                pairs = zip(operands, next(reductions), strict=True)
                operands = [_masked(x, rows, is_padding) for x, rows in pairs]
            return jax_internals.bind(eqn, *operands)

    results = jaxprs.walk(jaxpr, arguments, apply, lambda value, _: value)
    return list(map(jnp.asarray, results))


def _masked(
    array: jax.Array, rows: RowAxis | None, is_padding: Mapping[int, jax.Array]
) -> jax.Array:
    if rows is None or array.size == 0:
        return array
    flags, axis, fill = is_padding[rows.table], rows.axis, rows.fill
    if jnp.issubdtype(array.dtype, jnp.integer):
        info = jnp.iinfo(array.dtype)
        fill = min(max(fill, info.min), info.max)
    # The axis may hold several elements of each row, as it does after `ravel`.
    flags = jnp.repeat(flags, array.shape[axis] // flags.size)
    flags = jnp.expand_dims(flags, [x for x in range(array.ndim) if x != axis])
    return jnp.where(flags, jnp.array(fill, array.dtype), array)
