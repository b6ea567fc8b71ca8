"""Turning a rule into an exact optimizer, which catches rows up before their step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import checks, dtypes, trees
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.catch_up import ring as ring_lib
from sparse_optax._src.catch_up.idle import PARAMS, IdleStep, Reader
from sparse_optax._src.engine import optimizer, stages
from sparse_optax._src.engine.leaves import Gradient, Leaf, Leaves
from sparse_optax._src.engine.optimizer import Mask, Slot, Stepper, WeightDecay
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.exact import corrections, current, faults
from sparse_optax._src.exact import history as history_lib
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.history import History, Stale
from sparse_optax._src.exact.state import ExactState
from sparse_optax._src.rows import ops, order, shards
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state import row_axes as row_axes_lib

# From this many elements on, a `cond` skips the work of catching up when no row needs
# it. For a smaller leaf, the `cond` costs more time to compile than it saves.
_WORTH_A_BRANCH = 2**14


class ExactStep(NamedTuple):
    """What an exact optimizer does in one step."""

    listed: Rule  # the rule for a listed row, apart from weight decay
    decay: Any = 0.0  # the fraction of each row that weight decay takes


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _idle_step(
    listed: Rule, moments: tuple[tuple[str, bool], ...], dtype: np.dtype
) -> IdleStep:
    """Returns what the rule `listed` does to a row with a zero gradient.

    `moments` has each slot's name, and whether the slot has just one number a row.
    """
    widths = [3, *(1 if is_per_row else 3 for _, is_per_row in moments)]
    rows = [jax.ShapeDtypeStruct((2, width), dtype) for width in widths]
    rule = listed.with_arrays(dtype)
    split = splitting.of_rule(
        lambda g, *slots: rule(Rows(g, None, shards.Shard()), *slots), rows
    )
    names = [PARAMS, *(name for name, _ in moments)]
    reader = Reader(dict(enumerate(names[1:], 1)), dtype)
    step = reader.idle_step(dict(zip(names, split.outputs, strict=True)))
    assert step, "an exact optimizer's idle steps must compose"
    split.run()
    return step.evaluated()


@rule
class _CatchUp(Rule):
    """Catches rows up, and then steps them by the rule `listed`.

    Its slots are `last_step`, then `moments`, then `average` if there is one.
    """

    listed: Rule
    history: History
    moments: tuple[str, ...] = jax.tree.static()
    weight_decay: Any = None

    @property
    def ring(self) -> int:
        """Returns the leaf's ring: 0 if it has weight decay, else the last ring."""
        return len(self.history.now) - 1 if self.weight_decay is None else 0

    def __call__(self, rows: Rows, last_step: jax.Array, *slots: jax.Array) -> tuple:
        named = dict(zip((*self.moments, "average"), slots, strict=False))
        # If the weight decay mask has changed, `last_step` may point into the wrong
        # ring. So fill both rings with the factors of this leaf's ring.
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
    """`_CatchUp` for a dense gradient, whose rows have seldom missed a step.

    On a CPU, catching up costs more than the step, so a `cond` skips it if no row is
    behind. On an accelerator it is cheap, and a `cond` would wait for the host.
    """

    def caught_up(self, history: History, rows: Stale) -> Stale:
        arrays = jax.tree.leaves(rows)
        is_small = max(x.size for x in arrays) < _WORTH_A_BRANCH
        if history.drift is None or is_small or not shards.mesh_of(*arrays).empty:
            return history_lib.caught_up(history, rows)
        # Pass `last_step` through the `cond`. The new moments depend on it, so XLA
        # overwrites the moments only after the `cond` has read them.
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
    """Checks that a leaf can use ring number `ring`, and corrects its `last_step`."""
    if any(x.ndim > last_step.ndim for x in masks):
        raise ValueError(
            f"{leaf.where}: freeze_rows numbers its rows over more axes than the exact "
            "optimizer does. Give the optimizer `row_axes`."
        )
    if not leaf.is_sparse:
        return history, corrections.corrected(history, last_step, masks)
    # With a sparse gradient, correcting all of `last_step` would cost the whole table.
    # So report an error if a correction is needed.
    own = corrections.standing(history, last_step, masks)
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
        "rows have missed. Call sparse_optax.exact.flush before you change the mask.",
    )
    # A table's first row tells which ring it uses, so rewrite that row if it `moves`.
    # Write two rows: XLA would fuse a one-row write into its readers, causing a copy.
    first = jnp.where(moves, ring_lib.first_rows(history, last_step), -1)
    # Make the write of `last_step` wait until the loss and the checks above have read
    # it. Otherwise XLA would copy `last_step` to keep the old values for them.
    rows = jax.tree.leaves(leaf.grad.shortest_values)[0]
    first = order.after(
        first, history.shrink[0], rows, leaf.grad.ids, written=last_step
    )
    entry = ops.gather(last_step, first, last_step.ndim) % history.length
    return history, ops.scatter(last_step, first, entry + ring * history.length)


def _with_sweep(
    leaf: Leaf, last_step: jax.Array, history: History, masks: list
) -> Gradient:
    """Adds the rows of this step's sweep (see `ring.py`) to a sparse gradient."""
    if not leaf.is_sparse:
        return leaf.grad
    listed = leaf.over(last_step.ndim).grad
    swept = ring_lib.swept(history, last_step)
    # `_checked` read `last_step` to compute `history.shrink`. Make the write of
    # `last_step` come after that read, or XLA copies the array.
    swept = order.after(swept, history.shrink[0], written=last_step)
    for frozen in masks:
        swept = flags.unfrozen(swept, last_step.shape, frozen)
    return listed.also_listing(swept)


def _as_final(leaf: Leaf) -> Gradient:
    grad = leaf.grad
    return dataclasses.replace(grad, is_final=True) if leaf.is_sparse else grad


def _check_state(state: ExactState, idle: IdleStep, rings: int, slots: Mapping) -> None:
    held = [x for x in history_lib.MOMENTS if getattr(state, x) is not None]
    history, is_adaptive = state_lib.history_of(state), idle.divisor is not None
    if len(history.now) != rings:
        fault = f"has {'no' if rings == 1 else 'a'} `mask`, unlike its state"
    elif held != sorted(slots) or (history.under_root is not None) != is_adaptive:
        fault = f"has the state of another kind of exact optimizer, with {held}"
    else:
        return
    raise ValueError(
        f"This optimizer {fault}. Flush the state, and move its count and its moments "
        "into one from this optimizer's `init`."
    )


def exact_optimizer(
    make_step: Callable[[jax.Array], ExactStep],
    stepper: Stepper,
    row_axes: PrefixTree,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds an exact optimizer.

    Args:
        make_step: Returns the next step, given the number of steps taken.
        stepper: Sets the rounding. Its slots name the fields of `ExactState` that the
            rule takes. With `is_direction`, the gradients are an optimizer's updates.
        row_axes: How many leading axes of each leaf number its rows.
        mask: Which leaves have weight decay.
    """
    row_axes, rings = row_axes_lib.checked(row_axes), 1 if mask is None else 2
    stepper, moments = dataclasses.replace(stepper, row_axes=row_axes), stepper.slots
    per_row = tuple((name, slot.per_row) for name, slot in moments.items())

    def init_fn(params: optax.Params) -> ExactState:
        fields = stepper.start(params)
        tables = jax.tree.leaves(params)
        counts = row_axes_lib.for_each_leaf(row_axes, params)
        pairs = zip(tables, jax.tree.leaves(counts), strict=True)
        sizes = [math.prod(jnp.shape(x)[:count]) for x, count in pairs]
        length = ring_lib.length_for(max(sizes, default=0))
        dtype = dtypes.wide_dtype(*map(jnp.result_type, tables))
        idle = _idle_step.eval_shape(make_step(fields["count"]).listed, per_row, dtype)

        def last_step(param: jax.Array, count: int, decays: bool) -> jax.Array:
            return Slot(jnp.uint32, 0 if decays else length, True).init(param, count)

        decays = optimizer.mask_flags(mask if tables else None, params, params, "mask")
        return ExactState(
            **fields,
            history=history_lib.start(idle, rings, length, dtype),
            last_step=boxes.for_each_param(last_step, params, counts, decays),
        )

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **_: object
    ) -> tuple[Leaves, optax.OptState]:
        history = state_lib.history_of(state)
        step = make_step(state.count)
        idle = _idle_step(step.listed, per_row, history.shrink.dtype)
        _check_state(state, idle, rings, moments)
        current.refuse_caught_up(flat.params, state, "The optimizer's `update`")
        for leaf in () if stepper.is_direction else flat:
            if leaf.is_sparse and (fault := leaf.grad.notes.caution):
                raise checks.before_exact(leaf.where, fault)
        decay = WeightDecay(step.decay, mask, "mask", mask is not None)
        last_steps = flat.arrays_in(state.last_step, "last_step")
        masks_for, grads = state_lib.masks_by_name(state), []
        names = trees.names_in(flat.tree)
        for i, decays in enumerate(decay.applies_to(flat)):
            # Run the queued stages first: they must not see the swept rows added below.
            leaf, masks = queue.scale_or_run_on(flat[i]), masks_for(names[i])
            own, ring = jnp.asarray(last_steps[i]), 0 if decays else rings - 1
            history, last_steps[i] = _checked(history, leaf, own, masks, ring)
            grads.append(_with_sweep(leaf, last_steps[i], history, masks))
        state = state._replace(last_step=flat.put_into(state.last_step, last_steps))
        slots = {"last_step": Slot(per_row=True), **moments}
        reads_params = None if flat.params is None else "catching up"
        if state.average is not None:
            slots["average"], reads_params = Slot(), "exact.average"
        catching_up = dataclasses.replace(
            stepper, slots=slots, weight_decay=decay, reads_params=reads_params
        )
        flat, state = catching_up.apply(
            _CatchUp(step.listed, history, tuple(moments)),
            queue,
            flat.with_grads(grads),
            state,
            dense_rule=_CatchUpWhole(step.listed, history, tuple(moments)),
        )
        history = history_lib.advanced(history, idle, step.decay)
        flat = flat.with_grads(map(_as_final, flat))
        return flat, state_lib.with_history(state, history)

    return stages.queueing_stage(init_fn, update_fn, stages.WholeOptimizer)
