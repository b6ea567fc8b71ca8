"""Bags in quantized tables on the CPU: PyTorch's operators, and FBGEMM's module."""

import functools
from collections.abc import Callable

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

from benchmarks import workload
from benchmarks.workload import BagReader, Model


def describe() -> str:
    return f"torch {torch.__version__} and FBGEMM {fbgemm_gpu.__version__}, quantized"


class Torch(BagReader):
    threads = torch.get_num_threads()

    def __init__(self, model: Model) -> None:
        self._bag = model.bag
        self._read = self.reader(torch.from_numpy(workload.table_for(model)), model)

    def reader(self, table: torch.Tensor, model: Model) -> Callable:
        """Returns a function of the ids, and of offsets that end with their count."""
        name = "embedding_bag_" + {8: "byte", 4: "4bit"}[model.bits]
        packed = getattr(torch.ops.quantized, f"{name}_prepack")(table)
        read = getattr(torch.ops.quantized, f"{name}_rowwise_offsets")
        return functools.partial(read, packed, include_last_offset=True)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        offsets = torch.arange(0, ids.shape[2] + 1, self._bag, dtype=torch.int32)
        batches = torch.tensor(ids[:, 0])
        return [functools.partial(self._read, batch, offsets) for batch in batches]


class Fbgemm(Torch):
    threads = 1  # it shares out tables, not bags

    def reader(self, table: torch.Tensor, model: Model) -> Callable:
        kind = {8: SparseType.INT8, 4: SparseType.INT4}[model.bits]
        module = IntNBitTableBatchedEmbeddingBagsCodegen(
            [("table", model.rows, model.width, kind, EmbeddingLocation.HOST)],
            device="cpu",
            output_dtype=SparseType.FP32,
        )
        module.initialize_weights()
        pack = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf
        packed = pack(table, model.bits)
        # Each packed row ends with its scale and offset, of two bytes each.
        module.assign_embedding_weights([(packed[:, :-4], packed[:, -4:])])
        return module


CONTENDERS = {"torch quantized": Torch, "FBGEMM quantized": Fbgemm}
