"""Running stock optax transformations on sparse gradients."""

import contextvars
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, jax_internals, sparse_grad, warning
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine import leaf_math, leaves, stages, states
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.entries import Context
from sparse_optax._src.pipeline import gathered, stock_plan
from sparse_optax._src.pipeline.stock_plan import Plan
from sparse_optax._src.pipeline.stock_rules import StockRules
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.programs.program import NotLocalError
from sparse_optax._src.sparse_grad import is_final, is_sparse, listed_rows


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes a stock optax transformation leave the rows that a batch skips as they are.

    It sums repeats, gathers the listed rows of the parameters and of the state, calls
    `tx`, and writes the state back. Dense leaves pass whole. A statistic of a whole
    leaf sees its listed rows. The state is that of `tx`, which sees 16-bit arrays as
    float32.

    If `tx` names or mixes rows, it runs on the whole table instead, with a
    `DenseGradientWarning`, and the listed rows of its results are kept.

    Args:
        tx: The transformation. In a pipeline of ours, every stock stage becomes lazy.

    Raises:
        ValueError: From `update`, if the state of `tx` does not follow the rows, or
            would lose gradients. The message names what to use instead.

    Examples:
        >>> table, tx = jnp.ones(3), so.lazy(optax.adamw(0.1, weight_decay=1.0))
        >>> grad = so.SparseGrad([1], [4.0], num_rows=3)
        >>> print(so.apply_gradients(tx, grad, tx.init(table), table)[0].round(3))
        [1.  0.8 1. ]
    """
    inner = tx if isinstance(tx, stages.Stage) else _stock_stage(tx, unless_ours=False)

    def update_fn(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        given = stages.contexts_of(updates)
        updates = stages.with_contexts(updates, dict.fromkeys(given, Context.LAZY))
        updates, state = stages.update_in_turn(
            inner, queue, updates, state, params, extra
        )
        return stages.with_contexts(updates, given), state

    def init_fn(params: optax.Params) -> Any:
        state = inner.init(params)
        return _InsideLazy(params, state) if _shows_lazy.get() else state

    return stages.queueing_stage(init_fn, update_fn, type(inner), takes_final=True)


@states.register_lazy
class _InsideLazy(NamedTuple):
    params: optax.Params
    inner_state: optax.OptState


_shows_lazy = contextvars.ContextVar("sparse_optax_shows_lazy", default=False)


def outline(tx: optax.GradientTransformation, params: optax.Params) -> Any:
    """The shapes of the state of `tx`, in which `lazy` shows as a lazy optimizer."""
    token = _shows_lazy.set(True)
    try:
        return jax.eval_shape(lambda params: tx.init(params), params)
    finally:
        _shows_lazy.reset(token)


def as_stage(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx` for sparse gradients. It is lazy only where their context says so."""
    return tx if isinstance(tx, stages.Stage) else _stock_stage(tx, unless_ours=True)


def _stock_stage(tx: Any, unless_ours: bool) -> stages.Stage:
    """With `unless_ours`, a stock wrapper around one of ours runs as it is."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"Expected an optax.GradientTransformation, but got {tx!r}. If that makes "
            "one, call it, as in optax.adam(1e-3)."
        )
    stock = optax.with_extra_args_support(tx)
    plans: dict[Any, Plan] = {}

    def planned(flat: list[Leaf], tree: Any, state: Any, extra: dict) -> Plan:
        """Outside `jit`, this would else trace `tx` again at every step."""
        arrays, structure = jax.tree.flatten(([(x.grad, x.param) for x in flat], state))
        if extra or not all(isinstance(x, jax.Array) for x in arrays):
            return stock_plan.plan(stock, flat, tree, state, extra)
        if (key := (tree, structure, *map(jax.typeof, arrays))) not in plans:
            plans[key] = stock_plan.plan(stock, flat, tree, state, extra)
        return plans[key]

    def update_fn(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        flat, tree = leaves.flatten(updates, params)
        if states.holds_ours(state):
            if unless_ours:
                # Our updates are float32, and a wrapper may need gradients to match.
                grads = (_widen_dense(x.grad) for x in queue.run_on_all(flat))
                return stock.update(tree.unflatten(grads), state, params, **extra)
            _check_runs_inside_lazy(flat, state)
        update = functools.partial(stock.update, **extra)
        if not any(is_sparse(leaf.grad) for leaf in flat):
            return update(*_widened(updates, state, params))
        return _follow(
            planned(flat, tree, state, extra), update, queue, flat, tree, state
        )

    init_fn = lambda params: _init(stock, params)
    return stages.queueing_stage(init_fn, update_fn, takes_final=True)


def _widened(grads: Any, state: Any, params: Any) -> tuple:
    return jax.tree.map(dtypes.widen, grads), state, jax.tree.map(dtypes.widen, params)


def _follow(
    plan: Plan, update: Any, queue: Queue, flat: list[Leaf], tree: Any, state: Any
) -> tuple[Any, Any]:
    """Calls the stock `update`, with the leaves whole that `plan` says must be."""
    listed = {i: queue.run_on(flat[i]).grad for i in plan.whole}
    listed = {i: leaf_math.coalesced(grad) for i, grad in listed.items()}
    flat = [
        _whole(leaf, listed[i], plan.whole[i]) if i in listed else leaf
        for i, leaf in enumerate(flat)
    ]
    owners = {path: i for path, i in plan.owners.items() if i not in listed}
    if rules := _as_rules(update, flat, tree, state, owners):
        steps, new_state = rules.add_to(queue)
    else:
        flat = queue.run_on_all(flat)
        steps, new_state = gathered.run(
            update, flat, tree, state, owners, plan.reductions
        )

    steps, old = tree.flatten_up_to(steps), dict(jax.tree.leaves_with_path(state))
    for i in plan.lazy:
        grad, rows = listed[i], listed_rows(steps[i], listed[i])
        steps[i] = grad if is_final(grad) else leaf_math.with_values(grad, rows)
    for i, caution in plan.cautions.items():
        steps[i] = sparse_grad.with_notes(steps[i], caution=caution)

    def kept(path: tuple, new: Any) -> Any:
        if (i := plan.owners.get(path)) not in plan.lazy:
            return new
        rows = listed_rows(new, listed[i])
        return ops.scatter(jnp.asarray(old[path]), listed[i].indices, rows)

    return tree.unflatten(steps), jax.tree.map_with_path(kept, new_state)


def _whole(leaf: Leaf, grad: sparse_grad.SparseGrad, reason: str) -> Leaf:
    """`leaf` with the coalesced `grad` as a dense array, sharded as its table is."""
    if grad.num_rows >= warning.MANY_ROWS:
        cure = "Use it in a sparse_optax.TrainState, outside any stock wrapper around "
        cure += "ours, or use sparse_optax.lazy to leave skipped rows alone"
        if reason != stock_plan.MOVES:
            cure = "Keep the stage off this leaf with sparse_optax.masked or partition"
        warning.warn_dense(
            f"{leaf.where} is sparse, but a stock optax stage {reason}. So it runs on "
            f"all {grad.num_rows} rows at each step. {cure}. To accept the cost, mark "
            "the leaf False in `sparse=`."
        )
    listed = dataclasses.replace(sparse_grad.entries(grad), stamp=None)
    if leaf.param is None:
        return dataclasses.replace(leaf, grad=listed.dense())
    zeros = ops.full_like(jnp.asarray(leaf.param), 0, grad.dtype)
    return dataclasses.replace(leaf, grad=listed.added_to(zeros))


def _as_rules(
    update: Any, flat: list[Leaf], tree: Any, state: Any, owners: dict
) -> StockRules | None:
    """`update` as rules, which save work under `jit` on one device, or else None."""
    grads = [sparse_grad.entries(x.grad) for x in flat if is_sparse(x.grad)]
    arrays = jax.tree.leaves(
        ([x.values for x in grads], state, [x.param for x in flat])
    )
    if (
        not grads
        or states.holds_ours(state)
        or any(x.is_final for x in grads)
        or not jax_internals.is_traced(arrays)
        or not shards.mesh_of(*arrays).empty
    ):
        return None
    try:
        return StockRules(update, flat, tree, state, owners)
    except NotLocalError:
        return None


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
