"""sparse_optax on both back ends, and dense optax, on JAX's default device."""

import ctypes
import functools
import os
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

import sparse_optax as so
from benchmarks.workload import (
    EPS,
    INITIAL_VALUE,
    LEARNING_RATE,
    MOMENTUM,
    STEPS_IN_A_PROGRAM,
    Contender,
    KeyMap,
    Model,
)
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.rows.backends.native import calls, machine_code
from sparse_optax._src.rows.compiler import cpu_loop

AVERAGE_DECAY = 0.999


def describe() -> str:
    device = jax.devices()[0]
    kernels = so.backend() if device.platform == "cpu" else "xla"
    return (
        f"JAX {jax.__version__} on {device.device_kind}, optax {optax.__version__}, "
        f"{kernels} back end"
    )


def sparse_optimizer(model: Model) -> optax.GradientTransformation:
    state: dict = dict(accumulator_dtype=model.dtype)
    moments: dict = dict(mu_dtype=model.dtype, nu_dtype=model.dtype)
    return {
        "rowwise_adagrad": lambda: so.rowwise_adagrad(LEARNING_RATE, eps=EPS, **state),
        "adagrad": lambda: so.adagrad(LEARNING_RATE, eps=EPS, **state),
        "adam": lambda: so.adam(LEARNING_RATE, eps=EPS, **moments),
        "rowwise_adam": lambda: so.rowwise_adam(LEARNING_RATE, eps=EPS, **moments),
        "momentum": lambda: so.sgd(LEARNING_RATE, momentum=MOMENTUM, **state),
        "lazy(adamw)": lambda: so.lazy(optax.adamw(LEARNING_RATE)),
        "lazy(yogi)": lambda: so.lazy(optax.yogi(LEARNING_RATE)),
        "ftrl": lambda: so.ftrl(LEARNING_RATE),
        "smart_decay_adam": lambda: so.smart_decay_adam(LEARNING_RATE),
        "counter_halflife": lambda: so.rowwise_adagrad(
            LEARNING_RATE, weight_decay=0.1, counter_halflife=100
        ),
        "adamw as a chain": lambda: so.chain(
            so.scale_by_adam(),
            optax.add_decayed_weights(1e-4),
            optax.scale_by_learning_rate(LEARNING_RATE),
        ),
        "exact.adamw": lambda: so.exact.adamw(LEARNING_RATE),
        "adagrad, max_row_norm": lambda: so.chain(
            so.adagrad(LEARNING_RATE), so.max_row_norm()
        ),
        "clip, lazy(adamw)": lambda: so.chain(
            optax.clip_by_global_norm(1.0), so.lazy(optax.adamw(LEARNING_RATE))
        ),
        "clip, adagrad": lambda: so.chain(
            optax.clip_by_global_norm(1.0), so.adagrad(LEARNING_RATE)
        ),
    }[model.optimizer]()


def pooled(table: jax.Array, ids: jax.Array, count: int, kind: str) -> jax.Array:
    """`count` bags. The weights and offsets depend on the ids, as data would."""
    bags = ids.reshape(count, -1)
    if kind == "weighted":
        return so.embedding_bag(table, bags, weights=1 + bags % 4 / 8)
    if kind == "ragged":
        size = bags.shape[1]
        offsets = size * jnp.arange(count) - bags[:, 0] % size
        return so.embedding_bag(table, ids, offsets=offsets.at[0].set(0))
    return table[bags].sum(1) if bags.shape[1] > 1 else table[ids]


def loss(
    tables: list, ids: jax.Array, targets: jax.Array, kind: str = "plain"
) -> jax.Array:
    parts = zip(tables, ids, targets, strict=True)
    errors = (pooled(t, own, len(y), kind) - y for t, own, y in parts)
    return sum((jnp.sum(error**2) for error in errors), jnp.zeros(())) / 2


def settle_in_huge_pages(array: jax.Array) -> None:
    """Does at once what the kernels would in the first minutes of a run."""
    if sys.platform == "linux" and jax.default_backend() == "cpu":
        address, page, collapse = array.unsafe_buffer_pointer(), 2 << 20, 25
        start, end = -(-address // page) * page, (address + array.nbytes) // page * page
        span = ctypes.c_void_p(start), ctypes.c_size_t(max(end - start, 0))
        ctypes.CDLL(None).madvise(*span, collapse)


class Sparse(Contender):
    """`so.apply_gradients`, from `so.grad` in a whole step."""

    threads = os.cpu_count() or 1
    forced_backend: str | None = None
    uses_kernels = True

    def __init__(self, model: Model) -> None:
        self.model, self.tx = model, self.optimizer(model)
        self.jitted = jax.jit(self.step, donate_argnums=0)
        self._carry: Any = None

    def tables(self) -> list[jax.Array]:
        shape, dtype = (self.model.rows, self.model.width), self.model.dtype
        return [jnp.full(shape, INITIAL_VALUE, dtype) for _ in range(self.model.tables)]

    def start(self) -> tuple:
        return (tables := self.tables()), self.tx.init(tables)

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return sparse_optimizer(model)

    def gradients(self, tables: list, ids: jax.Array, values: jax.Array) -> list:
        if self.model.bag:
            return so.grad(loss)(tables, ids, values, self.model.bag_kind)
        return [so.SparseGrad(ids[0], values[0], self.model.rows)]

    def apply(self, grads: list, state: Any, tables: list) -> tuple:
        return so.apply_gradients(self.tx, grads, state, tables)

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        tables, state = carry
        with choice.forced(self.forced_backend):
            return self.apply(self.gradients(tables, ids, values), state, tables)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        if self._carry is None:
            self._carry = jax.block_until_ready(self.start())
            if self.uses_kernels and so.backend() == "native":
                jax.tree.map(settle_in_huge_pages, self._carry)
        # Gradients have the table's dtype. Targets, and so the loss, are float32.
        on_device = jnp.array(values, "float32" if self.model.bag else self.model.dtype)

        def step(ids: jax.Array) -> None:
            self._carry = self.jitted(self._carry, ids, on_device)

        batches = self.by_call(ids) if self.steps_per_call > 1 else list(ids)
        return [functools.partial(step, batch) for batch in jax.device_put(batches)]

    def wait(self) -> None:
        jax.block_until_ready(self._carry)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._carry[0][-1][ids], np.float32)


class InAProgram(Sparse):
    steps_per_call = STEPS_IN_A_PROGRAM

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        one = functools.partial(super().step, values=values)
        return jax.lax.scan(lambda *xs: (one(*xs), None), carry, ids)[0]


class OnXla(Sparse):
    forced_backend, uses_kernels = "xla", False


class UpdateThenApply(Sparse):
    """What `TrainState.apply_gradients` and `nnx.Optimizer` run."""

    def apply(self, grads: list, state: Any, tables: list) -> tuple:
        updates, state = self.tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state


class Lazy(Sparse):
    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return so.lazy(optax.adamw(LEARNING_RATE, eps=EPS))


class Sparsified(UpdateThenApply):
    """A stock step, with clipping, under the decorator."""

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1e9), sparse_optimizer(model))

    def gradients(self, tables: list, ids: jax.Array, values: jax.Array) -> list:
        return jax.grad(loss)(tables, ids, values)

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        return so.sparsify(super().step)(carry, ids, values)


class Dense(UpdateThenApply):
    uses_kernels = False

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        if model.optimizer == "adagrad":
            return optax.adagrad(LEARNING_RATE, initial_accumulator_value=0.0, eps=EPS)
        return optax.adam(LEARNING_RATE, eps=EPS)

    def gradients(self, tables: list, ids: jax.Array, values: jax.Array) -> list:
        if self.model.bag:
            return jax.grad(loss)(tables, ids, values)
        return [jnp.zeros_like(tables[0]).at[ids[0]].add(values[0])]


class DenseAdamw(Dense):
    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return optax.adamw(LEARNING_RATE, eps=EPS)


class Exact(Sparse):
    """Whole steps only."""

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return so.exact.adamw(LEARNING_RATE, eps=EPS)

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        tables, state = carry
        grads = so.grad(loss, opt_state=state)(tables, ids, values)
        return self.apply(grads, state, tables)


class WithTrainState(DenseAdamw):
    uses_kernels = True
    storage: str | None = None

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.jitted = so.jit(self.step)  # type: ignore[assignment]

    def start(self) -> Any:
        state = so.TrainState.create(
            params=self.tables(), tx=self.tx, storage=self.storage
        )
        return state.replace(step=jnp.int32(0))

    def step(self, carry: Any, ids: jax.Array, values: jax.Array) -> Any:
        # A bare update starts from a `SparseGrad`, as it does for our optimizers.
        kind = Dense if self.model.bag else Sparse
        grads = kind.gradients(self, carry.params, ids, values)
        return carry.apply_gradients(grads=grads)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._carry.params[-1][ids], np.float32)


class InFloat32(WithTrainState):
    """With stock AdamW, or with one of our optimizers."""

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        is_stock = model.optimizer == "adamw"
        return super().optimizer(model) if is_stock else sparse_optimizer(model)


class InInt8(InFloat32):
    storage, is_optimizer = "int8", False  # its rows are too coarse to be compared


class Example(WithTrainState):
    """The README's example: an embedding, a dense layer, clipping and AdamW."""

    state_type: Any = so.TrainState

    def optimizer(self, model: Model) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(1.0)
        return optax.chain(clip, optax.adamw(LEARNING_RATE, eps=EPS))

    def start(self) -> Any:
        filled = nn.initializers.constant(INITIAL_VALUE)
        embed = nn.Embed(self.model.rows, self.model.width, embedding_init=filled)
        model = nn.Sequential([embed, nn.Dense(1, kernel_init=filled)])
        params = model.init(jax.random.key(0), jnp.zeros(1, int))
        state = self.state_type.create(apply_fn=model.apply, params=params, tx=self.tx)
        return state.replace(step=jnp.int32(0))

    def step(self, carry: Any, ids: jax.Array, values: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            return jnp.mean((carry.apply_fn(params, ids[0]) - values[0, :, :1]) ** 2)

        return carry.apply_gradients(grads=jax.grad(loss)(carry.params))

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._carry.params["params"]["layers_0"]["embedding"][ids])


class DenseExample(Example):
    state_type, uses_kernels = train_state.TrainState, False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.jitted = jax.jit(self.step, donate_argnums=0)


class Averaged(Sparse):
    def optimizer(self, model: Model) -> optax.GradientTransformation:
        return so.exact.average(sparse_optimizer(model), AVERAGE_DECAY)


class AveragedDensely(Sparse):
    def start(self) -> tuple:
        tables, state = super().start()
        return tables, state, jax.tree.map(jnp.copy, tables)

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        tables, state = super().step(carry[:2], ids, values)
        average = optax.incremental_update(tables, carry[2], 1 - AVERAGE_DECAY)
        return tables, state, average


class Stream(Sparse):
    """An accelerator's floor: the bytes of a step, in one block of each array."""

    is_optimizer = False

    def step(self, carry: tuple, ids: jax.Array, values: jax.Array) -> tuple:
        def touch(x: jax.Array) -> jax.Array:
            if not x.ndim:
                return x
            return x.at[: ids.size].add(values[0] if x.ndim == 2 else 1)

        return jax.tree.map(touch, carry)


class Insert(KeyMap):
    threads = Sparse.threads

    def __init__(self, model: Model) -> None:
        self._vocabulary = jax.block_until_ready(so.Vocabulary.create(model.rows))
        jax.tree.map(settle_in_huge_pages, self._vocabulary)
        self._insert = jax.jit(so.Vocabulary.insert, donate_argnums=0)
        super().__init__(model)

    def inserter(self, keys: np.ndarray) -> Callable:
        on_device = jax.device_put(so.as_keys(keys))

        def insert() -> None:
            self._vocabulary, *_ = self._insert(self._vocabulary, on_device)

        return insert

    def wait(self) -> None:
        jax.block_until_ready(self._vocabulary)


CONTENDERS: dict[str, Any] = {
    "insert": Insert,
    "sparse_optax": Sparse,
    "sparse_optax in a program": InAProgram,
    "update + apply": UpdateThenApply,
    "lazy(adamw)": Lazy,
    "sparsify": Sparsified,
    "XLA back end": OnXla,
    "dense optax": Dense,
    "dense adamw": DenseAdamw,
    "exact.adamw": Exact,
    "TrainState": WithTrainState,
    "float32 state": InFloat32,
    "int8 state": InInt8,
    "example": Example,
    "dense example": DenseExample,
    "exact.average": Averaged,
    "incremental_update": AveragedDensely,
    "bandwidth floor": Stream,
}


def compile_step(name: str, model: Model, num_ids: int) -> tuple[float, int]:
    """Traces and compiles three times; gives the median seconds, and scratch bytes."""
    ids = jax.ShapeDtypeStruct((model.tables, num_ids), jnp.int32)
    values = jax.ShapeDtypeStruct((*ids.shape, model.width), model.dtype)
    seconds = []
    for _ in range(3):
        jax.clear_caches()
        contender = CONTENDERS[name](model)
        carry = jax.eval_shape(contender.start)
        start = time.perf_counter()
        compiled: Any = contender.jitted.lower(carry, ids, values).compile()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), compiled.memory_analysis().temp_size_in_bytes


def compile_rule(model: Model) -> float:
    """The median seconds that the update's longest routine takes to compile."""
    contender = Sparse(model)
    ids = jax.ShapeDtypeStruct((1, 256), jnp.int32)
    values = jax.ShapeDtypeStruct((1, 256, model.width), model.dtype)
    jax.clear_caches()
    with mock.patch.object(calls, "_source_of", wraps=cpu_loop.source_of) as spy:
        contender.jitted.lower(jax.eval_shape(contender.start), ids, values)
    routines = (call.args[0] for call in spy.call_args_list)
    longest = max(routines, key=lambda x: len(x.program.instructions))
    host = machine_code.host()
    load = lambda: machine_code.Loaded(
        cpu_loop.source_of(longest, host.lanes).text, host
    )
    return float(np.median(timeit.repeat(load, number=1)))
