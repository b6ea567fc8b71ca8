"""Running stock optax transformations on the listed rows only."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, jax_internals, sparse_grad
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine import leaf_math, leaves, stages, states, together
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.pipeline import idle_rows, padding, probing
from sparse_optax._src.pipeline.stock_rules import StockRules
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.arrays import replacing
from sparse_optax._src.rows.programs.program import NotLocalError
from sparse_optax._src.sparse_grad import is_final, is_sparse, listed_rows


class _Probed(NamedTuple):
    """What tracing a transformation has shown.

    Attributes:
        owners: The leaf that each per-row array of the state follows, by its path.
        reduces: Whether it has a sum or the like, which padding could enter.
        length: A number of rows that it can be traced with and no array has, if any.
    """

    owners: dict
    reduces: bool
    length: int | None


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
    if isinstance(tx, stages.Stage):
        return tx
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"Expected an optax.GradientTransformation, but got {tx!r}. If that makes "
            "one, call it, as in optax.adam(1e-3)."
        )
    stock = optax.with_extra_args_support(tx)
    probes: dict[Any, _Probed] = {}

    def probed(flat: list[Leaf], tree: Any, state: Any, extra: dict) -> _Probed:
        shapes = (
            jax.tree.structure(state),
            tuple(map(jnp.shape, jax.tree.leaves(state))),
            tree,
            tuple(leaf.grad.shape for leaf in flat),
            tuple(
                is_sparse(x.grad)
                and (x.grad.row_axes, x.grad.indices.shape, is_final(x.grad))
                for x in flat
            ),
        )
        if shapes not in probes:
            probing.check_keeps_final_updates(stock, flat, tree, extra)
            probes[shapes] = _Probed(
                probing.row_owners(stock, flat, tree, state),
                *probing.check_runs_on_listed_rows(stock, flat, tree, state, extra),
            )
        return probes[shapes]

    def as_rules(flat: list[Leaf], tree: Any, state: Any, extra: dict) -> Any:
        """`tx` as rules, which save work under `jit` on one device, or else None."""
        grads = [sparse_grad.entries(x.grad) for x in flat if is_sparse(x.grad)]
        arrays = [
            *(x.values for x in grads),
            *jax.tree.leaves((state, [x.param for x in flat])),
        ]
        if (
            not grads
            or states.holds_ours(state)
            or any(x.is_final for x in grads)
            or not jax_internals.is_traced(arrays)
            or not shards.mesh_of(*arrays).empty
        ):
            return None
        owners, _, length = probed(flat, tree, state, extra)
        try:
            update = functools.partial(stock.update, **extra)
            return length and StockRules(update, flat, tree, state, owners, length)
        except NotLocalError:
            return None

    def update_fn(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        flat, tree = leaves.flatten(updates, params)
        has_sparse = any(is_sparse(leaf.grad) for leaf in flat)
        if has_sparse:
            probing.refuse_known_states(flat, state)
        if rules := as_rules(flat, tree, state, extra):
            return rules.add_to(queue)
        flat = queue.run_on_all(flat)
        updates = tree.unflatten(leaf.grad for leaf in flat)
        if states.holds_ours(state):
            if unless_ours:
                # Our updates are float32, and a wrapper may need gradients to match.
                updates = jax.tree.map(_widen_dense, updates, is_leaf=is_sparse)
                return stock.update(updates, state, params, **extra)
            _check_runs_inside_lazy(flat, state)
        if not has_sparse:
            updates, params = jax.tree.map(dtypes.widen, (updates, params))
            return stock.update(updates, state, params, **extra)

        owners, reduces, _ = probed(flat, tree, state, extra)
        grads = together.coalesced(flat)
        ids = {i: grad.indices for i, grad in enumerate(grads) if is_sparse(grad)}

        # `tx` may tell leaves apart by their number of axes, so a stack keeps it.
        spare = {i: tuple(range(1, grads[i].row_axes)) for i in ids}
        padded = lambda rows, i: (
            jnp.expand_dims(rows, spare[i]) if spare.get(i) else rows
        )
        flat_rows = lambda rows, i: (
            jnp.squeeze(rows, spare[i]) if spare.get(i) else rows
        )

        def listed(array: Any, owner: Any) -> Any:
            if owner not in ids:
                return array
            return padded(listed_rows(array, grads[owner]), owner)

        if params is not None:
            rows = (listed(leaf.param, i) for i, leaf in enumerate(flat))
            params = tree.unflatten(map(dtypes.widen, rows))
        gathered = jax.tree.map_with_path(lambda p, x: listed(x, owners.get(p)), state)
        values = (padded(leaf_math.values_of(grad), i) for i, grad in enumerate(grads))
        arguments = tree.unflatten(values), gathered, params
        run = functools.partial(stock.update, **extra)
        if reduces:
            is_padding = {i: own < 0 for i, own in ids.items()}
            of_leaves = [is_padding.get(i) for i in range(len(flat))]
            paths = dict(jax.tree.leaves_with_path(state))
            of_state = [is_padding.get(owners.get(path, -1)) for path in paths]
            flags = of_leaves + of_state + ([] if params is None else of_leaves)
            steps, new_state = padding.call_ignoring(run, arguments, flags)
        else:
            steps, new_state = run(*arguments)
        whole, old = (dict(jax.tree.leaves_with_path(x)) for x in (state, gathered))

        def written(path: tuple, rows: Any) -> Any:
            if path not in owners:
                return rows
            own_ids = ids[owners[path]]
            rows = flat_rows(replacing(own_ids, old[path], rows), owners[path])
            return ops.scatter(jnp.asarray(whole[path]), own_ids, rows)

        updates = (
            grad if is_final(grad) else leaf_math.with_values(grad, flat_rows(step, i))
            for i, (grad, step) in enumerate(
                zip(grads, tree.flatten_up_to(steps), strict=True)
            )
        )
        return tree.unflatten(updates), jax.tree.map_with_path(written, new_state)

    init_fn = lambda params: _init(stock, params)
    check = idle_rows.checker(
        stages.queueing_stage(init_fn, update_fn, takes_final=True)
    )

    def cautious(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        steps, new_state = update_fn(queue, updates, state, params, **extra)
        if not states.holds_ours(state):
            steps = idle_rows.with_caution(steps, check, updates, state, params, extra)
        return steps, new_state

    return stages.queueing_stage(init_fn, cautious, takes_final=True)


def _widen_dense(grad: Any) -> Any:
    return grad if is_sparse(grad) else dtypes.widen(grad)


def _check_runs_inside_lazy(flat: list[Leaf], state: Any) -> None:
    for leaf in flat:
        if is_sparse(leaf.grad) and exact_state.find(state):
            raise ValueError(
                f"{leaf.where} is sparse, and inside `lazy` a sparse_optax.exact "
                "optimizer would see only its listed rows. List the stages in "
                "sparse_optax.chain."
            )
        if is_sparse(leaf.grad) and dtypes.has_16_bits(leaf.param):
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

        state = tx.init(jax.tree.map(dtypes.widen, params))
        return jax.tree.map_with_path(sharded, state)

    leaves.check_params(params, floats_only=False)
    # Under `jit`, the float32 copy of a 16-bit table is never made.
    return (jax.jit(init) if dtypes.has_16_bits(params) else init)(params)
