"""Small training runs with this library, and the dense JAX runs they must equal."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.grad.gradients import value_and_grad
from sparse_optax._src.grad.lookups import embedding_bag, lookup
from sparse_optax._src.keys.keys import as_keys
from sparse_optax._src.keys.vocabulary import Vocabulary
from sparse_optax._src.pipeline.apply_gradients import apply_gradients
from sparse_optax._src.quantized import coded, codes
from sparse_optax._src.rows import rounding
from sparse_optax._src.train.jit import jit
from sparse_optax._src.train.state import TrainState

BAG = 16  # the mean length of a bag
_SPREAD = 2**40 + 1  # ids are multiplied by this to give 64-bit raw keys


class Trainer(NamedTuple):
    """The functions that make up one training run.

    Attributes:
        start: Returns the first carry, given the table.
        step: The jitted `(carry, ids, targets) -> (carry, rows that it read)`.
        table: Returns the table from a carry.
        encode: Converts a batch's ids, on the host, to what `step` takes.
    """

    start: Callable[[jax.Array], PyTree]
    step: Any
    table: Callable[[PyTree], jax.Array] = lambda carry: carry[0]
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray


def _donating(step: Callable) -> Any:
    return jax.jit(step, donate_argnums=0)


def _dense_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.where(ids[:, None] >= 0, table[ids], 0)


def _bags(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the offsets of ragged bags, and a weight for each id."""
    starts = jnp.arange(0, len(ids), BAG)
    return jnp.maximum(starts - ids[::BAG] % BAG, 0), 1 + ids % 4 / 4


def _our_bags(table: jax.Array, ids: jax.Array) -> jax.Array:
    offsets, weights = _bags(ids)
    return embedding_bag(table, ids, offsets=offsets, weights=weights)


def _dense_bags(table: jax.Array, ids: jax.Array) -> jax.Array:
    offsets, weights = _bags(ids)
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), "right") - 1
    rows = _dense_rows(table, ids) * weights[:, None]
    return jax.ops.segment_sum(rows, bags, len(offsets))


def _gradient(grad: Callable, read: Callable, table: jax.Array, *batch: Any) -> tuple:
    """Differentiates a linear loss, whose gradient is exact in any order of summing."""
    ids, targets = batch

    def loss(table: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = read(table, ids).astype(jnp.float32)
        return jnp.sum(rows * targets[: len(rows)]), rows.sum(1)

    (_, rows), gradient = grad(loss, has_aux=True)(table)
    return gradient, rows


@dataclasses.dataclass(frozen=True)
class ByHand:
    """Trains with our lazy `tx`. `stock` is a similar optax optimizer, for timing."""

    tx: optax.GradientTransformation
    stock: optax.GradientTransformation | None = None
    has_bags: bool = False

    def _step(self, carry: tuple, *batch: jax.Array) -> tuple:
        table, state = carry
        read = _our_bags if self.has_bags else lookup
        grad, rows = _gradient(value_and_grad, read, table, *batch)
        return apply_gradients(self.tx, grad, state, table), rows

    def ours(self) -> Trainer:
        step = _donating(lambda *arguments: self._step(*arguments))
        return Trainer(lambda table: (table, self.tx.init(table)), step)

    def _dense(self, tx: optax.GradientTransformation, is_lazy: bool) -> Trainer:
        def step(old: tuple, ids: jax.Array, targets: jax.Array) -> tuple:
            table, state = old
            read, wide = (
                _dense_bags if self.has_bags else _dense_rows,
                jnp.float32(table),
            )
            grad, rows = _gradient(jax.value_and_grad, read, wide, ids, targets)
            new = apply_gradients(tx, grad, state, table)
            if not is_lazy:
                return new, rows
            is_listed = jnp.isin(jnp.arange(len(table)), ids, method="sort")
            listed = lambda x, y: jnp.where(is_listed, x.T, y.T).T if x.ndim else x
            return jax.tree.map(listed, new, old), rows

        return Trainer(lambda table: (table, tx.init(table)), _donating(step))

    def expected(self) -> Trainer:
        """Returns the reference run: `tx` on a dense gradient, without our kernels."""
        return self._dense(self.tx, is_lazy=True)

    def dense_optax(self) -> Trainer | None:
        return self.stock and self._dense(self.stock, is_lazy=False)


class WithKeys(ByHand):
    """Uses a `Vocabulary`. That reorders the rows, so all rows must start equal."""

    def ours(self) -> Trainer:
        def start(table: jax.Array) -> tuple:
            return table, self.tx.init(table), Vocabulary.create(len(table))

        def step(carry: tuple, keys: jax.Array, targets: jax.Array) -> tuple:
            vocabulary, ids, _ = carry[2].insert(keys)
            new, rows = self._step(carry[:2], ids, targets)
            return (*new, vocabulary), rows

        def in_order(carry: tuple) -> jax.Array:
            table, _, vocabulary = carry
            rows = vocabulary.find(encode(np.arange(len(table))))
            # An unseen key gives -1, the last row, which still has its initial value.
            return table[rows]

        encode = lambda ids: as_keys(ids.astype(np.int64) * _SPREAD)
        return Trainer(start, _donating(step), in_order, encode)


class InInt8(ByHand):
    """Uses an int8 table. The reference rounds it with the same random bits."""

    def ours(self) -> Trainer:
        def step(state: TrainState, *batch: jax.Array) -> tuple:
            grad, rows = _gradient(jax.value_and_grad, lookup, state.params, *batch)
            return state.apply_gradients(grads=grad), rows

        start = lambda x: TrainState.create(params=x, tx=self.tx, storage="int8")
        return Trainer(start, jit(step), lambda state: state.params)

    def expected(self) -> Trainer:
        in_floats = super().expected().step

        def step(carry: tuple, *batch: jax.Array) -> tuple:
            old, state = carry
            (table, state), rows = in_floats((old.dense(), state), *batch)
            places = jnp.indices(table.shape, jnp.uint32, sparse=True)
            noise = rounding.noise(rounding.mix(old.counter), *places)
            new = coded.Coded(*codes.encoded(table, 8, noise=noise), old.counter + 1)
            return (new, state), rows

        start = lambda x: (
            coded.nearest(x, coded.first_counter("", 0)),
            self.tx.init(x),
        )
        return Trainer(start, _donating(step), lambda carry: carry[0].dense())


class Example:
    """Runs of the README's example: an embedding, a dense layer, clipping and AdamW."""

    # With less weight decay, a wrong decay could not be told from rounding error.
    tx = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.1)
    )

    def _params(self, table: jax.Array) -> dict[str, jax.Array]:
        kernel = jnp.full((table.shape[1], 1), 0.1)
        return dict(embedding=table, kernel=kernel, bias=jnp.zeros(1))

    def _gradients(self, params: dict, ids: jax.Array, targets: jax.Array) -> tuple:
        def loss(params: dict) -> tuple[jax.Array, jax.Array]:
            rows = params["embedding"][ids]
            outputs = jnp.dot(rows, params["kernel"], precision="highest")
            # Subtract 20 to keep gradients away from zero, where Adam is unstable.
            errors = outputs + params["bias"] - targets[:, :1] - 20
            return jnp.mean(errors**2), rows.sum(1)

        return jax.grad(loss, has_aux=True)(params)

    def ours(self) -> Trainer:
        def step(state: TrainState, *batch: jax.Array) -> tuple:
            grads, rows = self._gradients(state.params, *batch)
            return state.apply_gradients(grads=grads), rows

        start = lambda table: TrainState.create(params=self._params(table), tx=self.tx)
        return Trainer(start, jit(step), lambda state: state.params["embedding"])

    def expected(self) -> Trainer:
        def step(carry: tuple, *batch: jax.Array) -> tuple:
            grads, rows = self._gradients(carry[0], *batch)
            return apply_gradients(self.tx, grads, carry[1], carry[0]), rows

        start = lambda table: (params := self._params(table), self.tx.init(params))
        return Trainer(start, _donating(step), lambda carry: carry[0]["embedding"])

    dense_optax = expected
