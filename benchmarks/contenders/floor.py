"""The loop of `floor.cc`, built for this CPU, on aligned arrays in huge pages."""

import ctypes
import functools
import os
import pathlib
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np

from benchmarks.workload import Contender, Model

# For each state array, whether it is per row.
_STATE = {
    "rowwise_adagrad": [True],
    "adagrad": [False],
    "adam": [False, False],
    "rowwise_adam": [False, True],
    "momentum": [False],
}

with tempfile.TemporaryDirectory() as _folder:
    _flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o"]
    _source = pathlib.Path(__file__).with_suffix(".cc")
    subprocess.run(["c++", _source, *_flags, f"{_folder}/floor.so"], check=True)
    _touch_rows = ctypes.CDLL(f"{_folder}/floor.so").touch_rows
_touch_rows.argtypes = [
    *(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int),
    *(ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p),
]


def describe() -> str:
    return "floor: a bare loop in C++ with OpenMP"


def _aligned(size: int) -> np.ndarray:
    # NumPy asks Linux for huge pages by itself.
    array = np.ones(size + 16, np.float32)
    return array[-array.ctypes.data % 64 // 4 :][:size]


class Floor(Contender):
    threads = os.cpu_count() or 1
    is_optimizer = False

    def __init__(self, model: Model) -> None:
        per_row = [False, *_STATE[model.optimizer]]
        self._widths = np.array([1 if x else model.width for x in per_row], np.int64)
        self._arrays = [_aligned(model.rows * width) for width in self._widths]
        self._addresses = np.array([x.ctypes.data for x in self._arrays], np.uintp)

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        self._ids, self._values = ids, _aligned(values.size)
        arrays = (
            self._addresses.ctypes.data,
            self._widths.ctypes.data,
            len(self._arrays),
        )
        gradient = self._values.ctypes.data
        return [
            functools.partial(_touch_rows, *arrays, x.ctypes.data, x.size, gradient)
            for x in ids
        ]


CONTENDERS = {"floor": Floor}
