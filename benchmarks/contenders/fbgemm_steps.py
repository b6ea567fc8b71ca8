"""FBGEMM's table-batched embeddings, whose backward pass is the update."""

import functools
from collections.abc import Callable

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks.workload import EPS, INITIAL_VALUE, LEARNING_RATE, Contender, Model

# It has no Adam for the CPU.
_OPTIMIZERS = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
}


def describe() -> str:
    return f"FBGEMM {fbgemm_gpu.__version__} on cpu"


class Fbgemm(Contender):
    threads = torch.get_num_threads()

    def __init__(self, model: Model) -> None:
        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self._model = model
        self._bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(model.rows, model.width, *place)] * model.tables,
            optimizer=_OPTIMIZERS[model.optimizer],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            device="cpu",
        )
        for table in self._bags.split_embedding_weights():
            table.fill_(INITIAL_VALUE)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        batches = torch.tensor(ids, dtype=torch.int64).flatten(1)
        offsets = torch.arange(0, batches.shape[1] + 1, max(self._model.bag, 1))
        side_by_side = torch.tensor(np.concatenate(values, axis=1))
        if not self._model.bag:
            # The lookups are left out of the time.
            pooled = (self._bags(batch, offsets) for batch in batches)
            return [functools.partial(x.backward, side_by_side) for x in pooled]

        def step(ids: torch.Tensor) -> None:
            pooled = self._bags(ids, offsets)
            pooled.backward(pooled.detach() - side_by_side)

        return [functools.partial(step, batch) for batch in batches]

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._bags.split_embedding_weights()[-1][ids].numpy()


CONTENDERS = {"FBGEMM": Fbgemm}
