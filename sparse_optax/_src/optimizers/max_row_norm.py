"""A limit on the length of updated rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.numerics import root
from sparse_optax._src.engine import hyperparameters as hp
from sparse_optax._src.engine.optimizer import Stepper, optimizer
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.state import row_axes as row_axes_lib
from sparse_optax._src.state import states


@states.register(salt="MaxRowNormState")
class MaxRowNormState(NamedTuple):
    """State of `max_row_norm`.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array


@rule
class _MaxRowNorm(Rule):
    max_norm: Any
    rescale_all: Any

    def __call__(self, rows: Rows) -> tuple:
        moved = rows.params + rows.gradient
        norm = root(rows.sum(moved * moved))
        rescaled = moved * (self.max_norm / (norm + 1e-12)) - rows.params
        applies = (norm > self.max_norm) | (self.rescale_all != 0)
        return (jnp.where(applies, rescaled, rows.gradient),)


def max_row_norm(
    max_norm: hp.Scalar = 1.0,
    *,
    rescale_all: bool = False,
    rounding: hp.Rounding = "stochastic",
    seed: int = 0,
    row_axes: PrefixTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps updated rows within an L2 norm: Caffe2's `SparseNormalize`.

    Chain it after an optimizer. It changes each listed row's update so that

        w = w + update
        w *= max_norm / (norm(w) + 1e-12)    where norm(w) > max_norm

    Every leaf is treated as rows along its first axis; use `masked` to leave
    some leaves out. `update` needs `params`.

    Args:
        max_norm: The largest norm that a row may have.
        rescale_all: Also stretch shorter rows (Caffe2's `use_max_norm=False`).
        rounding: `"stochastic"` or `"nearest"`, for 16-bit tables.
        seed: Seeds stochastic rounding.
        row_axes: How many leading axes of a leaf number its rows: 1 by default, and 2
            for a stack of tables. A number, or a prefix tree of them.

    Examples:
        >>> table, tx = jnp.zeros((2, 2)), so.chain(so.sgd(1.0), so.max_row_norm(5.0))
        >>> grad = so.SparseGrad([1], [[-6.0, 8.0]], num_rows=2)
        >>> so.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
        [[0.0, 0.0], [3.0, -4.0]]
    """
    hp.check_range("max_norm", max_norm, ends="()")
    row_axes = row_axes_lib.checked(row_axes)
    stepper = Stepper(rounding, seed, reads_params="max_row_norm", row_axes=row_axes)
    return optimizer(
        lambda _: _MaxRowNorm(max_norm, rescale_all), MaxRowNormState, stepper
    )
