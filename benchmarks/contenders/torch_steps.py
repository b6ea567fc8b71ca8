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
        return self._table.detach()[ids].cpu().numpy()


class Example(TorchOptim):
    """The README's example, with the same results."""

    is_sparse = False

    def __init__(self, model: Model) -> None:
        embed = torch.nn.Embedding(model.rows, model.width, sparse=self.is_sparse)
        head = torch.nn.Linear(model.width, 1)
        self._model = torch.nn.Sequential(embed, head).to(_DEVICE)
        for array, value in (
            (embed.weight, INITIAL_VALUE),
            (head.weight, INITIAL_VALUE),
            (head.bias, 0),
        ):
            torch.nn.init.constant_(array, value)
        self._table, how = embed.weight, dict(lr=LEARNING_RATE, eps=EPS)
        dense = (head if self.is_sparse else self._model).parameters()
        self._optimizers = [
            torch.optim.AdamW(dense, **how, weight_decay=1e-4, fused=True)
        ]
        if self.is_sparse:
            self._optimizers.append(torch.optim.SparseAdam([embed.weight], **how))

    def _clip(self) -> None:
        """Clips by the global norm. Torch's own function takes no sparse gradient."""
        if self.is_sparse:
            self._table.grad = self._table.grad.coalesce()
        grads = [x.grad for x in self._model.parameters()]
        grads = [x.values() if x.is_sparse else x for x in grads]
        if (norm := torch.nn.utils.get_total_norm(grads)) > 1:
            for grad in grads:
                grad /= norm

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        targets = torch.tensor(values[0, :, :1], device=_DEVICE)

        def step(ids: torch.Tensor) -> None:
            self._model.zero_grad()
            ((self._model(ids[0]) - targets) ** 2).mean().backward()
            self._clip()
            for optimizer in self._optimizers:
                optimizer.step()

        batches = torch.tensor(ids, dtype=torch.int64, device=_DEVICE)
        return [functools.partial(step, batch) for batch in batches]


class LazyExample(Example):
    """The same with `SparseAdam` on the table: it has no decay, and skips rows."""

    is_sparse = True


CONTENDERS = {
    "torch.optim": TorchOptim,
    "torch AdamW": Example,
    "torch SparseAdam": LazyExample,
}
