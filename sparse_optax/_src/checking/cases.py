"""The cases that `python -m sparse_optax.check` runs, and their data."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.checking.runs import ByHand, Example, InInt8, WithKeys
from sparse_optax._src.optimizers.adagrad import adagrad, rowwise_adagrad
from sparse_optax._src.optimizers.adam import adam, rowwise_adam
from sparse_optax._src.optimizers.ftrl import ftrl
from sparse_optax._src.optimizers.sgd import sgd

NUM_BATCHES = 3
_RATE = 0.01


class Sizes(NamedTuple):
    rows: int
    width: int
    ids: int


@dataclasses.dataclass(frozen=True)
class Case:
    """One case of `python -m sparse_optax.check`.

    Attributes:
        ids: "uniform", "hot" (half are one id) or "padding" (all are -1).
        torch: The name of the nearest optimizer in `torch.optim`, if it is to be timed.
        tolerance: The largest error allowed, relative to how far training moves rows.
    """

    runs: ByHand | Example
    ids: str = "uniform"
    dtype: str = "float32"
    torch: str | None = None
    tolerance: float = 1e-4

    def table(self, sizes: Sizes) -> jax.Array:
        # Fill by a formula: `jax.random` is slower, and needs a table-sized temporary.
        rows, columns = jnp.ogrid[: sizes.rows, : sizes.width]
        rows *= not isinstance(self.runs, WithKeys)
        return ((rows % 251 * 7 + columns * 13) % 251 / 256 - 0.49).astype(self.dtype)

    def batches(self, sizes: Sizes) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns ids, and targets that are multiples of 1/8, and so sum exactly."""
        rng = np.random.default_rng(0)
        # Draw from a small pool, so rows are skipped, listed again, and must catch up.
        pool = rng.choice(sizes.rows, 4 * sizes.ids).astype(np.int32)
        ids = rng.choice(pool, (NUM_BATCHES, sizes.ids))
        if self.ids == "hot":
            ids[rng.random(ids.shape) < 0.5] = sizes.rows - 1
        elif self.ids == "padding":
            ids[...] = -1
        targets = rng.integers(4, 13, (*ids.shape, sizes.width), np.uint8)
        return list(zip(ids, targets / np.float32(8), strict=True))


def _adam_in(dtype: str) -> Case:
    return Case(ByHand(adam(_RATE, mu_dtype=dtype, nu_dtype="bfloat16")), dtype=dtype)


def all_cases() -> dict[str, Case]:
    by_row, stock_adam = rowwise_adagrad(_RATE), optax.adam(_RATE)
    return {
        "README's step": Case(Example(), torch="AdamW", tolerance=1e-3),
        "rowwise_adagrad": Case(ByHand(by_row)),
        "adagrad": Case(ByHand(adagrad(_RATE), optax.adagrad(_RATE)), torch="Adagrad"),
        "adam": Case(ByHand(adam(_RATE), stock_adam), torch="SparseAdam"),
        "rowwise_adam": Case(ByHand(rowwise_adam(_RATE))),
        "sgd, momentum": Case(ByHand(sgd(_RATE, momentum=0.9), optax.sgd(_RATE, 0.9))),
        "ftrl": Case(ByHand(ftrl(_RATE))),
        "adam, bfloat16": _adam_in("bfloat16"),
        "adam, float16": _adam_in("float16"),
        "rowwise_adagrad, int8": Case(InInt8(by_row), tolerance=1e-3),
        "ragged bags": Case(ByHand(by_row, has_bags=True)),
        "hot ids": Case(ByHand(by_row), ids="hot"),
        "all padding": Case(ByHand(adam(_RATE)), ids="padding"),
        "vocabulary": Case(WithKeys(by_row)),
    }
