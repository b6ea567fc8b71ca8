"""The work that every contender does. Caffe2 imports this too, on Python 3.9."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

LEARNING_RATE = 0.01
EPS = 1e-8
MOMENTUM = 0.9
INITIAL_VALUE = 0.25
STEPS_IN_A_PROGRAM = 16
# Multiplying by an odd number spreads ids over all 63 bits, and keeps them distinct.
_SPREAD, _MAX_KEY = 0x2545F4914F6CDD1D, 2**63 - 1


@dataclasses.dataclass(frozen=True)
class Model:
    """Tables and their optimizer.

    With `bag` 0 a step is an update from given gradients. Otherwise it looks up
    and sums bags of that many ids, takes half their squared distance from targets
    as its loss, and updates. `bag_kind` is "plain", "weighted" or "ragged"; ragged bags
    have that many ids on average.

    For the contenders that give rows to raw keys, `keys` is "known" or "new". For
    those that only read bags, `bits` is the size of an element of their table.
    """

    optimizer: str
    width: int = 64
    rows: int = 1_000_000
    dtype: str = "float32"
    tables: int = 1
    bag: int = 0
    bag_kind: str = "plain"
    keys: str = ""
    bits: int = 0


class Contender(abc.ABC):
    """One implementation. A subclass takes a `Model`, and builds its tables."""

    threads: int
    sums_repeats = True
    is_optimizer = True
    steps_per_call = 1

    @abc.abstractmethod
    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        """Returns a call for each `steps_per_call`. Only those and `wait` are timed.

        Args:
            ids: int32, of shape (steps, tables, ids).
            values: The gradients or targets, (tables, ids or bags, width).
        """

    def by_call(self, ids: np.ndarray) -> list[np.ndarray]:
        """The steps' ids, in groups of `steps_per_call`."""
        size = self.steps_per_call
        return [ids[start : start + size] for start in range(0, len(ids), size)]

    def wait(self) -> None:  # noqa: B027
        """Returns when all steps have finished."""

    def read(self, ids: np.ndarray) -> np.ndarray:
        """These rows of the last table."""
        raise NotImplementedError


class KeyMap(Contender):
    """Gives raw keys one of `model.rows` rows.

    Known keys fill 90% of the rows. New ones find all in use, so each evicts another.
    """

    is_optimizer = False

    def __init__(self, model: Model) -> None:
        self._is_new, self._unused = model.keys == "new", model.rows
        self._held = model.rows if self._is_new else model.rows * 9 // 10
        self.inserter(np.arange(self._held) * _SPREAD & _MAX_KEY)()

    @abc.abstractmethod
    def inserter(self, keys: np.ndarray) -> Callable:
        """A call that inserts these int64 keys."""

    def prepare(self, ids: np.ndarray, values: np.ndarray) -> list[Callable]:
        batches = ids[:, 0].astype(np.int64) % self._held
        if self._is_new:
            batches += self._unused + self._held * np.arange(len(ids))[:, None]
            self._unused += self._held * len(ids)
        return [self.inserter(x * _SPREAD & _MAX_KEY) for x in batches]


class BagReader(Contender):
    """Sums bags of `model.bag` ids in a quantized table. A call returns the sums."""

    is_optimizer = False


def table_for(model: Model) -> np.ndarray:
    """A float table that every library's format holds exactly, so their sums agree."""
    # Our largest code is 127, and the peers cut a row's range into 255 or 15 steps.
    rng, (least, most) = (
        np.random.default_rng(0),
        {8: (42, 127), 4: (-8, 7)}[model.bits],
    )
    codes = rng.integers(least, most, (model.rows, model.width), np.int8, endpoint=True)
    codes[:, :2] = least, most
    return codes * 2 ** rng.integers(-9, -5, (model.rows, 1)).astype(np.float32)


@functools.lru_cache(maxsize=4)
def values_for(model: Model, num_ids: int) -> np.ndarray:
    """Far from zero, where rules that place eps differently would disagree."""
    shape = (model.tables, num_ids // max(model.bag, 1), model.width)
    return np.random.default_rng(0).random(shape, np.float32) + np.float32(0.5)


@functools.lru_cache(maxsize=1)
def _zipf_tables(rows: int) -> tuple[np.ndarray, np.ndarray]:
    weights = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    return weights / weights[-1], np.random.default_rng(0).permutation(rows)


def draw_ids(
    rng: np.random.Generator, kind: str, rows: int, shape: tuple
) -> np.ndarray:
    if kind == "uniform":
        ids = rng.integers(0, rows, shape)
    elif kind == "zipf":
        cumulative, scattered = _zipf_tables(rows)
        ids = scattered[np.searchsorted(cumulative, rng.random(shape))]
    elif kind == "equal":
        ids = np.broadcast_to(rng.integers(0, rows, (*shape[:-1], 1)), shape)
    else:
        stride = int(kind.removeprefix("stride "))
        ids = rng.integers(0, rows // stride, shape) * stride
        ids += rng.integers(0, stride, (*shape[:-1], 1))
    return np.ascontiguousarray(ids, np.int32)
