"""Making an exact optimizer of a rule: listed rows first get the steps they missed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import checks, dtypes, jaxprs, sparse_grad
from sparse_optax._src.catch_up import current, faults, pairing, stamps
from sparse_optax._src.catch_up import history as history_lib
from sparse_optax._src.catch_up import ring as ring_lib
from sparse_optax._src.catch_up import state as state_lib
from sparse_optax._src.catch_up.history import History, Stale
from sparse_optax._src.catch_up.idle import PARAMS, IdleStep, Reader
from sparse_optax._src.catch_up.state import ExactState
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine import leaves, optimizer, stages, states
from sparse_optax._src.engine import row_axes as row_axes_lib
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.optimizer import Mask, Slot, WeightDecay
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Rows, Rule, rule, static
from sparse_optax._src.rows import flags, ops, shards
from sparse_optax._src.rows.arrays import after
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.sparse_grad import is_sparse

states.register(ExactState)

# In elements. For a smaller leaf, a branch adds more to compiling than it saves.
_WORTH_A_BRANCH = 2**14


class Step(NamedTuple):
    """One step of an algorithm.

    Attributes:
        listed: What it does to a row, apart from weight decay.
        decay: The fraction of each row that weight decay takes.
    """

    listed: Rule
    decay: Any = 0.0


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _idle_step(
    listed: Rule, moments: tuple[tuple[str, bool], ...], dtype: Any
) -> IdleStep:
    """Reads a rule, whose `moments` are given by name and whether they are per row."""
    row = lambda is_one_number: jax.ShapeDtypeStruct(
        (2, 1 if is_one_number else 3), dtype
    )
    rows = [row(False), *(row(per_row) for _, per_row in moments)]
    rule = listed.with_arrays(dtype)
    jaxpr = jax.make_jaxpr(
        lambda g, *slots: rule(Rows(g, None, shards.Shard()), *slots)
    )(*rows)
    inputs = list(map(splitting.input_node, range(len(rows)), rows))
    split = splitting.Split(jaxpr, inputs, (*jaxprs.CALLS, "custom_jvp_call"))
    names = [PARAMS, *(name for name, _ in moments)]
    reader = Reader(dict(enumerate(names[1:], 1)), dtype)
    step = reader.idle_step(dict(zip(names, split.outputs, strict=True)))
    assert step, "an exact optimizer's idle steps must compose"
    split.run()
    return step.evaluated()


@rule
class _CatchUp(Rule):
    """Its slots are `last_step` and then `moments`, with or without `average`."""

    listed: Rule
    history: History
    moments: tuple[str, ...] = static()
    weight_decay: Any = None

    @property
    def ring(self) -> int:
        return len(self.history.now) - 1 if self.weight_decay is None else 0

    def __call__(self, rows: Rows, last_step: jax.Array, *slots: jax.Array) -> tuple:
        named = dict(zip((*self.moments, "average"), slots, strict=False))
        # After a change of mask, some rows still name the other ring.
        history = history_lib.of_one_ring(self.history, self.ring)
        old = self.caught_up(history, Stale(rows.params, last_step, **named))
        params = None if rows.params is None else rows.params + old.params
        update, *moments = self.listed(
            dataclasses.replace(rows, params=params),
            *(getattr(old, name) for name in self.moments),
        )
        if self.weight_decay is not None:
            update -= self.weight_decay * params
        now = ring_lib.following(self.history)[self.ring]
        average = [] if old.average is None else [old.average]
        return old.params + update, last_step * 0 + now, *moments, *average

    def caught_up(self, history: History, rows: Stale) -> Stale:
        return history_lib.caught_up(history, rows)


@rule
class _CatchUpWhole(_CatchUp):
    """For a dense gradient, whose rows have seldom missed a step.

    On a CPU, catching up takes longer than the step. An accelerator has arithmetic to
    spare, and would have to wait for the host in order to branch.
    """

    def caught_up(self, history: History, rows: Stale) -> Stale:
        arrays = jax.tree.leaves(rows)
        is_small = max(x.size for x in arrays) < _WORTH_A_BRANCH
        if history.drift is None or is_small or not shards.mesh_of(*arrays).empty:
            return history_lib.caught_up(history, rows)
        # The entries pass through the branch so that the moments are written after it.
        lagging = lambda: (rows.last_step, history_lib.drifts(history, rows))
        now = ring_lib.up_to_date(history, rows.last_step)
        idle = lambda: (now, jax.tree.map(jnp.zeros_like, lagging()[1]))
        entries, drifts = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond((rows.last_step == now).all(), idle, lagging),
            default=lagging,
        )
        return history_lib.caught_up(history, rows._replace(last_step=entries), drifts)


def _checked(
    history: History, leaf: Leaf, last_step: jax.Array, masks: list, ring: int
) -> tuple[History, jax.Array]:
    """The history and `last_step` for a step, in which the leaf is on this ring."""
    if any(x.ndim > last_step.ndim for x in masks):
        raise ValueError(
            f"{leaf.where}: freeze_rows numbers its rows over more axes than the exact "
            "optimizer does. Give the optimizer `row_axes`."
        )
    if not is_sparse(leaf.grad):
        return history, stamps.corrected(history, last_step, masks)
    # To put these right would cost the whole table.
    own = stamps.standing(history, last_step, masks)
    history = faults.refused_if(
        own.is_new,
        history,
        f"{leaf.where} has fresh state, but its exact optimizer has taken steps, whose "
        "weight decay it would pay. After you add a table to a saved run, call "
        "sparse_optax.exact.flush once.",
    )
    if len(history.now) == 1:
        return history, last_step
    moves = (own.ring != ring * history.length) & ring_lib.is_running(history)
    history = faults.refused_if(
        moves & (history.shrink != 0).any(),
        history,
        f"{leaf.where} is on the other side of `mask` than in earlier steps, which its "
        "rows still owe. Call sparse_optax.exact.flush before you change the mask.",
    )
    # Two rows, since XLA fuses a write of one into its readers, and then copies.
    first = jnp.where(moves, ring_lib.first_rows(history, last_step), -1)
    first = _after_lookup(_after_checks(first, history), leaf.grad, last_step)
    entry = ops.gather(last_step, first, last_step.ndim) % history.length
    return history, ops.scatter(last_step, first, entry + ring * history.length)


def _after_checks(ids: jax.Array, history: History) -> jax.Array:
    """The checks read `last_step`, which XLA copies unless its write waits for them."""
    return after(ids, jnp.isnan(history.shrink[0]))


def _after_lookup(ids: jax.Array, grad: Any, last_step: jax.Array) -> jax.Array:
    """The loss reads `last_step` too, and the gradient or its ids come of that."""
    listed = sparse_grad.entries(grad)
    values = jax.tree.leaves(listed.shortest_values)[0]
    if not shards.varying_axes(values) <= shards.varying_axes(last_step):
        return ids
    return after(ids, jnp.isnan(values).any() | (listed.ids < -1).any())


def _with_sweep(leaf: Leaf, last_step: jax.Array, history: History, masks: list) -> Any:
    """The gradient, with zeros for the rows whose turn it is."""
    if not is_sparse(leaf.grad):
        return leaf.grad
    listed = sparse_grad.entries(row_axes_lib.fitted(leaf, last_step.ndim).grad)
    swept = _after_checks(ring_lib.swept(history, last_step), history)
    for frozen in masks:
        swept = flags.unfrozen(swept, last_step.shape, frozen)
    return sparse_grad.from_entries(listed.also_listing(swept))


def _as_final(update: Any) -> Any:
    if not is_sparse(update):
        return update
    listed = dataclasses.replace(sparse_grad.entries(update), is_final=True)
    return sparse_grad.from_entries(listed)


def _check_state(
    state: ExactState, idle: IdleStep, rings: int, moments: Mapping
) -> None:
    held = [x for x in ("mu", "nu", "trace") if getattr(state, x) is not None]
    history, is_adaptive = state_lib.history_of(state), idle.divisor is not None
    if len(history.now) != rings:
        fault = f"has {'no' if rings == 1 else 'a'} `mask`, unlike its state"
    elif held != sorted(moments) or (history.under_root is not None) != is_adaptive:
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
    kinds = tuple((name, slot.per_row) for name, slot in moments.items())

    def init_fn(params: optax.Params) -> ExactState:
        leaves.check_params(params)
        tables = jax.tree.leaves(params)
        counts = row_axes_lib.for_each_leaf(row_axes, params)
        pairs = zip(tables, jax.tree.leaves(counts), strict=True)
        sizes = [math.prod(jnp.shape(x)[:count]) for x, count in pairs]
        length = ring_lib.length_for(max(sizes, default=0))
        dtype = dtypes.wide_dtype(*map(jnp.result_type, tables))
        time = optimizer.start_time()
        idle = _idle_step.eval_shape(make_step(time["count"]).listed, kinds, dtype)

        def last_step(param: Any, count: int, decays: Any) -> jax.Array:
            return Slot(jnp.uint32, 0 if decays else length, True).init(param, count)

        decays = optimizer.mask_flags(mask if tables else None, params, params, "mask")
        return ExactState(
            **time,
            history=history_lib.start(idle, rings, length, dtype),
            last_step=states.for_each_param(last_step, params, counts, decays),
            **{
                name: states.for_each_param(slot.init, params, counts)
                for name, slot in moments.items()
            },
        )

    def update_fn(
        queue: Queue, updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple:
        history = state_lib.history_of(state)
        step = make_step(state.count)
        idle = _idle_step(step.listed, kinds, history.shrink.dtype)
        _check_state(state, idle, rings, moments)
        current.refuse_caught_up(params, state, "The optimizer's `update`")
        flat, tree = leaves.flatten(updates, params)
        for leaf in () if follows_another else flat:
            if is_sparse(leaf.grad) and (fault := sparse_grad.notes(leaf.grad).caution):
                raise checks.before_exact(leaf.where, fault)
        decay = WeightDecay(step.decay, mask, "mask", mask is not None)
        last_steps = states.arrays_of(state.last_step, flat, "last_step")
        masks_for, grads = stamps.masks_by_name(state), []
        names = pairing.names_in(tree)
        for i, decays in enumerate(decay.applies_to(flat, tree, params)):
            # Earlier stages run first, since they must not see the rows that are swept.
            leaf, masks = queue.scale_or_run_on(flat[i]), masks_for(names[i])
            own, ring = jnp.asarray(last_steps[i]), 0 if decays else rings - 1
            history, last_steps[i] = _checked(history, leaf, own, masks, ring)
            grads.append(_with_sweep(leaf, last_steps[i], history, masks))
        state = state._replace(
            last_step=states.with_arrays(state.last_step, flat, last_steps)
        )
        slots = {"last_step": Slot(per_row=True), **moments}
        reads_params = None if params is None else "catching up"
        if state.average is not None:
            slots["average"], reads_params = Slot(), "exact.average"
        updates, state = optimizer.apply_rule(
            _CatchUp(step.listed, history, tuple(moments)),
            queue,
            tree.unflatten(grads),
            state,
            params,
            rounding=rounding,
            seed=seed,
            slots=slots,
            weight_decay=decay,
            reads_params=reads_params,
            is_direction=follows_another,
            row_axes=row_axes,
            dense_rule=_CatchUpWhole(step.listed, history, tuple(moments)),
        )
        history = history_lib.advanced(history, idle, step.decay)
        updates = jax.tree.map(_as_final, updates, is_leaf=is_sparse)
        return updates, state_lib.with_history(state, history)

    return stages.queueing_stage(init_fn, update_fn, stages.WholeOptimizer)
