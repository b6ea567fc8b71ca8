"""Turning a rule into a transformation over trees of sparse and dense leaves."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import ids, interception, sparse_grad
from sparse_optax._src.engine import hyperparameters, leaves, round_last, step
from sparse_optax._src.engine.hyperparameters import Rounding, Scalar
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import Identity, Rule
from sparse_optax._src.rows import ops
from sparse_optax._src.rows import rounding as rounding_lib

Mask = Any | Callable[[optax.Params], Any] | None


@dataclasses.dataclass(frozen=True)
class Slot:
    """A state array for each leaf. With no dtype it is float32 or float64."""

    dtype: Any = None
    fill: Scalar = 0
    per_row: bool = False

    def init(self, param: Any) -> jax.Array:
        param = jnp.asarray(param)
        dtype = self.dtype or rounding_lib.wide_dtype(param.dtype)
        return ops.full_like(param, self.fill, dtype, per_row=self.per_row)

    def check(self, name: str, array: Any, leaf: Leaf) -> None:
        expected = leaf.grad.shape[:1] if self.per_row else leaf.grad.shape
        if jnp.shape(array) != expected:
            raise ValueError(
                f"{leaf.where}: a gradient that stands for shape {leaf.grad.shape} "
                f"needs state `{name}` of shape {expected}, but it has shape "
                f"{jnp.shape(array)}. Check num_rows and the width of the values "
                "against the table that `init` was given."
            )


@dataclasses.dataclass(frozen=True)
class WeightDecay:
    """Fills a rule's `weight_decay` field, leaf by leaf."""

    rate: Scalar = 0.0
    mask: Mask = None

    def __post_init__(self) -> None:
        hyperparameters.check_range("weight_decay", self.rate)

    def applies_to(self, flat: list[Leaf], tree: Any, params: Any) -> list[bool]:
        if not ids.is_traced(self.rate) and float(self.rate) == 0:  # type: ignore[arg-type]
            return [False] * len(flat)
        mask: Any = True if self.mask is None else self.mask
        if leaves.is_function(mask):
            if flat:
                leaves.require_params(flat[0], "weight_decay")
            mask = mask(params)
        full_tree = tree.unflatten([0] * len(flat))
        flags = leaves.broadcast(mask, full_tree, "weight_decay_mask")
        return [bool(flag) for flag in jax.tree.leaves(flags)]


def start_time() -> dict[str, jax.Array]:
    """The `count` and `clock` fields of a new state."""
    return dict(count=jnp.zeros((), jnp.int32), clock=jnp.zeros((), jnp.uint32))


def next_clock(state: Any) -> jax.Array:
    return jnp.asarray(state.clock, jnp.uint32) + 1


def _advance(state: Any) -> dict[str, jax.Array]:
    """`count` saturates, as schedules expect. `clock` wraps, so it never stalls."""
    return dict(count=optax.safe_increment(state.count), clock=next_clock(state))


def _keys(state: Any, names: list[str], mode: Rounding, seed: Any) -> Any:
    """A key for the table and one for each slot, or None to round to nearest."""
    if mode == "nearest":
        return None
    # Two stages that round the same table must not use the same bits.
    key = rounding_lib.subkey(
        rounding_lib.step_key(seed, jnp.asarray(state.clock)), type(state).__name__
    )
    return jnp.stack([rounding_lib.subkey(key, name) for name in ("table", *names)])


def check_can_round(flat: list[Leaf], mode: Rounding) -> None:
    """Raises if a 16-bit gradient suggests a table that cannot be seen."""
    for leaf in flat:
        is_blind = leaf.param is None and mode == "stochastic"
        if is_blind and rounding_lib.is_16_bit(leaf.grad.dtype):
            raise sparse_grad.needs_params_to_round(leaf.where, leaf.grad.dtype)


def apply_rule(
    rule: Rule,
    grads: Any,
    state: Any,
    params: Any,
    *,
    rounding: Rounding,
    seed: Any,
    slots: Mapping[str, Slot] | None = None,
    weight_decay: WeightDecay | None = None,
    reads_params: str | None = None,
    is_direction: bool = False,
) -> tuple[Any, Any]:
    """One step on every leaf. See `optimizer` for the arguments."""
    slots = slots or {}
    flat, tree = leaves.flatten(grads, params)
    if not is_direction:
        check_can_round(flat, rounding)
    arrays = {n: leaves.match(tree, getattr(state, n), f"state.{n}") for n in slots}
    decays = (weight_decay or WeightDecay()).applies_to(flat, tree, params)
    keys = None
    if rounding_lib.has_16_bits(params, arrays):
        keys = _keys(state, list(slots), rounding, seed)

    updates = []
    for i, (leaf, decayed) in enumerate(zip(flat, decays, strict=True)):
        sparse_grad.check_not_rounded(leaf.grad, leaf.where)
        own = [arrays[name][i] for name in slots]
        for (name, slot), array in zip(slots.items(), own, strict=True):
            slot.check(name, array, leaf)
        if reason := "weight_decay" if decayed else reads_params:
            leaves.require_params(leaf, reason)

        rounds_table = not is_direction and round_last.rounds_now(
            leaf, None if keys is None else keys[0]
        )
        needs_keys = keys is not None and (
            rounds_table or rounding_lib.has_16_bits(own)
        )
        own_rule = rule
        if weight_decay and decayed:
            own_rule = dataclasses.replace(rule, weight_decay=weight_decay.rate)  # type: ignore[call-arg]
        update, own = step.step_leaf(
            own_rule,
            leaf,
            own,
            rounding_lib.subkey(keys, leaf.path) if needs_keys else None,  # type: ignore[arg-type]
            reads_table=reason is not None,
            rounds_table=rounds_table,
            may_be_applied=not is_direction
            and round_last.may_be_last()
            and (rounds_table or not rounding_lib.has_16_bits(leaf.param)),
            lacks_params=params is None
            and rounding == "stochastic"
            and not is_direction,
            clock=state.clock,
        )
        updates.append(update)
        for name, array in zip(slots, own, strict=True):
            arrays[name][i] = array

    new_slots = {name: tree.unflatten(arrays[name]) for name in slots}
    return tree.unflatten(updates), state._replace(**_advance(state), **new_slots)


def finish(
    updates: Any, state: Any, params: Any, rounding: Rounding, seed: Any
) -> tuple[Any, Any]:
    """Rounds updates that no rule made, and advances the time in `state`."""
    return apply_rule(Identity(), updates, state, params, rounding=rounding, seed=seed)


def optimizer(
    make_rule: Callable[[Any], Rule],
    state_type: Callable[..., Any],
    slots: Mapping[str, Slot],
    *,
    rounding: Rounding,
    seed: Any,
    weight_decay: WeightDecay | None = None,
    reads_params: str | None = None,
    is_direction: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation from a rule.

    Args:
        make_rule: Gives the rule for the next step, from the state before it.
        state_type: A NamedTuple of `count`, `clock` and the names in `slots`.
        slots: The state arrays, in the order that the rule takes them.
        rounding: How 16-bit arrays are rounded.
        seed: Seeds that rounding.
        weight_decay: For a rule with a `weight_decay` field.
        reads_params: If the rule always reads `rows.params`, a name for errors.
        is_direction: Whether later stages must scale the result.
    """
    hyperparameters.check_rounding(rounding, seed)

    def init_fn(params: optax.Params) -> Any:
        leaves.check_params(params)
        arrays = {name: jax.tree.map(slot.init, params) for name, slot in slots.items()}
        return state_type(**start_time(), **arrays)

    def update_fn(updates: Any, state: Any, params: Any, **_: Any) -> tuple[Any, Any]:
        return apply_rule(
            make_rule(state),
            updates,
            state,
            params,
            rounding=rounding,
            seed=seed,
            slots=slots,
            weight_decay=weight_decay,
            reads_params=reads_params,
            is_direction=is_direction,
        )

    kind = interception.Stage if is_direction else interception.RoundingStage
    return interception.stage(init_fn, update_fn, kind)
