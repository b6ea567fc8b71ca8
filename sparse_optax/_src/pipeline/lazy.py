"""Running stock optax transformations on the listed rows only."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import interception, sparse_grad
from sparse_optax._src.engine import leaves
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.pipeline import probing
from sparse_optax._src.rows import ops, rounding, xla
from sparse_optax._src.sparse_grad import is_sparse


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs a stock optax transformation on the listed rows of each sparse leaf.

    It sums repeats, gathers those rows of the parameters and of the state, calls
    `tx`, and writes the state back. Dense leaves pass whole. That is exact for a
    rule that treats each row alone; a statistic of a whole leaf sees its listed
    rows. The state is that of `tx`, which sees 16-bit arrays as float32.

    Args:
        tx: The transformation. One of ours is returned as it is.

    Raises:
        ValueError: From `update`, if `tx` would lose gradients or depend on
            padding. The message names what to use instead.

    Examples:
        >>> table, tx = jnp.ones(3), so.lazy(optax.adamw(0.1, weight_decay=1.0))
        >>> grad = so.SparseGrad([1], [4.0], num_rows=3)
        >>> print(so.apply_gradients(tx, grad, tx.init(table), table)[0].round(3))
        [1.  0.8 1. ]
    """
    return _wrap(tx, unless_ours=False)


def as_stage(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`lazy(tx)`, except that a stock wrapper around one of ours runs as it is."""
    return _wrap(tx, unless_ours=True)


def _wrap(tx: Any, unless_ours: bool) -> optax.GradientTransformationExtraArgs:
    if isinstance(tx, interception.Stage):
        return tx
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"Expected an optax.GradientTransformation, but got {tx!r}. If that makes "
            "one, call it, as in optax.adam(1e-3)."
        )
    stock = optax.with_extra_args_support(tx)
    owners_by_shapes: dict[Any, dict[tuple, int]] = {}

    def checked_owners(flat: list[Leaf], tree: Any, state: Any, extra: dict) -> dict:
        shapes = (
            jax.tree.structure(state),
            tuple(map(jnp.shape, jax.tree.leaves(state))),
            tree,
            tuple(leaf.grad.shape for leaf in flat),
            tuple(is_sparse(x.grad) and x.grad.indices.shape for x in flat),
        )
        if shapes not in owners_by_shapes:
            owners = probing.row_owners(stock, flat, tree, state)
            probing.check_runs_on_listed_rows(stock, flat, tree, state, extra)
            owners_by_shapes[shapes] = owners
        return owners_by_shapes[shapes]

    def update_fn(updates: Any, state: Any, params: Any, **extra: Any) -> tuple:
        flat, tree = leaves.flatten(updates, params)
        has_sparse = any(is_sparse(leaf.grad) for leaf in flat)
        if has_sparse:
            probing.refuse_known_states(flat, state)
        if _holds_our_state(state):
            if unless_ours:
                return stock.update(updates, state, params, **extra)
            _check_nothing_to_round(flat)
        if not has_sparse:
            updates, params = jax.tree.map(rounding.widen, (updates, params))
            return stock.update(updates, state, params, **extra)

        owners = checked_owners(flat, tree, state, extra)
        for leaf in flat:
            sparse_grad.check_not_rounded(leaf.grad, leaf.where)
        grads = [leaves.coalesced(leaf.grad) for leaf in flat]
        ids = {i: grad.indices for i, grad in enumerate(grads) if is_sparse(grad)}

        def listed(array: Any, owner: int | None) -> Any:
            if owner not in ids:
                return array
            return ops.gather(jnp.asarray(array), ids[owner])

        if params is not None:
            rows = (listed(leaf.param, i) for i, leaf in enumerate(flat))
            params = tree.unflatten(map(rounding.widen, rows))
        gathered = jax.tree.map_with_path(lambda p, x: listed(x, owners.get(p)), state)
        values, new_state = stock.update(
            tree.unflatten(map(leaves.values_of, grads)), gathered, params, **extra
        )
        whole, old = (dict(jax.tree.leaves_with_path(x)) for x in (state, gathered))

        def written(path: tuple, rows: Any) -> Any:
            if path not in owners:
                return rows
            own_ids = ids[owners[path]]
            rows = xla.replacing(own_ids, old[path], rows)
            return ops.scatter(jnp.asarray(whole[path]), own_ids, rows)

        updates = (
            leaves.with_values(grad, new) if is_sparse(grad) else new
            for grad, new in zip(grads, tree.flatten_up_to(values), strict=True)
        )
        return tree.unflatten(updates), jax.tree.map_with_path(written, new_state)

    return interception.stage(lambda params: _init(stock, params), update_fn)


def _holds_our_state(state: Any) -> bool:
    modules = (node_type.__module__ for node_type in probing.node_types(state))
    return any(module.startswith("sparse_optax.") for module in modules)


def _check_nothing_to_round(flat: list[Leaf]) -> None:
    for leaf in flat:
        if leaf.param is not None and rounding.is_16_bit(leaf.param.dtype):
            raise ValueError(
                f"{leaf.where} is {leaf.param.dtype}, and inside `lazy` a sparse_optax "
                "optimizer cannot round it. List the stages in sparse_optax.chain."
            )


def _init(tx: optax.GradientTransformation, params: Any) -> Any:
    """The state of `tx` for widened parameters, sharded as they are."""

    def init(params: Any) -> Any:
        tables = dict(jax.tree.leaves_with_path(params))

        def sharded(path: tuple, array: Any) -> Any:
            for start in range(len(path) + 1):
                table = tables.get(path[start:])
                if table is not None and jnp.shape(table) == jnp.shape(array):
                    return ops.shard_like(table, array)
            return array

        state = tx.init(jax.tree.map(rounding.widen, params))
        return jax.tree.map_with_path(sharded, state)

    leaves.check_params(params)
    # Under `jit`, the float32 copy of a 16-bit table is never made.
    return (jax.jit(init) if rounding.has_16_bits(params) else init)(params)
