"""Running a stock transformation on gathered copies of the listed rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes, jax_internals
from sparse_optax._src.autodiff import tracing
from sparse_optax._src.engine import leaf_math, together
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.pipeline import padding
from sparse_optax._src.rows import ops
from sparse_optax._src.rows.arrays import replacing
from sparse_optax._src.sparse_grad import is_final, is_sparse, listed_rows


def run(
    update: Callable,
    flat: Sequence[Leaf],
    tree: Any,
    state: Any,
    owners: Mapping[tuple, int],
    reductions: list,
) -> tuple[Any, Any]:
    """Calls `update(grads, state, params)`. See `Plan` for the last two arguments."""
    grads = together.coalesced(flat)
    ids = {i: grad.indices for i, grad in enumerate(grads) if is_sparse(grad)}

    # `update` may tell leaves apart by their number of axes, so a stack keeps it.
    spare = {i: tuple(range(1, grads[i].row_axes)) for i in ids}
    padded = lambda rows, i: jnp.expand_dims(rows, spare[i]) if spare.get(i) else rows
    flat_rows = lambda rows, i: jnp.squeeze(rows, spare[i]) if spare.get(i) else rows

    def listed(array: Any, owner: Any) -> Any:
        if owner not in ids:
            return array
        return padded(listed_rows(array, grads[owner]), owner)

    params = None
    if flat[0].param is not None:
        rows = (listed(leaf.param, i) for i, leaf in enumerate(flat))
        params = tree.unflatten(map(dtypes.widen, rows))
    gathered = jax.tree.map_with_path(lambda p, x: listed(x, owners.get(p)), state)
    values = (padded(leaf_math.values_of(grad), i) for i, grad in enumerate(grads))
    arguments = tree.unflatten(values), gathered, params
    if any(map(any, reductions)):
        is_padding = {i: own < 0 for i, own in ids.items()}
        steps, new_state = _ignoring(update, arguments, reductions, is_padding)
    else:
        steps, new_state = update(*arguments)
    whole, old = (dict(jax.tree.leaves_with_path(x)) for x in (state, gathered))

    def written(path: tuple, rows: Any) -> Any:
        if path not in owners:
            return rows
        own_ids = ids[owners[path]]
        rows = flat_rows(replacing(own_ids, old[path], rows), owners[path])
        return ops.scatter(jnp.asarray(whole[path]), own_ids, rows)

    pairs = enumerate(zip(grads, tree.flatten_up_to(steps), strict=True))
    updates = (
        grad if is_final(grad) else leaf_math.with_values(grad, flat_rows(step, i))
        for i, (grad, step) in pairs
    )
    return tree.unflatten(updates), jax.tree.map_with_path(written, new_state)


def _ignoring(
    update: Callable, arguments: tuple, reductions: list, is_padding: Mapping
) -> tuple[Any, Any]:
    skeleton, arrays = tracing.Skeleton.of(arguments, tracing.is_array)
    on_arrays = lambda *arrays: update(*skeleton.filled(arrays))
    jaxpr, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*arrays)
    jaxpr = jax_internals.without_dead_code(jaxpr)
    results = padding.evaluate(jaxpr, arrays, iter(reductions), is_padding)
    return jax.tree.structure(shapes).unflatten(results)
