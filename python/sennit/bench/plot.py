"""Draws reports. Like them, it knows nothing of any one op."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from sennit.bench.report import SENNIT, Report, Row, shape_text

Styles = Mapping[str, Mapping[str, Any]]

_OURS = {"color": "#d1321f", "linewidth": 2.2, "marker": "o", "markersize": 4, "zorder": 3}
_FLOOR = {"color": "#777777", "linewidth": 1, "linestyle": "--"}
# They differ in shape too, for readers who cannot tell the colours apart.
_PEERS = tuple(
    {"color": colour, "marker": marker, "linewidth": 1.1, "markersize": 3.5}
    for colour, marker in zip(
        ("#0072b2", "#56b4e9", "#009e73", "#222222", "#e69f00", "#8e5ea2", "#cc79a7", "#8c6d31"),
        "sD^*vPXh",
        strict=True,
    )
)
SETTINGS: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.fonttype": "none",
}
_PANEL_INCHES = (3.3, 2.5)
_MOST_COLUMNS = 3
_LEAST_RATIO = 0.45  # for a few tokens the floor is far below anything that a launch can reach


def draw(reports: Sequence[Report], path: Path) -> None:
    """For each report and each value of its other dimensions, a panel along the batch dimension.

    A panel gives each peer's time over Sennit's, or with no peers Sennit's time. A lone one gets both.
    """
    peers = dict.fromkeys(peer for report in reports for peer in report.peers)
    styles = {SENNIT: _OURS, **dict(zip(peers, itertools.cycle(_PEERS)))}
    common, notes = _titles(reports)
    cells = [
        (_curve if rows[0].curve else _ratios if report.speedups() else _times, f"{note}{title}", rows)
        for report, note in zip(reports, notes, strict=True)
        for title, rows in _panels(report).items()
    ]
    if len(cells) == 1 and cells[0][0] is _ratios:
        cells.insert(0, (_times, *cells[0][1:]))
    columns = min(len(cells), _MOST_COLUMNS, max(2, len(_panels(reports[0]))))
    lines = -(-len(cells) // columns)
    with matplotlib.rc_context(SETTINGS):
        size = (max(6.6, _PANEL_INCHES[0] * columns), _PANEL_INCHES[1] * lines + 0.8)
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(f"{common}\n{reports[0].machine}", fontsize=9.5)
        legend: dict[str, Any] = {}
        for place, (fill, title, rows) in enumerate(cells, 1):
            panel = figure.add_subplot(lines, columns, place, title=title, xlabel=next(iter(rows[0].shape)))
            fill(panel, rows, styles)
            legend |= dict(zip(*reversed(panel.get_legend_handles_labels()), strict=True))
        figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 4 * columns - 3)
        )
        figure.savefig(path, dpi=120)


def _titles(reports: Sequence[Report]) -> tuple[str, list[str]]:
    """The phrases that all their titles have, and those that tell each apart."""
    phrases = [re.findall(r"[^,:]+[,:]? ?", report.title) for report in reports]
    common = [phrase for phrase in phrases[0] if all(phrase in others for others in phrases)]
    own = ("".join(phrase for phrase in title if phrase not in common).rstrip(", ") for title in phrases)
    return "".join(common).rstrip(", "), [f"{text}, " if text else "" for text in own]


def _panels(report: Report) -> dict[str, list[Row]]:
    batch, *others = report.rows[0].shape
    panels: dict[str, list[Row]] = {}
    for row in sorted(report.rows, key=lambda row: [row.shape[name] for name in (*others, batch)]):
        panels.setdefault(shape_text({name: row.shape[name] for name in others}), []).append(row)
    return panels


def _sizes(rows: Sequence[Row]) -> list[int]:
    return [next(iter(row.shape.values())) for row in rows]


def _line(panel: Axes, values: Iterable[float | None], name: str, style: Mapping[str, Any]) -> None:
    points = [(place, value) for place, value in enumerate(values) if value]
    if points:
        panel.plot(*zip(*points, strict=True), label=name, **style)


def _logarithmic(panel: Axes, label: str, sizes: Sequence[int] = ()) -> None:
    """`sizes` are evenly spaced, so that none crowds another."""
    panel.set(xscale="linear" if sizes else "log", yscale="log", ylabel=label)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.10g}"))
        axis.set_minor_locator(NullLocator())
    if sizes:
        panel.set_xticks(range(len(sizes)), map(str, sizes), fontsize=7.5)


def _times(panel: Axes, rows: Sequence[Row], styles: Styles) -> None:
    for name, style in styles.items():
        _line(panel, (row.time(name) for row in rows), name, style)
    _line(panel, (row.floor_microseconds for row in rows), "floor", _FLOOR)
    _logarithmic(panel, "µs a call", _sizes(rows))


def _ratios(panel: Axes, rows: Sequence[Row], styles: Styles) -> None:
    rows = [row for row in rows if row.time(SENNIT)]
    ours = [row.time(SENNIT) or 1.0 for row in rows]
    for name, style in styles.items():
        _line(panel, (row.speedup(name) for row in rows), name, style)
    _line(
        panel,
        (row.floor_microseconds / time for row, time in zip(rows, ours, strict=True)),
        "floor",
        _FLOOR,
    )
    for place, time in enumerate(ours):
        text = f"{time:.{1 if time < 100 else 0}f}"
        panel.annotate(
            text,
            (place, 1),
            (0, 4),
            textcoords="offset points",
            ha="center",
            fontsize=7,
            color=_OURS["color"],
        )
    _logarithmic(panel, "time over Sennit's (its µs in red)", _sizes(rows))
    highest = max((row.speedup(name) or 1 for row in rows for name in styles), default=1)
    panel.set_ylim(_LEAST_RATIO, max(1.5, 1.1 * highest))
    panel.yaxis.set_major_locator(LogLocator(2, (1, 1.5) if highest < 8 else (1,)))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}"))


def _curve(panel: Axes, rows: Sequence[Row], _: Styles) -> None:
    (row,) = rows
    panel.plot(range(1, len(row.curve) + 1), row.curve, label=SENNIT, color=_OURS["color"], linewidth=1)
    _logarithmic(panel, "µs a call")
    panel.yaxis.set_major_locator(LogLocator(10, (1, 2, 5)))
