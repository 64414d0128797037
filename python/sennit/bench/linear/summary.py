"""The comparisons that matter, each over all its shapes and in one line."""

import statistics
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from sennit.bench.linear import peers
from sennit.bench.linear.layouts import LAYOUTS, WITH_128, WITH_E8M0
from sennit.bench.linear.problem import MOST_WIDE_TOKENS
from sennit.bench.linear.vllm import SWAPPED_BELOW
from sennit.bench.report import SENNIT, Report, Row, shape_text

_FEW = range(1, SWAPPED_BELOW)
_SOME = range(SWAPPED_BELOW, MOST_WIDE_TOKENS + 1)
_WIDE = range(1, MOST_WIDE_TOKENS + 1)
_CAST = range(MOST_WIDE_TOKENS + 1, sys.maxsize)
_ANY = range(1, sys.maxsize)


@dataclass(frozen=True)
class _Line:
    layouts: Collection[str]
    tokens: range
    what: str
    against: str
    theirs: Sequence[str]  # columns, of which the fastest counts at each shape
    ours: str = SENNIT


def _titles(*names: str) -> list[str]:
    return [peers.PEERS[name].title for name in names]


_DENSE = ("fp32", "e8m0")
_ALONE = ("DeepGEMM's product alone", _titles(peers.DEEP_GEMM))
_VLLM = _titles(peers.VLLM_DEEP_GEMM, peers.VLLM_CUTLASS, peers.FLASHINFER)
_LINES = (
    _Line(_DENSE, _FEW, "128x128, cast included", *_ALONE),
    _Line(_DENSE, _FEW, "128x128, cast included", "vLLM's fastest cast and product", _VLLM),
    _Line(_DENSE, _SOME, "128x128, cast included", *_ALONE),
    _Line(_DENSE, _CAST, "128x128, from FP8", *_ALONE),
    _Line(["fp32"], _ANY, "e8m0 scales", "Sennit with fp32 scales", [SENNIT], ours=WITH_E8M0),
    _Line(["32x32"], _WIDE, "32x32, cast included", "Sennit with 128x128", [WITH_128]),
    _Line(["32x32"], _CAST, "32x32, from FP8", "PyTorch in bf16", _titles(peers.EAGER)),
    _Line(["32x32"], _CAST, "32x32, from FP8", "vLLM's kernel, Humming", _titles(peers.HUMMING)),
    _Line(["batched"], _ANY, "batched", "DeepGEMM's einsum alone", _titles(peers.DEEP_GEMM)),
)


def show(reports: Sequence[Report], console: Console) -> None:
    """A table for the reports of back-to-back calls, and one for those after a foreign kernel."""
    for after_foreign, how in ((False, "back to back"), (True, "after torch.neg")):
        if lines := list(_lines(reports, after_foreign)):
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for heading in ("Sennit", "M", "against", "geometric mean", "least", "at", "shapes", "without"):
                table.add_column(heading, overflow="fold")
            for cells in lines:
                table.add_row(*cells)
            console.print(f"Summary, {how}. A gain is the other's time over Sennit's.", soft_wrap=True)
            console.print(table)


def _lines(reports: Sequence[Report], after_foreign: bool) -> Iterator[list[str]]:
    for line in _LINES:
        titles = [LAYOUTS[name].title(after_foreign) for name in line.layouts]
        for report in reports:
            if report.title in titles and (rows := [r for r in report.rows if r.shape["M"] in line.tokens]):
                tokens = ",".join(map(str, sorted({row.shape["M"] for row in rows})))
                yield [line.what, tokens, line.against, *_figures(line, rows), "; ".join(_gaps(line, rows))]


def _figures(line: _Line, rows: Sequence[Row]) -> list[str]:
    gains = {}
    for row in rows:
        ours, theirs = row.time(line.ours), [time for name in line.theirs if (time := row.time(name))]
        if ours and theirs:
            gains[shape_text(row.shape)] = min(theirs) / ours
    shapes = f"{len(gains)} of {len(rows)}"
    if not gains:
        return ["", "", "", shapes]
    worst = min(gains, key=gains.__getitem__)
    return [f"{statistics.geometric_mean(gains.values()):.3f}x", f"{gains[worst]:.3f}x", worst, shapes]


def _gaps(line: _Line, rows: Sequence[Row]) -> Iterator[str]:
    for name in (line.ours, *line.theirs):
        absent = sum(name not in row.results for row in rows)
        failed = sum(row.time(name) is None for row in rows) - absent
        for count, state in ((absent, "absent"), (failed, "failed")):
            if count:
                yield f"{name}: {state}" + (f" at {count}" if count < len(rows) else "")
