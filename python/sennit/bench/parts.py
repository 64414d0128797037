"""Runs a suite that makes several reports. They share one JSON file, one plot and one summary."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich.console import Console

from sennit.bench import report
from sennit.bench.machine import Machine
from sennit.bench.report import Report, Row


def run(
    args: argparse.Namespace,
    here: Machine,
    titles: Mapping[str, str],
    rows: Iterable[tuple[str, Row]],
    summarize: Callable[[Sequence[Report], Console], None],
    start: float,
) -> int:
    """`rows` measures as it goes, and names each row's part. Progress counts seconds from `start`."""
    reports: dict[str, Report] = {}
    try:
        for name, row in rows:
            reports.setdefault(name, Report(titles[name], here)).rows.append(row)
            print(f"{time.monotonic() - start:3.0f} s, {name} {_text(row)}", file=sys.stderr)
            if args.json:  # after each shape, so that a run cut short keeps what it has measured
                report.write_parts(reports, args.json)
    finally:
        console = report.console()
        for results in reports.values():
            report.show(results, console)
            console.print()
        summarize(list(reports.values()), console)
    if args.plot:
        from sennit.bench.plot import draw  # Matplotlib is optional

        draw(list(reports.values()), args.plot)
    return 0 if all(results.succeeded for results in reports.values()) else 1


def _text(row: Row) -> str:
    times = (
        f"{name} failed ({result.failure})" if result.failure else f"{name} {result.microseconds:.2f}"
        for name, result in row.results.items()
    )
    return f"{report.shape_text(row.shape)}: {', '.join(times)}"
