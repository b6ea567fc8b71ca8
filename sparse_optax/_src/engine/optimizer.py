"""Turning a rule into a transformation over trees of sparse and dense leaves."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, jax_internals, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.engine import hyperparameters, leaves, round_last, stages, step
from sparse_optax._src.engine.hyperparameters import DType, Rounding, Scalar
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.engine.rule import Identity, Rule
from sparse_optax._src.rows import ops, rounding
from sparse_optax._src.state import boxes, states
from sparse_optax._src.state import row_axes as row_axes_lib

Mask = PrefixTree | Callable[[optax.Params], PrefixTree] | None


@dataclasses.dataclass(frozen=True)
class Slot:
    """Describes a state array that each leaf has, such as Adam's `mu`."""

    dtype: DType = None
    fill: Scalar = 0
    per_row: bool = False

    def init(self, param: jax.typing.ArrayLike, row_axes: int) -> jax.Array:
        param = jnp.asarray(param)
        dtype = self.dtype or dtypes.wide_dtype(param.dtype)
        kept_axes = row_axes if self.per_row else None
        return ops.full_like(param, self.fill, dtype, row_axes=kept_axes)

    def check(self, name: str, array: jax.Array, leaf: Leaf, row_axes: int) -> None:
        expected = leaf.grad.shape[:row_axes] if self.per_row else leaf.grad.shape
        if jnp.shape(array) != expected:
            raise ValueError(
                f"{leaf.where}: a gradient that stands for shape {leaf.grad.shape} "
                f"needs state `{name}` of shape {expected}, but it has shape "
                f"{jnp.shape(array)}. Check num_rows, row_axes and the width of the "
                "values against the table that `init` was given."
            )


@dataclasses.dataclass(frozen=True)
class WeightDecay:
    """Sets a rule's `weight_decay` field to `rate`, for the leaves that `mask` chooses.

    If `rate` is zero, no leaf is chosen. Set `even_if_zero` to follow the mask anyway.
    """

    rate: Scalar = 0.0
    mask: Mask = None
    mask_name: str = "weight_decay_mask"
    even_if_zero: bool = False

    def __post_init__(self) -> None:
        hyperparameters.check_range("weight_decay", self.rate)

    def applies_to(self, flat: Leaves) -> list[bool]:
        is_zero = not jax_internals.is_traced(self.rate) and float(self.rate) == 0  # type: ignore[arg-type]
        if is_zero and not self.even_if_zero:
            return [False] * len(flat)
        if flat and trees.is_function(self.mask):
            leaves.require_params(flat[0], "weight_decay")
        like = flat.tree.unflatten([0] * len(flat))
        flags = mask_flags(self.mask, flat.params, like, self.mask_name)
        return [bool(flag) for flag in jax.tree.leaves(flags)]


def mask_flags(mask: Mask, params: optax.Params, like: PyTree, name: str) -> PyTree:
    """Expands `mask` to a boolean for each leaf of `like`. None means all True."""
    choice: PrefixTree = True if mask is None else mask
    flags = choice(params) if trees.is_function(choice) else choice
    return trees.broadcast_prefix(flags, like, name)


def scalars(params: optax.Params, value: Scalar) -> optax.Updates:
    make = lambda param: jnp.array(value, dtypes.wide_dtype(jnp.result_type(param)))
    return boxes.for_each_param(make, params)


def next_clock(state: optax.OptState) -> jax.Array:
    """Returns `state.clock + 1`. The clock wraps around, whereas `count` saturates."""
    return jnp.asarray(round_last.clock_of(state), jnp.uint32) + 1


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Runs a stage's rule on all leaves, and makes and updates the rule's state.

    Attributes:
        rounding: How 16-bit arrays are rounded.
        seed: Seeds that rounding.
        slots: The state arrays, in the order that the rule takes them.
        weight_decay: Sets the rule's `weight_decay` field, if the rule has one.
        reads_params: If the rule always reads `rows.params`, the optimizer's name, for
            the error that is raised when `params` is None.
        is_direction: Whether the result still lacks the learning rate and the sign.
        row_axes: The result of `row_axes.checked`. Needed only if the rule reduces
            over each row, or has a slot with one number per row.
    """

    rounding: Rounding
    seed: Scalar
    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    weight_decay: WeightDecay | None = None
    reads_params: str | None = None
    is_direction: bool = False
    row_axes: PrefixTree = None

    def __post_init__(self) -> None:
        hyperparameters.check_rounding(self.rounding, self.seed)

    def start(self, params: optax.Params) -> dict[str, PyTree]:
        leaves.check_params(params)
        counts = row_axes_lib.for_each_leaf(row_axes_lib.checked(self.row_axes), params)
        arrays = {
            name: boxes.for_each_param(slot.init, params, counts)
            for name, slot in self.slots.items()
        }
        return dict(
            count=jnp.zeros((), jnp.int32), clock=jnp.zeros((), jnp.uint32), **arrays
        )

    def apply(
        self,
        rule: Rule,
        queue: Queue,
        flat: Leaves,
        state: optax.OptState,
        dense_rule: Rule | None = None,
    ) -> tuple[Leaves, optax.OptState]:
        """Steps the dense leaves, and adds the steps of sparse leaves to `queue`.

        `dense_rule` is a quicker form of `rule` for dense leaves.
        """
        slots, weight_decay = self.slots, self.weight_decay
        leaves.check_floats(flat)
        arrays = {name: flat.arrays_in(getattr(state, name), name) for name in slots}
        decays = (weight_decay or WeightDecay()).applies_to(flat)
        key_of, clock = self._key_maker(state), round_last.clock_of(state)

        counts = [1] * len(flat)
        if self.row_axes is not None:
            like = flat.tree.unflatten(counts)
            counts = jax.tree.leaves(row_axes_lib.for_each_leaf(self.row_axes, like))
            flat = flat.with_grads(x.grad for x in map(queue.renumbered, flat, counts))

        updates = []
        for i, (leaf, decayed) in enumerate(zip(flat, decays, strict=True)):
            own = [arrays[name][i] for name in slots]
            for (name, slot), array in zip(slots.items(), own, strict=True):
                slot.check(name, array, leaf, counts[i])
            if reason := "weight_decay" if decayed else self.reads_params:
                leaves.require_params(leaf, reason)
            if slots:
                leaves.refuse_before_exact(leaf, "keeps state for each row")
            elif reason:
                leaves.refuse_before_exact(leaf, "reads the stored parameters")

            keys = None
            may_have_16_bits = leaf.param is None or dtypes.has_16_bits(leaf.param)
            if dtypes.has_16_bits(own) or (may_have_16_bits and leaf.is_sparse):
                keys = jnp.stack([key_of(x, leaf.path) for x in ("table", *slots)])
            own_rule = rule if leaf.is_sparse else dense_rule or rule
            if weight_decay and decayed:
                own_rule = dataclasses.replace(own_rule, weight_decay=weight_decay.rate)  # type: ignore[call-arg]
            reads_table = reason is not None
            part = step.Part(own_rule, own, keys, clock, reads_table, self.is_direction)
            if leaf.is_sparse:
                stamp = None if keys is None else keys[0]
                stamp = leaf.grad.stamp if self.is_direction else stamp
                update, new = queue.add(part, leaf, stamp)
            else:
                update, new = step.step_dense(part, leaf, counts[i])  # type: ignore[assignment]
            updates.append(update)
            for name, array in zip(slots, new, strict=True):
                arrays[name][i] = array

        table_key = None if self.is_direction else functools.partial(key_of, "table")
        return flat.with_grads(updates), state._replace(
            count=optax.safe_increment(state.count),
            clock=round_last.advanced(state.clock, next_clock(state), flat, table_key),
            **{n: flat.put_into(getattr(state, n), arrays[n]) for n in slots},
        )

    def finish(self, flat: Leaves, state: optax.OptState) -> stages.Stepped:
        """Attaches rounding keys to the updates in `flat`, and advances the count."""
        queue = Queue()
        return stages.finished(queue, *self.apply(Identity(), queue, flat, state))

    def _key_maker(self, state: optax.OptState) -> Callable:
        """Returns a function from (array name, leaf path) to a key for rounding."""

        @functools.cache
        def array_key(name: str) -> jax.Array:
            key = rounding.step_key(self.seed, jnp.asarray(round_last.clock_of(state)))
            # Two stages that round the same table must use different random bits.
            salted = rounding.subkey(key, states.salt_of(state))
            return rounding.subkey(salted, name)

        if self.rounding == "nearest":
            return lambda name, path: rounding.NEAREST
        return lambda name, path: rounding.subkey(array_key(name), path)


def optimizer(
    make_rule: Callable[[optax.OptState], Rule],
    state_type: Callable[..., optax.OptState],
    stepper: Stepper,
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation from a rule.

    Args:
        make_rule: Gives the rule for the next step, from the state before it.
        state_type: A NamedTuple of `count`, `clock` and the names of the slots, with
            `states.register` on it.
        stepper: Runs the rule.
    """

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **_: Any
    ) -> tuple[Leaves, optax.OptState]:
        rule = make_rule(state._replace(clock=round_last.clock_of(state)))
        return stepper.apply(rule, queue, flat, state)

    init_fn = lambda params: state_type(**stepper.start(params))
    kind = stages.Stage if stepper.is_direction else stages.WholeOptimizer
    return stages.queueing_stage(init_fn, update_fn, kind)
