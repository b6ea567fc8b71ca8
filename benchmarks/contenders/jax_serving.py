"""`so.embedding_bag` on a quantized table, and on the float table that it came from."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sparse_optax as so
from benchmarks import workload
from benchmarks.contenders import jax_steps
from benchmarks.workload import BagReader, Model

describe = jax_steps.describe


@jax.jit
def _bags(table: Any, ids: jax.Array, offsets: jax.Array) -> jax.Array:
    return so.embedding_bag(table, ids, offsets=offsets)


class Float(BagReader):
    threads = os.cpu_count() or 1

    def __init__(self, model: Model) -> None:
        self._bag, self._table = model.bag, jax.block_until_ready(self.stored(model))
        self._sums: Any = None

    def stored(self, model: Model) -> Any:
        return jnp.array(workload.table_for(model))

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        offsets = jnp.arange(0, ids.shape[2], self._bag)

        def read(ids: jax.Array) -> jax.Array:
            self._sums = _bags(self._table, ids, offsets)
            return self._sums

        return [functools.partial(read, x) for x in jax.device_put(list(ids[:, 0]))]

    def wait(self) -> None:
        jax.block_until_ready(self._sums)


class Quantized(Float):
    def stored(self, model: Model) -> Any:
        return so.quantize(workload.table_for(model), model.bits)


CONTENDERS = {"quantized": Quantized, "float32": Float}
