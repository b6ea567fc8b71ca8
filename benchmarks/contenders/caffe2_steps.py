"""Caffe2's operators. They step once per repeat of an id, on one thread."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from caffe2.python import core, workspace

from benchmarks.workload import (
    EPS,
    INITIAL_VALUE,
    LEARNING_RATE,
    MOMENTUM,
    STEPS_IN_A_PROGRAM,
    Contender,
    Model,
)

# The operator, and for each of its state arrays whether it is per row.
_OPERATORS = {
    "rowwise_adagrad": ("RowWiseSparseAdagrad", [True]),
    "adagrad": ("SparseAdagrad", [False]),
    "adam": ("SparseAdam", [False, False]),
    "rowwise_adam": ("RowWiseSparseAdam", [False, True]),
    "momentum": ("SparseMomentumSGDUpdate", [False]),
}


def describe() -> str:
    return f"Caffe2 from torch {torch.__version__}"


class Caffe2(Contender):
    threads = 1
    sums_repeats = False
    _names = itertools.count()

    def __init__(self, model: Model) -> None:
        self._model, self._name, self._steps = model, f"w{next(self._names)}", 0
        workspace.SwitchWorkspace(self._name, True)
        self._operator, per_row = _OPERATORS[model.optimizer]
        self._state = [f"state{i}" for i in range(len(per_row))]
        shape = model.rows, model.width
        workspace.FeedBlob("table", np.full(shape, INITIAL_VALUE, np.float32))
        for i, name in enumerate(self._state):
            workspace.FeedBlob(name, np.zeros(shape[: 2 - per_row[i]], np.float32))
        # Only momentum SGD subtracts its step.
        sign = 1 if model.optimizer == "momentum" else -1
        workspace.FeedBlob("rate", np.array([sign * LEARNING_RATE], np.float32))

    def __del__(self) -> None:
        workspace.SwitchWorkspace(self._name)
        workspace.ResetWorkspace()

    def _add_step(self, net: core.Net, ids: str, count: str) -> None:
        held, operator = ["table", *self._state], getattr(net, self._operator)
        if self._model.optimizer == "momentum":
            inputs = ["values", *self._state, "rate", "table", ids]
            operator(inputs, ["step", *self._state, "table"], momentum=MOMENTUM)
        else:
            extra = [count] if "adam" in self._model.optimizer else []
            operator([*held, ids, "values", "rate", *extra], held, epsilon=EPS)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        workspace.SwitchWorkspace(self._name)
        workspace.FeedBlob("values", values[0])
        steps: list[Callable] = []
        for call, batches in enumerate(self.by_call(ids)):
            net = core.Net("step")
            name = net.Proto().name = f"step{call}"
            for i, batch in enumerate(batches, call * self.steps_per_call):
                workspace.FeedBlob(f"ids{i}", batch[0])
                workspace.FeedBlob(f"count{i}", np.array([self._steps + i], np.int64))
                self._add_step(net, f"ids{i}", f"count{i}")
            workspace.CreateNet(net, overwrite=True)
            steps.append(functools.partial(workspace.C.run_net, name, 1, False))
        self._steps += len(ids)
        return steps

    def read(self, ids: np.ndarray) -> np.ndarray:
        workspace.FeedBlob("read", ids)
        workspace.RunOperatorOnce(
            core.CreateOperator("Gather", ["table", "read"], "rows")
        )
        return workspace.FetchBlob("rows")


class InANet(Caffe2):
    steps_per_call = STEPS_IN_A_PROGRAM


CONTENDERS = {"Caffe2": Caffe2, "Caffe2 in a program": InANet}
