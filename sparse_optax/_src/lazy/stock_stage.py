"""A stock optax transformation as one of our stages, which takes sparse gradients."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, jax_internals, trees, warning
from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.lazy import gathered, stock_plan
from sparse_optax._src.lazy.stock_call import StockCall
from sparse_optax._src.lazy.stock_plan import StockPlan
from sparse_optax._src.lazy.stock_rules import StockRules
from sparse_optax._src.lazy.traced_update import Update
from sparse_optax._src.rows import ops
from sparse_optax._src.rows.programs.program import NotLocalError
from sparse_optax._src.sparse.entries import Entries
from sparse_optax._src.state import states


def stock_stage(tx: optax.GradientTransformation, unless_ours: bool) -> stages.Stage:
    """Makes a stage that runs `tx` on each sparse leaf as `stock_plan` chooses.

    If `unless_ours` is set and `tx` wraps one of our stages, `tx` is called directly.
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"Expected an optax.GradientTransformation, but got {tx!r}. If that makes "
            "one, call it, as in optax.adam(1e-3)."
        )
    stock = optax.with_extra_args_support(tx)

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **extra: Any
    ) -> tuple[Leaves, optax.OptState]:
        update = functools.partial(stock.update, **extra)
        is_wrapper = states.holds_ours(state)
        if is_wrapper and not unless_ours:
            _check_runs_inside_lazy(flat, state)
        takes_sparse = is_wrapper and unless_ours
        if takes_sparse or not flat.sparse:
            # Cast 16-bit gradients to float32, since a stock wrapper may need them to
            # have the same dtype as the float32 updates of our stages.
            flat, params = queue.run(flat), flat.params
            if not takes_sparse:
                params = jax.tree.map(dtypes.widen, params)
            widened = (x.grad if x.is_sparse else dtypes.widen(x.grad) for x in flat)
            updates, state = update(flat.with_grads(widened).unflatten(), state, params)
            return flat.replaced_by(updates), state
        plan = stock_plan.plan(stock, update, flat, state)
        return _follow(plan, update, queue, flat, state)

    init_fn = lambda params: _init(stock, params)
    return stages.queueing_stage(init_fn, update_fn, takes_final=True)


def _follow(
    plan: StockPlan, update: Update, queue: Queue, flat: Leaves, state: optax.OptState
) -> tuple[Leaves, optax.OptState]:
    listed = {i: queue.run_on(flat[i]).grad.coalesced() for i in plan.whole}
    flat = flat.with_grads(
        _whole(leaf, listed[i], plan.whole[i]) if i in listed else leaf.grad
        for i, leaf in enumerate(flat)
    )
    owners = {path: i for path, i in plan.owners.items() if i not in listed}
    call = StockCall(update, flat, state, owners)
    if rules := _as_rules(call, plan):
        flat, new_state = rules.add_to(queue, flat, state)
    else:
        call = dataclasses.replace(call, flat=queue.run(flat))
        flat, new_state = gathered.run(call, plan.reductions)

    steps: list[Any] = flat.grads
    for i in plan.lazy:
        grad = listed[i]
        steps[i] = grad if grad.is_final else grad.with_values(grad.rows_of(steps[i]))
    for i, caution in plan.cautions.items():
        steps[i] = steps[i].with_notes(caution=caution)

    def kept(path: str, new: jax.Array) -> jax.Array:
        if (i := plan.owners.get(path)) not in plan.lazy:
            return new
        grad = listed[i]
        return ops.scatter(jnp.asarray(old[path]), grad.ids, grad.rows_of(new))

    old = trees.by_path(state)
    return flat.with_grads(steps), trees.map_by_path(kept, new_state)


def _whole(leaf: Leaf, grad: Entries, reason: str) -> jax.Array:
    """Returns `grad` as a dense array, sharded like its table. Warns if it is large."""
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
    return grad.dense(like=leaf.param)


def _as_rules(call: StockCall, plan: StockPlan) -> StockRules | None:
    """Converts the stock update to rules. Returns None if unable, or outside `jit`."""
    grads = call.flat.sparse.values()
    arrays = jax.tree.leaves(([x.values for x in grads], call.state, call.flat.params))
    if (
        not plan.probe
        or states.holds_ours(call.state)
        or any(x.is_final for x in grads)
        or not jax_internals.is_traced(arrays)
    ):
        return None
    try:
        return StockRules(plan.probe)
    except NotLocalError:
        return None


def _check_runs_inside_lazy(flat: Leaves, state: optax.OptState) -> None:
    for leaf in flat:
        if leaf.is_sparse and exact_state.find(state):
            raise ValueError(
                f"{leaf.where} is sparse, and inside `lazy` a sparse_optax.exact "
                "optimizer would see only its listed rows. List the stages in "
                "sparse_optax.chain."
            )
        if leaf.is_sparse and dtypes.has_16_bits(leaf.param):
            raise ValueError(
                f"{leaf.where} is {leaf.param.dtype}, and inside `lazy` a sparse_optax "
                "optimizer cannot round it. List the stages in sparse_optax.chain."
            )


def _init(tx: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    """Runs `tx.init` with 16-bit leaves as float32. Shards the state like `params`."""

    def init(params: optax.Params) -> optax.OptState:
        tables = dict(jax.tree.leaves_with_path(params))

        def sharded(path: tuple, array: jax.Array) -> jax.Array:
            for start in range(len(path) + 1):
                table = tables.get(path[start:])
                if table is not None and jnp.shape(table) == jnp.shape(array):
                    return ops.shard_like(table, array)
            return array

        state = tx.init(jax.tree.map(dtypes.widen, params))
        return jax.tree.map_with_path(sharded, state)

    leaves.check_params(params, floats_only=False)
    # With `jit`, XLA drops the float32 copy of a 16-bit table that `init` would make.
    return (jax.jit(init) if dtypes.has_16_bits(params) else init)(params)
