"""Runs the contenders of one module, for requests that arrive as lines of JSON."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import time

import numpy as np

from benchmarks import workload
from benchmarks.workload import BagReader, Contender, Model

_CHECKED_IDS = 240


class Server:
    def __init__(self, module: str) -> None:
        self._module = importlib.import_module(f"benchmarks.contenders.{module}")
        self._built: list[tuple[Contender, Model]] = []

    def describe(self) -> str:
        return self._module.describe()

    def build(self, name: str, model: dict) -> dict:
        contender = self._module.CONTENDERS[name](Model(**model))
        self._built.append((contender, Model(**model)))
        return {"handle": len(self._built) - 1, "threads": contender.threads}

    def compile(self, name: str, model: dict, num_ids: int) -> tuple[float, int]:
        return self._module.compile_step(name, Model(**model), num_ids)

    def compile_rule(self, model: dict) -> float:
        return self._module.compile_rule(Model(**model))

    def compare_transformers(self, kind: str, rounds: int) -> dict[str, float]:
        return importlib.import_module("benchmarks.contenders.transformer").compare(
            kind, rounds
        )

    def compare(self, name: str, *arguments: object) -> dict[str, float]:
        return getattr(self._module, name)(*arguments)

    def clear(self) -> None:
        self._built.clear()
        gc.collect()

    def check(self, handle: int) -> list:
        """The change in some rows after two steps, and after a third with repeats.

        For a contender that only reads, it is the sums of some bags.
        """
        contender, model = self._built[handle]
        if not (contender.is_optimizer or isinstance(contender, BagReader)):
            return []
        distinct = np.random.default_rng(0).choice(model.rows, _CHECKED_IDS, False)
        if isinstance(contender, BagReader):
            (read,) = contender.prepare(distinct.astype(np.int32)[None, None], distinct)
            return [np.asarray(read()).tolist()]
        changes = []
        for ids in distinct, distinct[::-1], np.tile(distinct, 2):
            batch = np.tile(ids.astype(np.int32), (1, model.tables, 1))
            contender.prepare(batch, workload.values_for(model, ids.size))[0]()
            changes.append((contender.read(distinct) - workload.INITIAL_VALUE).tolist())
        return changes[1:] if contender.sums_repeats else changes[1:2]

    def time(self, handle: int, ids_file: str, steps: int) -> float:
        """Seconds per step. The first call is not timed."""
        contender, model = self._built[handle]
        ids, size = np.load(ids_file, mmap_mode="r"), contender.steps_per_call
        calls = min(max(steps // size, 1) + 1, len(ids) // size)
        ids = np.array(ids[: calls * size])
        first, *rest = contender.prepare(ids, workload.values_for(model, ids.shape[2]))
        first()
        contender.wait()
        start = time.perf_counter()
        for step in rest:
            step()
        contender.wait()
        return (time.perf_counter() - start) / (len(rest) * size)


def main() -> None:
    # Libraries print to standard output, so the replies get a copy of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server(sys.argv[1])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
