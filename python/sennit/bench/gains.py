"""A summary's table, of which each line is one comparison over many shapes."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from sennit.bench.report import Row, shape_text


def show(title: str, headings: Sequence[str], lines: Iterable[Sequence[str]], console: Console) -> None:
    """Each line has a cell for each of `headings`, and then its `cells`. With no lines it prints nothing."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in (*headings, "geometric mean", "least", "at", "shapes", "without"):
        table.add_column(heading, overflow="fold")
    for line in lines:
        table.add_row(*line)
    if table.row_count:
        console.print(f"{title}. A gain is the other's time over Sennit's.", soft_wrap=True)
        console.print(table)


def batch_sizes(rows: Sequence[Row]) -> str:
    return ",".join(map(str, sorted({next(iter(row.shape.values())) for row in rows})))


def cells(rows: Sequence[Row], ours: str, theirs: Sequence[str]) -> list[str]:
    """The gain of one column on the fastest of the others at each shape, and which of them are missing."""
    return [*_figures(rows, ours, theirs), "; ".join(_gaps(rows, (ours, *theirs)))]


def _figures(rows: Sequence[Row], ours: str, theirs: Sequence[str]) -> list[str]:
    gains = {}
    for row in rows:
        own, others = row.time(ours), [time for name in theirs if (time := row.time(name))]
        if own and others:
            gains[shape_text(row.shape)] = min(others) / own
    shapes = f"{len(gains)} of {len(rows)}"
    if not gains:
        return ["", "", "", shapes]
    worst = min(gains, key=gains.__getitem__)
    return [f"{statistics.geometric_mean(gains.values()):.3f}x", f"{gains[worst]:.3f}x", worst, shapes]


def _gaps(rows: Sequence[Row], names: Sequence[str]) -> Iterator[str]:
    for name in names:
        absent = sum(name not in row.results for row in rows)
        failed = sum(row.time(name) is None for row in rows) - absent
        for count, state in ((absent, "absent"), (failed, "failed")):
            if count:
                yield f"{name}: {state}" + (f" at {count}" if count < len(rows) else "")
