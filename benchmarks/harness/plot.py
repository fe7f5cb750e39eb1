"""Draws how far each row is from its target: `python -m benchmarks.harness.plot results.json plot.png`."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

_MET, _MISSED = "#1f77b4", "#d95f02"


def draw(results: dict[str, Any], path: Path) -> None:
    suites = {
        name: rows
        for name, suite in results["suites"].items()
        if (rows := [row for row in suite["rows"] if row["target"] is not None])
    }
    heights = [len(rows) + 1 for rows in suites.values()]
    figure = Figure((11, 1.2 + 0.21 * sum(heights) + 0.3 * len(suites)), layout="constrained")
    panels = figure.subplots(len(suites), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (name, rows) in zip(panels, suites.items(), strict=True):
        _panel(axes, name, rows)
    panels[-1].set_xlabel("Margin over the target: median and range of the rounds. Right of the line is met.")
    figure.suptitle(f"tensorops against its targets, on {results['machine']['Processor']}")
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, name: str, rows: list[dict[str, Any]]) -> None:
    for height, row in enumerate(rows):
        target, beats = row["target"], row["kind"] == "beats"
        note = row["verdict"]
        if margins := [ratio / target if beats else target / ratio for ratio in row["ratios"]]:
            colour = _MET if row["verdict"].startswith("met") else _MISSED
            axes.barh(height, median(margins) - 1, left=1, height=0.6, color=colour)
            axes.hlines(height, min(margins), max(margins), color="black", linewidth=0.8)
            note = f"{median(row['ratios']):.2f} ({'≥' if beats else '≤'} {target:g}), {row['other']}"
        axes.text(1.01, height, note, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
    axes.grid(axis="x", alpha=0.3)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
