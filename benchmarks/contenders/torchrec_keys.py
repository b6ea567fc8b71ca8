"""TorchRec's managed collisions. Its newer multi-probe hash cannot insert on a CPU."""

import importlib.metadata
from collections.abc import Callable

import numpy as np
import torch
import torchrec
from torchrec.modules import mc_modules

from benchmarks.workload import KeyMap, Model


def describe() -> str:
    return f"TorchRec {importlib.metadata.version('torchrec')} on cpu"


class ManagedCollision(KeyMap):
    """Gives new keys their rows in the same step, as a `Vocabulary` does."""

    threads = torch.get_num_threads()

    def __init__(self, model: Model) -> None:
        self._module = mc_modules.MCHManagedCollisionModule(
            model.rows,
            torch.device("cpu"),
            mc_modules.LRU_EvictionPolicy(),
            eviction_interval=1,
        )
        super().__init__(model)

    def inserter(self, keys: np.ndarray) -> Callable:
        lengths = torch.tensor([len(keys)])
        features = {"ids": torchrec.JaggedTensor(torch.tensor(keys), lengths=lengths)}
        return lambda: (self._module(features), self._module.evict())


class LookupOnly(ManagedCollision):
    """The least that a step costs, however long its interval of eviction."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._module.eval()


CONTENDERS = {"TorchRec": ManagedCollision, "TorchRec's lookup": LookupOnly}
