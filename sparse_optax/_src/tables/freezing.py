"""Keeping some rows of a table as they are."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.rows import ops
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state.flags import FreezeRowsState
from sparse_optax._src.tables import arguments
from sparse_optax._src.tables import owners as owners_lib


def freeze_rows(
    tx: optax.GradientTransformation, frozen: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx`, so that it never changes the `frozen` rows or their state.

    Weight decay and momentum leave frozen rows alone too, even in an exact optimizer.
    Their gradients are dropped, so they count in no norm. Put `freeze_rows` around the
    whole optimizer.

    The masks are kept in the state, sharded as their tables are. To change them in
    mid-run, use `state._replace(frozen=...)`. If `tx` is exact, that raises unless
    `exact.flush` has brought the rows up to date.

    Args:
        tx: The transformation. A stock one runs as in `chain`.
        frozen: A tree like the parameters, with a boolean for each row of a table or
            of a stack of tables. It may leave out a leaf, or have None for it.

    Examples:
        >>> table = jnp.ones(3)
        >>> tx = so.freeze_rows(so.adam(0.1), [True, False, False])
        >>> grad = so.SparseGrad([0, 1], [4.0, 4.0], num_rows=3)
        >>> print(so.apply_gradients(tx, grad, tx.init(table), table)[0].round(2))
        [1.  0.9 1. ]
    """
    inner = as_stage(tx)

    def init_fn(params: optax.Params) -> FreezeRowsState:
        masks = {}
        if jax.tree.leaves(params):  # `optax.tree.map_params` passes an empty tree
            masks = arguments.for_tables(frozen, params, "freeze_rows: `frozen`")
        place = lambda name, table: _placed(name, masks[name], table)
        held = trees.changed(place, masks, params, keep=False)
        return FreezeRowsState(boxes.fitted(held, params), inner.init(params))

    def update_fn(flat: Leaves, state: optax.OptState, /, **extra: Any) -> Stepped:
        held = flat.arrays_in(state.frozen, "frozen")
        masks = list(map(leaves.as_array, held))
        grads = flat.with_grads(map(_without_frozen, flat, masks)).unflatten()
        given = exact_state.with_masks(state.inner_state, state.frozen)
        updates, new = inner.update(grads, given, flat.params, **extra)
        new = exact_state.without_masks(new)

        # An optimizer steps every row of a dense leaf, so frozen ones are put back.
        steps = flat.tree.flatten_up_to(updates)
        is_dense = trees.by_name(flat.tree.unflatten(not is_sparse(x) for x in steps))
        dense = {k: x for k, x in trees.by_name(state.frozen).items() if is_dense[k]}
        if dense:
            like = flat.tree.unflatten(map(_stand_in, flat))
            dims = {name: mask.shape for name, mask in dense.items()}
            old_state = state.inner_state
            owners = owners_lib.find(inner, like, old_state, dims, "freeze_rows")
            before = trees.by_name(old_state)
            still = lambda table, x, old: jnp.where(per_entry(dense[table], x), old, x)
            put_back = lambda name, x: still(owners[name], x, before[name])
            new = trees.changed(put_back, owners, new)
            # Frozen rows get -0.0, since adding 0.0 would change a parameter of -0.0.
            updates = trees.changed(lambda k, x: still(k, x, -0.0), dense, updates)
        return updates, FreezeRowsState(state.frozen, new)

    return stages.wrapper(
        stages.flat_stage(init_fn, update_fn),
        lambda change, x: freeze_rows(change(tx, x.inner_state), frozen),
    )


def _stand_in(leaf: Leaf) -> jax.ShapeDtypeStruct:
    dtype = (leaf.grad if leaf.param is None else leaf.param).dtype
    return jax.ShapeDtypeStruct(leaf.grad.shape, dtype)


def _placed(name: str, mask: jax.typing.ArrayLike, table: jax.Array) -> jax.Array:
    mask = jnp.array(mask)
    if mask.dtype != bool or not mask.ndim:
        raise TypeError(
            f"freeze_rows: the mask for {arguments.describe(name)} is {mask.dtype} of "
            f"shape {mask.shape}. Give a boolean for each row, such as "
            "`np.isin(np.arange(len(table)), ids)`."
        )
    # Do not raise on a wrong shape here: `layout.probe` calls `init` on longer tables.
    if mask.shape != jnp.shape(table)[: mask.ndim]:
        return mask
    return ops.full_like(jnp.asarray(table), False, bool, row_axes=mask.ndim) | mask


def _without_frozen(leaf: Leaf, mask: jax.Array | None) -> leaves.Gradient:
    if mask is None:
        return leaf.grad
    if mask.shape != leaf.grad.shape[: mask.ndim]:
        raise ValueError(
            f"{leaf.where} has shape {leaf.grad.shape}, but its mask in freeze_rows "
            f"has shape {mask.shape}. Give one boolean for each row."
        )
    if not leaf.is_sparse:
        return jnp.where(per_entry(mask, leaf.grad), 0, leaf.grad)
    listed = leaf.over(max(mask.ndim, leaf.grad.row_axes)).grad
    ids = flags.unfrozen(listed.ids, listed.row_dims, jnp.asarray(mask))
    return listed.replaced(ids, listed.values, pooled=listed.known.pooled)
