"""Draws where each step's time goes, with a bar for each engine."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sennit.bench.engine import trace
from sennit.bench.engine.results import Results
from sennit.bench.plot import SETTINGS

_COLOURS = ("#d1321f", "#8e5ea2", "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#8c6d31", "#999999", "#dddddd")


def draw(results: Results, path: Path) -> None:
    count = len(results.timed[0].steps)
    with matplotlib.rc_context(SETTINGS):
        figure = Figure(figsize=(7.5, count * (0.65 + 0.27 * len(results.timed)) + 1.2), layout="constrained")
        figure.suptitle(f"{results.title}\n{results.machine}", fontsize=9.5)
        for place in range(count):
            panel = figure.add_subplot(count, 1, place + 1)
            _fill(panel, results, place)
        panel.set_xlabel("milliseconds")
        figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(path, dpi=120)


def _fill(panel: Axes, results: Results, place: int) -> None:
    steps, stock = [run.steps[place] for run in results.timed], results.fastest_stock(place)
    names, spent = [str(run.setup) for run in results.timed], [step.milliseconds() for step in steps]
    ends = [0.0] * len(steps)
    for category, colour in zip(trace.CATEGORIES, _COLOURS, strict=True):
        widths = [each[category] for each in spent]
        panel.barh(names, widths, left=ends, color=colour, label=category, edgecolor="white", linewidth=0.5)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    for row, (step, end) in enumerate(zip(steps, ends, strict=True)):
        gain = f", {stock.microseconds / step.microseconds:.2f}\N{MULTIPLICATION SIGN}" if stock else ""
        text = f"{end:.2f} ms{'' if step is stock else gain}"
        panel.annotate(text, (end, row), (4, 0), textcoords="offset points", va="center")
    measure = "the graph's critical path" if steps[0].kind == "decode" else "its kernels' time"
    panel.set_title(f"{steps[0]}: {measure}", loc="left")
    panel.set(xlim=(0, 1.22 * max(ends)), axisbelow=True)
    panel.invert_yaxis()
    panel.grid(axis="y", visible=False)
