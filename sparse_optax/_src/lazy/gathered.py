"""Running a stock transformation on gathered copies of the listed rows."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.engine import leaf_math, together
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.lazy import padding
from sparse_optax._src.lazy.row_analysis import Reductions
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
        results = padding.evaluate(traced.jaxpr, traced.arrays, in_turn, is_padding)
        steps, new_state = traced.results.filled(results)
        # A norm of the table may go only into the state. The table's write must wait.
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
