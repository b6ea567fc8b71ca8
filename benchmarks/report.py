"""Results as Markdown, and as a plot."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchmarks.race import Timing


@dataclasses.dataclass
class Table:
    """Rows of cells by column name. A cell is a `Timing`, a ratio or text."""

    title: str
    rows: list[dict] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def column(self, name: str) -> list:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def summarize(self, name: str, rows: Sequence[dict], prefix: str = "") -> None:
        """Notes the range of a column of ratios in some of the rows."""
        if ratios := Table("", list(rows)).column(name):
            self.notes.append(
                f"{prefix}{name} {min(ratios):.2f} to {max(ratios):.2f}, geometric "
                f"mean {np.exp(np.mean(np.log(ratios))):.2f}"
            )

    def __str__(self) -> str:
        names = list(filter(self.column, dict.fromkeys(itertools.chain(*self.rows))))
        cells = [[_text(row.get(name)) for name in names] for row in self.rows]
        lines = map(_line, [names, ["---"] * len(names), *cells])
        notes = "".join(f"\n- {note}" for note in self.notes)
        return "\n".join([f"### {self.title}\n", *lines, notes])


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(cell: object) -> str:
    if isinstance(cell, Timing):
        ms = np.format_float_positional(
            1e3 * cell.median, 3, fractional=False, trim="-"
        )
        return f"{ms} ±{cell.spread:.0%}"
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)


def ratio(timing: Timing | None, base: Timing | None) -> float | None:
    return timing.median / base.median if timing and base else None


def plot_grid(grid: Table, colors: Mapping[str, str], path: str) -> None:
    """Each contender's time over that of the first, in every cell."""
    from matplotlib import pyplot

    ours = next(iter(colors))
    optimizers = list(dict.fromkeys(grid.column("optimizer")))
    figure, panels = pyplot.subplots(
        1,
        len(optimizers),
        figsize=(11, 4.2),
        sharex=True,
        sharey=True,
        layout="constrained",
    )
    marks = {}
    for panel, optimizer in zip(panels, optimizers, strict=True):
        rows = [row for row in grid.rows if row["optimizer"] == optimizer]
        labels = [f"width {r['width']}, {r['ids']:,} {r['kind']}" for r in rows]
        marks[ours] = panel.axvline(1, color=colors[ours])
        for name, color in list(colors.items())[1:]:
            if all(ratios := [ratio(row.get(name), row[ours]) for row in rows]):
                marks[name] = panel.scatter(ratios, labels, color=color, zorder=2)
        panel.set(title=optimizer, xscale="log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Time of an update, as a multiple of that of {ours}")
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=len(marks))
    figure.savefig(path, dpi=100)
