"""Adagrad, with an accumulator per element or per row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.dtypes import widen
from sparse_optax._src.base.numerics import denominator, saturate, unsaturated
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import (
    Mask,
    Slot,
    Stepper,
    WeightDecay,
    next_clock,
    optimizer,
)
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.state import row_axes as row_axes_lib
from sparse_optax._src.state import states


@states.register(salt="AdagradState", is_lazy=True)
class AdagradState(NamedTuple):
    """State of `adagrad` and `scale_by_adagrad`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        accumulator: Sums of squared gradients, shaped like the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    accumulator: optax.Updates


@states.register(salt="RowwiseAdagradState", is_lazy=True)
class RowwiseAdagradState(NamedTuple):
    """State of `rowwise_adagrad` and `scale_by_rowwise_adagrad`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        accumulator: For each row, the sum of its mean squared gradients.
        counter: With `counter_halflife`, each row's decayed number of updates.
        last_seen: With `counter_halflife`, the `clock` after each row's last update.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    accumulator: optax.Updates
    counter: optax.Updates | None = None
    last_seen: optax.Updates | None = None


@rule
class _Adagrad(Rule):
    scale: Any
    eps: Any
    decay: Any
    weight_decay: Any = 0.0

    def __call__(self, rows: Rows, accumulator: jax.Array) -> tuple:
        g = rows.decayed_gradient(self.weight_decay)
        squares = saturate(self.decay * accumulator + g * g)
        return self.scale * g / denominator(unsaturated(squares), self.eps), squares


@rule
class RowwiseAdagrad(Rule):
    scale: Any
    eps: Any
    weight_decay: Any = 0.0

    def __call__(self, rows: Rows, accumulator: jax.Array) -> tuple:
        g = rows.decayed_gradient(self.weight_decay)
        squares = saturate(accumulator + rows.mean(g * g))
        return self.scale / denominator(unsaturated(squares), self.eps) * g, squares


@rule
class _CountedRowwiseAdagrad(Rule):
    scale: Any
    eps: Any
    halflife: Any
    now: Any
    weight_decay: Any = 0.0

    def __call__(
        self,
        rows: Rows,
        accumulator: jax.Array,
        counter: jax.Array,
        last_seen: jax.Array,
    ) -> tuple:
        rarity = self.halflife / jnp.where(counter > 0, counter, self.halflife)
        plain = RowwiseAdagrad(self.scale, self.eps, self.weight_decay * rarity)
        elapsed = (self.now - last_seen).astype(counter.dtype)
        counter = 1 + jnp.exp2(-elapsed / self.halflife) * counter
        return *plain(rows, accumulator), counter, jnp.full_like(last_seen, self.now)


def accumulator_slot(initial_value: hp.Scalar, dtype: hp.DType, per_row: bool) -> Slot:
    dtype = hp.storage_dtype("accumulator_dtype", dtype)
    largest = float(jnp.finfo(dtype or jnp.float32).max)
    hp.check_range("initial_accumulator_value", initial_value, 0, largest, "[]")
    return Slot(dtype, initial_value, per_row)


def _accumulator(initial_value: hp.Scalar, dtype: hp.DType, per_row: bool) -> dict:
    return {"accumulator": accumulator_slot(initial_value, dtype, per_row)}


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: hp.Scalar = 1e-5,
    initial_accumulator_value: hp.Scalar = 0.0,
    accumulator_decay: hp.Scalar = 1.0,
    weight_decay: hp.Scalar = 0.0,
    weight_decay_mask: Mask = None,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad, as Caffe2's `Adagrad` and `SparseAdagrad` define it.

    For each listed row `w` with gradient `g`:

        g = g + weight_decay * w
        accumulator = accumulator_decay * accumulator + g^2
        w -= learning_rate * g / (sqrt(accumulator) + eps)

    With both decays at their defaults, a sparse step equals a dense step.
    `optax.adagrad` differs: it adds `eps` under the root and starts the state at 0.1.

    Args:
        learning_rate: A number that is not negative, or a schedule.
        eps: Added to the root of the accumulator.
        initial_accumulator_value: Where the accumulator starts.
        accumulator_decay: Shrinks the accumulator of listed rows; 1 keeps it.
        weight_decay: The strength of coupled (L2) decay of listed rows.
        weight_decay_mask: A prefix tree of booleans, or a function from the
            parameters to one, that says which leaves decay. By default all do.
        accumulator_dtype: By default float32, or float64 for a float64 table.
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables and state.
        seed: Seeds stochastic rounding.

    Examples:
        >>> table = jnp.ones((3, 2))
        >>> grad = so.SparseGrad([1], [[4.0, -2.0]], num_rows=3)
        >>> tx = so.adagrad(0.5, eps=0.0)
        >>> updates, state = tx.update(grad, tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [[1.0, 1.0], [0.5, 1.5], [1.0, 1.0]]
    """
    rate = hp.as_schedule(learning_rate)
    hp.check_range("eps", eps)
    hp.check_range("accumulator_decay", accumulator_decay, 0, 1, "[]")
    slots = _accumulator(initial_accumulator_value, accumulator_dtype, per_row=False)
    decay = WeightDecay(weight_decay, weight_decay_mask)
    return optimizer(
        lambda state: _Adagrad(-rate(state.count), eps, accumulator_decay),
        AdagradState,
        Stepper(rounding, seed, slots, weight_decay=decay),
    )


def scale_by_adagrad(
    eps: hp.Scalar = 1e-5,
    *,
    initial_accumulator_value: hp.Scalar = 0.0,
    accumulator_decay: hp.Scalar = 1.0,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Gives `adagrad`'s `g / (sqrt(accumulator) + eps)`, with no learning rate or sign.

    The arguments are those of `adagrad`. Rounding applies to the state only.

    Examples:
        >>> tx = so.scale_by_adagrad(eps=0.0)
        >>> grad = so.SparseGrad([1], [[4.0, -2.0]], num_rows=3)
        >>> tx.update(grad, tx.init(jnp.ones((3, 2))))[0].values.tolist()
        [[1.0, -1.0]]
    """
    hp.check_range("eps", eps)
    hp.check_range("accumulator_decay", accumulator_decay, 0, 1, "[]")
    slots = _accumulator(initial_accumulator_value, accumulator_dtype, per_row=False)
    return optimizer(
        lambda _: _Adagrad(1.0, eps, accumulator_decay),
        AdagradState,
        Stepper(rounding, seed, slots, is_direction=True),
    )


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: hp.Scalar = 1e-5,
    initial_accumulator_value: hp.Scalar = 0.0,
    weight_decay: hp.Scalar = 0.0,
    weight_decay_mask: Mask = None,
    counter_halflife: hp.Scalar | None = None,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with one number of state per row: Caffe2's `RowWiseSparseAdagrad`.

    For each listed row `w` with gradient `g`:

        g = g + weight_decay * w
        accumulator += mean(g^2)
        w -= learning_rate * g / (sqrt(accumulator) + eps)

    Every leaf is treated as rows along its first axis; use `partition` to give
    dense layers another optimizer. The arguments are those of `adagrad`, and:

    Args:
        counter_halflife: Makes rare rows decay more per update. Each row keeps a
            `counter` of its updates that halves over this many steps, and its
            weight decay is multiplied by `counter_halflife / counter`.
        row_axes: How many leading axes of a leaf number its rows: 1 by default, and 2
            for a stack of tables. A number, or a prefix tree of them.

    Examples:
        >>> table = jnp.ones((3, 2))
        >>> grad = so.SparseGrad([1], [[1.0, -7.0]], num_rows=3)
        >>> tx = so.rowwise_adagrad(0.5)
        >>> updates, state = tx.update(grad, tx.init(table), table)
        >>> state.accumulator.tolist()
        [0.0, 25.0, 0.0]
    """
    rate = hp.as_schedule(learning_rate)
    hp.check_range("eps", eps)
    slots = _accumulator(initial_accumulator_value, accumulator_dtype, per_row=True)
    if counter_halflife is not None:
        hp.check_range("counter_halflife", counter_halflife, ends="()")
        slots["counter"] = Slot(per_row=True)
        slots["last_seen"] = Slot(jnp.uint32, per_row=True)

    def make_rule(state: RowwiseAdagradState) -> Rule:
        scale = -rate(state.count)
        if counter_halflife is None:
            return RowwiseAdagrad(scale, eps)
        return _CountedRowwiseAdagrad(scale, eps, counter_halflife, next_clock(state))

    row_axes = row_axes_lib.checked(row_axes)
    decay = WeightDecay(weight_decay, weight_decay_mask)
    stepper = Stepper(rounding, seed, slots, weight_decay=decay, row_axes=row_axes)
    return optimizer(make_rule, RowwiseAdagradState, stepper)


def scale_by_rowwise_adagrad(
    eps: hp.Scalar = 1e-5,
    *,
    initial_accumulator_value: hp.Scalar = 0.0,
    accumulator_dtype: hp.DType = None,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives the direction of `rowwise_adagrad`, `g / (sqrt(accumulator) + eps)`.

    The arguments are those of `rowwise_adagrad`. Rounding applies to the state only.

    Examples:
        >>> tx = so.scale_by_rowwise_adagrad(eps=0.0)
        >>> grad = so.SparseGrad([1], [[4.0, 0.0, 0.0, 0.0]], num_rows=3)
        >>> tx.update(grad, tx.init(jnp.ones((3, 4))))[0].values.tolist()
        [[2.0, 0.0, 0.0, 0.0]]
    """
    hp.check_range("eps", eps)
    slots = _accumulator(initial_accumulator_value, accumulator_dtype, per_row=True)
    row_axes = row_axes_lib.checked(row_axes)
    stepper = Stepper(rounding, seed, slots, is_direction=True, row_axes=row_axes)
    return optimizer(lambda _: RowwiseAdagrad(1.0, eps), RowwiseAdagradState, stepper)


def adagrad_effective_lr(
    state: optax.OptState, learning_rate: optax.ScalarOrSchedule, eps: hp.Scalar = 1e-5
) -> optax.Updates:
    """Returns `learning_rate / (sqrt(accumulator) + eps)` for every leaf.

    The result is as large as the accumulator, so compute it for logs rather
    than on every step.

    Args:
        state: The state of an Adagrad, or of a pipeline that has exactly one.
        learning_rate: A number, or a schedule, which is read at the last step taken.
        eps: The optimizer's `eps`.

    Examples:
        >>> tx = so.rowwise_adagrad(0.5, initial_accumulator_value=4.0)
        >>> so.adagrad_effective_lr(tx.init(jnp.ones((2, 8))), 0.5, eps=0.0).tolist()
        [0.25, 0.25]
    """
    found = trees.nodes((AdagradState, RowwiseAdagradState), state)
    if len(found) != 1:
        raise ValueError(
            f"adagrad_effective_lr found {len(found)} Adagrad states. Pass the part "
            "of the state that belongs to one Adagrad."
        )
    hp.check_range("eps", eps)
    count, accumulator = found[0].count, found[0].accumulator
    rate = hp.as_schedule(learning_rate)(jnp.maximum(count - 1, 0))
    return jax.tree.map(lambda x: rate / denominator(widen(x), eps), accumulator)
