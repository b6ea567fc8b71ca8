"""Installs the peers, runs the comparisons and prints them as Markdown.

python -m benchmarks [--suites=grid,steps] [--skip=Caffe2] [--plot=grid.png]
"""

import contextlib
from collections.abc import Sequence

from absl import app, flags

from benchmarks import report
from benchmarks.race import Track
from benchmarks.suites import OURS, SUITES

_SUITES = flags.DEFINE_list("suites", list(SUITES), "The comparisons to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns for each contender.", lower_bound=1)
_SKIP = flags.DEFINE_list("skip", [], "Contenders to leave out.")
_PLOT = flags.DEFINE_string("plot", None, "Where to draw the grid, with matplotlib.")
flags.register_validator(
    _SUITES, lambda names: set(names) <= set(SUITES), f"choose from {', '.join(SUITES)}"
)

_COLORS = {
    OURS: "black",
    "floor": "silver",
    "Caffe2": "tab:blue",
    "FBGEMM": "tab:orange",
    "torch.optim": "tab:red",
    "XLA back end": "tab:green",
    "dense optax": "tab:purple",
}


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    with contextlib.closing(Track(_ROUNDS.value, _SKIP.value)) as track:
        for name in _SUITES.value:
            table = SUITES[name](track)
            print(table, end="\n\n", flush=True)
            if name == "grid" and _PLOT.value:
                report.plot_grid(table, _COLORS, _PLOT.value)
        print("Times are medians, ± half the interquartile range.\n")
        for worker in track.workers.values():
            print(f"- {worker.description}")
        print("- Threads:", ", ".join(f"{k} {v}" for k, v in track.threads.items()))
        print("- Caffe2 steps once for each repeat of an id; the others sum repeats.")
        for contender, reason in track.missing.items():
            print(f"- {contender} is missing: {reason}")


app.run(main)
