"""`torch.optim` on sparse gradients, on a GPU if there is one."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.workload import EPS, INITIAL_VALUE, LEARNING_RATE, Contender, Model

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
torch.sparse.check_sparse_tensor_invariants.disable()


def describe() -> str:
    return f"torch {torch.__version__} on {_DEVICE}"


class TorchOptim(Contender):
    threads = torch.get_num_threads()

    def __init__(self, model: Model) -> None:
        self._table = torch.full(
            (model.rows, model.width), INITIAL_VALUE, device=_DEVICE
        )
        make = _OPTIMIZERS[model.optimizer]
        self._optimizer = make([self._table], lr=LEARNING_RATE, eps=EPS)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        rows = torch.tensor(values[0], device=_DEVICE)

        def step(ids: torch.Tensor) -> None:
            self._table.grad = torch.sparse_coo_tensor(ids, rows, self._table.shape)
            self._optimizer.step()

        batches = torch.tensor(ids, dtype=torch.int64, device=_DEVICE)
        return [functools.partial(step, batch) for batch in batches]

    def wait(self) -> None:
        if _DEVICE == "cuda":
            torch.cuda.synchronize()

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._table[ids].cpu().numpy()


CONTENDERS = {"torch.optim": TorchOptim}
