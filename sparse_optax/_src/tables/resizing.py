"""Growing and shrinking tables together with their optimizer state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.base.trees import changed
from sparse_optax._src.exact import current
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.rows import ops, placement
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import FreezeRowsState, TrackChangesState
from sparse_optax._src.tables import arguments, pending
from sparse_optax._src.tables import owners as owners_lib


def resize(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    tables: PyTree,
    *,
    row_axes: PrefixTree = None,
) -> tuple[optax.Params, optax.OptState]:
    """Gives tables another number of rows, and returns `(params, opt_state)`.

    Existing rows keep their values and their state. Added rows get their values from
    `tables` and their state from `tx.init`, and are not frozen. Shrinking drops the
    last rows. The call goes over the whole tables, and flushes an exact optimizer.

    `tables` is a tree like `params` of fresh arrays, with the new sizes and shardings,
    or None for a leaf to leave alone. An array that has not been placed on devices is
    sharded like the old one. See `read_rows` for the other arguments.

    Examples:
        >>> table, tx = jnp.ones(2), so.adagrad(0.5)
        >>> grad = so.SparseGrad([1], [2.0], num_rows=2)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> table, state = so.resize(tx, table, state, jnp.zeros(3))
        >>> print(table.round(2), state.accumulator)
        [1.  0.5 0. ] [0. 4. 0.]
    """
    tables = arguments.for_tables(tables, params, "resize: `tables`")
    old_tables = trees.by_name(params)
    tables = {name: _placed(x, old_tables[name]) for name, x in tables.items()}
    row_dims = arguments.row_dims_of(params, opt_state, tables, row_axes, "resize")
    owners = owners_lib.find(tx, params, opt_state, row_dims, "resize")
    for name, old in trees.by_name(params).items():
        if name in tables:
            _check_fits(name, old, tables[name], len(row_dims[name]))
    if exact_state.find(opt_state):  # flush first, as the ring's length will change
        params, opt_state = current.flush(params, opt_state)

    def renumbered(_: str, name: str, held: pending.Held) -> pending.Held:
        old = row_dims[name]
        return held.renumbered(old, tables[name].shape[: len(old)])

    opt_state = pending.visited(renumbered, tx, params, opt_state, row_dims)
    params = changed(lambda name, old: _over(tables[name], old), tables, params)
    fresh_state = tx.init(params)
    fresh = trees.by_name(fresh_state)
    if not owners.keys() <= fresh.keys() <= trees.by_name(opt_state).keys():
        raise ValueError(
            "resize: `tx` has another kind of state for the new sizes. Give its labels "
            "and masks as trees, not as functions of the size."
        )
    opt_state = changed(lambda name, old: _over(fresh[name], old), owners, opt_state)
    restarts = iter(exact_state.find(fresh_state))

    def restarted(state: exact_state.ExactState) -> exact_state.ExactState:
        new = next(restarts)
        boxes = jax.tree.structure((state.history, state.last_step))
        arrays = jax.tree.leaves((new.history, new.last_step))
        history, last_step = boxes.unflatten(arrays)
        return state._replace(history=history, last_step=last_step)

    def longer(name: str, old: jax.Array) -> jax.Array:
        return _over(ops.full_like(tables[name], False, bool, row_axes=old.ndim), old)

    with_longer_flags = lambda x: x._make((changed(longer, tables, x[0]), x[1]))
    for kind in FreezeRowsState, TrackChangesState:
        opt_state = flags.mapped(with_longer_flags, kind, opt_state)
    return params, flags.all_changed(exact_state.replaced(restarted, opt_state))


def _placed(new: jax.typing.ArrayLike, old: jax.Array) -> jax.Array:
    """Shards `new` like `old`, if it has no place of its own and divides evenly."""
    is_traced = jax_internals.is_traced(new, old)
    is_placed, new = is_traced or getattr(new, "committed", False), jnp.asarray(new)
    if is_placed or new.ndim != jnp.ndim(old):
        return new
    if not isinstance(sharding := getattr(old, "sharding", None), jax.NamedSharding):
        return new
    counts = np.floor_divide(old.shape, sharding.shard_shape(old.shape))
    return new if np.mod(new.shape, counts).any() else jax.device_put(new, sharding)


def _check_fits(name: str, old: jax.Array, new: jax.Array, row_axes: int) -> None:
    form = lambda x: (x.dtype, x.ndim, x.shape[row_axes:])
    if form(jnp.asarray(old)) != form(new):
        raise ValueError(
            f"resize: {arguments.describe(name)} is {old.dtype} of shape {old.shape}, "
            f"but its new array is {new.dtype} of shape {new.shape}. Change only the "
            "number of rows. For a stack of tables, pass `row_axes`."
        )


def _over(new: jax.Array, old: jax.Array) -> jax.Array:
    """Pastes `old` over `new` where they overlap. The result has `new`'s sharding."""
    corner = tuple(map(slice, map(min, new.shape, old.shape)))
    paste = lambda new, old: new.at[corner].set(old[corner].astype(new.dtype))
    aval = jax.typeof(new)
    if aval.sharding.mesh.explicit_axes:
        with placement.on_mesh_of(aval):
            return jax.sharding.auto_axes(paste, out_sharding=aval.sharding)(new, old)
    if jax_internals.is_traced(new, old):
        return ops.shard_like(new, paste(new, old))
    sharding = new.sharding if new.committed else None
    return jax.jit(paste, out_shardings=sharding)(new, old)
