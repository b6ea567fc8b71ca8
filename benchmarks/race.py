"""Timing several contenders in alternating rounds."""

import contextlib
import dataclasses
import pathlib
import tempfile
import time
from collections.abc import Collection, Sequence

import numpy as np

from benchmarks import peers, workload
from benchmarks.workload import Model

MODULES = {
    "Caffe2": "caffe2_steps",
    "Caffe2 in a program": "caffe2_steps",
    "FBGEMM": "fbgemm_steps",
    "torch.optim": "torch_steps",
    "torch AdamW": "torch_steps",
    "torch SparseAdam": "torch_steps",
    "TorchRec": "torchrec_keys",
    "TorchRec's lookup": "torchrec_keys",
    "floor": "floor",
    "quantized": "jax_serving",
    "float32": "jax_serving",
    "torch quantized": "torch_serving",
    "FBGEMM quantized": "torch_serving",
}
_ONLY_ON_CPU = "Caffe2", "FBGEMM", "TorchRec", "torch quantized", "XLA back end"
_SECONDS_PER_TURN = 0.04
_IDS_PER_TURN = 2**20
_MAX_STEPS = 200
# Long enough for the last contender's threads to stop spinning.
_PAUSE = 0.02


@dataclasses.dataclass(frozen=True)
class Entry:
    contender: str
    model: Model
    num_ids: int  # for each table
    kind: str = "uniform"


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per step in each round."""

    rounds: np.ndarray

    @property
    def median(self) -> float:
        return float(np.median(self.rounds))

    @property
    def spread(self) -> float:
        """Half the interquartile range, relative to the median."""
        low, high = np.percentile(self.rounds, [25, 75])
        return float((high - low) / 2 / self.median)


class Track:
    """The workers, which start when first needed."""

    def __init__(self, rounds: int, skipped: Collection[str] = ()) -> None:
        self._rounds, self._skipped = rounds, skipped
        self._rng = np.random.default_rng(0)
        self.workers: dict[str, peers.Worker] = {}
        self.missing: dict[str, str] = {}
        self.threads: dict[str, int] = {}
        self._jax = self.workers["jax_steps"] = peers.Worker("jax_steps")
        self.on_cpu = " on cpu," in self._jax.description
        self.is_native = "native back end" in self._jax.description
        self.floor = "floor" if self.on_cpu else "bandwidth floor"

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def _worker(self, contender: str) -> peers.Worker | None:
        module = MODULES.get(contender, "jax_steps")
        if contender.startswith(tuple(self._skipped)):
            self.missing[contender] = "it was skipped"
        elif contender.startswith(_ONLY_ON_CPU) and not self.on_cpu:
            self.missing[contender] = "it is only compared on the CPU"
        if contender not in self.missing and module not in self.workers:
            try:
                self.workers[module] = peers.Worker(module)
            except peers.UnavailableError as reason:
                self.missing[contender] = str(reason)
        return None if contender in self.missing else self.workers[module]

    def race(self, entries: Sequence[Entry]) -> dict[Entry, Timing]:
        """Times `entries`, less those whose contender is missing."""
        built: dict[tuple[str, Model], tuple[peers.Worker, int]] = {}
        expected: dict[Model, list] = {}
        for name, model in dict.fromkeys((e.contender, e.model) for e in entries):
            if worker := self._worker(name):
                reply = worker.call("build", name, dataclasses.asdict(model))
                built[name, model] = worker, reply["handle"]
                self.threads[name] = reply["threads"]
                changes = worker.call("check", reply["handle"])
                check_agreement(name, changes, expected.setdefault(model, changes))

        present = [e for e in entries if (e.contender, e.model) in built]
        seconds: dict[Entry, list[float]] = {entry: [] for entry in present}
        with tempfile.TemporaryDirectory() as folder:
            # The first round compiles, and shows how many steps fill a turn.
            for _ in range(1 + self._rounds):
                files: dict[tuple, str] = {}
                for i in self._rng.permutation(len(present)):
                    entry = present[i]
                    worker, handle = built[entry.contender, entry.model]
                    ids_file = self._fresh_ids(entry, files, pathlib.Path(folder))
                    last = seconds[entry][-1] if seconds[entry] else np.inf
                    steps = max(int(_SECONDS_PER_TURN / last), 1)
                    time.sleep(_PAUSE)
                    seconds[entry].append(worker.call("time", handle, ids_file, steps))
        for worker in self.workers.values():
            worker.call("clear")
        return {entry: Timing(np.array(x[1:])) for entry, x in seconds.items()}

    def compile(self, entry: Entry) -> tuple[float, int]:
        """The seconds it takes to trace and compile a step, and its scratch bytes."""
        model = dataclasses.asdict(entry.model)
        return self._jax.call("compile", entry.contender, model, entry.num_ids)

    def compile_rule(self, model: Model) -> Timing:
        return Timing(
            np.array([self._jax.call("compile_rule", dataclasses.asdict(model))])
        )

    def compare_transformers(self, kind: str) -> dict[str, float]:
        """One process takes the turns, since it also has to time their compiling."""
        return self._jax.call("compare_transformers", kind, self._rounds)

    def on_many_devices(
        self, compare: str, cases: Sequence[int]
    ) -> list[dict[str, float]]:
        """This has a process of its own, in which JAX has many CPU devices."""
        with contextlib.closing(peers.Worker("scaling")) as worker:
            return [worker.call("compare", compare, self._rounds, x) for x in cases]

    def _fresh_ids(self, entry: Entry, files: dict, folder: pathlib.Path) -> str:
        """A file of new ids for each step, which all contenders of a round share."""
        per_step = entry.model.tables, entry.num_ids
        key = entry.kind, entry.model.rows, per_step
        if key not in files:
            steps = np.clip(_IDS_PER_TURN // np.prod(per_step), 4, _MAX_STEPS)
            files[key] = str(folder / f"{len(files)}.npy")
            shape = (steps + 1, *per_step)
            np.save(files[key], workload.draw_ids(self._rng, *key[:2], shape))
        return files[key]


def check_agreement(name: str, changes: list, expected: list) -> None:
    """Raises unless a contender moved its rows as the first one did."""
    for found, wanted in zip(changes, expected, strict=False):
        size = np.abs(wanted).max()
        if not np.abs(np.subtract(found, wanted)).max() < 1e-3 * size:
            raise AssertionError(f"{name} does not compute what the others do.")
