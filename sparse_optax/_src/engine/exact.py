"""Making an exact optimizer of a rule: listed rows first get the steps they missed."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, entries, sparse_grad
from sparse_optax._src.catch_up import current
from sparse_optax._src.catch_up import history as history_lib
from sparse_optax._src.catch_up.history import History, IdleStep, Stale
from sparse_optax._src.catch_up.state import ExactState
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import leaves, optimizer, stages, states
from sparse_optax._src.engine import row_axes as row_axes_lib
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.optimizer import Mask, Slot, WeightDecay
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Rows, Rule, rule, static
from sparse_optax._src.rows import flags
from sparse_optax._src.sparse_grad import is_sparse

states.register(ExactState)


class Step(NamedTuple):
    """One step of an algorithm.

    Attributes:
        listed: What it does to a row with a gradient, apart from weight decay.
        idle: What it does to a row without.
        decay: The fraction of each row that weight decay takes.
    """

    listed: Rule
    idle: IdleStep
    decay: Any = 0.0


@rule
class _CatchUp(Rule):
    """Its slots are `last_step` and then `moments`, with or without `average`."""

    listed: Rule
    history: History
    moments: tuple[str, ...] = static()
    weight_decay: Any = None

    def __call__(self, rows: Rows, last_step: jax.Array, *slots: jax.Array) -> tuple:
        named = dict(zip((*self.moments, "average"), slots, strict=False))
        old = history_lib.caught_up(
            self.history, Stale(rows.params, last_step, **named)
        )
        params = None if rows.params is None else rows.params + old.params
        update, *moments = self.listed(
            dataclasses.replace(rows, params=params),
            *(getattr(old, name) for name in self.moments),
        )
        if self.weight_decay is not None:
            update -= self.weight_decay * params
        now = history_lib.following(self.history)[-(self.weight_decay is None)]
        average = [] if old.average is None else [old.average]
        return old.params + update, last_step * 0 + now, *moments, *average


def _with_sweep(leaf: Leaf, last_step: jax.Array, history: History, extra: dict) -> Any:
    """The gradient, with zeros for the rows whose turn it is."""
    masks = extra.get(flags.FROZEN, {}).get(leaf.path, ())
    if any(x.ndim > last_step.ndim for x in masks):
        raise ValueError(
            f"{leaf.where}: freeze_rows numbers its rows over more axes than the exact "
            "optimizer does. Give the optimizer `row_axes`."
        )
    if not is_sparse(leaf.grad):
        return leaf.grad
    listed = sparse_grad.entries(row_axes_lib.fitted(leaf, last_step.ndim).grad)
    swept = history_lib.swept(history, last_step)
    for frozen in masks:
        swept = flags.unfrozen(swept, last_step.shape, frozen)
    return sparse_grad.from_entries(listed.also_listing(swept))


def _as_final(update: Any) -> Any:
    if not is_sparse(update):
        return update
    listed = dataclasses.replace(
        sparse_grad.entries(update), is_final=True, cautions=()
    )
    return sparse_grad.from_entries(listed)


def _check_state(state: ExactState, step: Step, rings: int, moments: Mapping) -> None:
    held = [x for x in ("mu", "nu", "trace") if getattr(state, x) is not None]
    is_adaptive = step.idle.correction is not None
    if len(state.history.now) != rings:
        fault = f"has {'no' if rings == 1 else 'a'} `mask`, unlike its state"
    elif (
        held != sorted(moments) or (state.history.under_root is not None) != is_adaptive
    ):
        fault = f"has the state of another kind of exact optimizer, with {held}"
    else:
        return
    raise ValueError(
        f"This optimizer {fault}. Flush the state, and move its count and its moments "
        "into one from this optimizer's `init`."
    )


def exact_optimizer(
    make_step: Callable[[jax.Array], Step],
    moments: Mapping[str, Slot],
    *,
    rounding: hp.Rounding,
    seed: Any,
    row_axes: Any,
    mask: Mask = None,
    follows_another: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds an exact optimizer.

    Args:
        make_step: Gives the next step, from the number of steps taken.
        moments: The fields of `ExactState` that its rule takes, in that order.
        rounding: How 16-bit arrays are rounded.
        seed: Seeds that rounding.
        row_axes: How many leading axes of each leaf number its rows.
        mask: Which leaves have weight decay.
        follows_another: Whether it only passes on another optimizer's updates.
    """
    hp.check_rounding(rounding, seed)
    row_axes, rings = row_axes_lib.checked(row_axes), 1 if mask is None else 2

    def init_fn(params: optax.Params) -> ExactState:
        leaves.check_params(params)
        tables = jax.tree.leaves(params)
        counts = row_axes_lib.for_each_leaf(row_axes, params)
        pairs = zip(tables, jax.tree.leaves(counts), strict=True)
        sizes = [math.prod(jnp.shape(x)[:count]) for x, count in pairs]
        length = history_lib.length_for(max(sizes, default=0))
        dtype = dtypes.wide_dtype(*map(jnp.result_type, tables))
        time = optimizer.start_time()

        def last_step(param: Any, count: int, decays: Any) -> jax.Array:
            return Slot(jnp.uint32, 0 if decays else length, True).init(param, count)

        decays = optimizer.mask_flags(mask if tables else None, params, params, "mask")
        return ExactState(
            **time,
            history=history_lib.start(
                make_step(time["count"]).idle, rings, length, dtype
            ),
            last_step=states.for_each_param(last_step, params, counts, decays),
            **{
                name: states.for_each_param(slot.init, params, counts)
                for name, slot in moments.items()
            },
        )

    def update_fn(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        history = jax.tree.map(jnp.asarray, state.history)
        step = make_step(state.count)
        _check_state(state, step, rings, moments)
        current.refuse_caught_up(params, state, "The optimizer's `update`")
        flat, tree = leaves.flatten(updates, params)
        if not follows_another:
            listed = (sparse_grad.entries(x.grad) for x in flat if is_sparse(x.grad))
            entries.heed(caution for x in listed for caution in x.cautions)
        pairs = zip(
            flat, states.arrays_of(state.last_step, flat, "last_step"), strict=True
        )
        # Earlier stages run first, since they must not see the rows that are swept.
        grads = tree.unflatten(
            _with_sweep(queue.scale_or_run_on(x), own, history, extra)
            for x, own in pairs
        )
        slots = {"last_step": Slot(per_row=True), **moments}
        reads_params = None if params is None else "catching up"
        if state.average is not None:
            slots["average"], reads_params = Slot(), "exact.average"
        updates, state = optimizer.apply_rule(
            _CatchUp(step.listed, history, tuple(moments)),
            queue,
            grads,
            state,
            params,
            rounding=rounding,
            seed=seed,
            slots=slots,
            weight_decay=WeightDecay(step.decay, mask, "mask", mask is not None),
            reads_params=reads_params,
            is_direction=follows_another,
            row_axes=row_axes,
        )
        history = history_lib.advanced(history, step.idle, step.decay)
        updates = jax.tree.map(_as_final, updates, is_leaf=is_sparse)
        return updates, state._replace(history=history)

    return stages.queueing_stage(init_fn, update_fn, stages.WholeOptimizer)
