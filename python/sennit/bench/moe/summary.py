"""Each of the experts' targets, over all its shapes and in one line."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.console import Console

from sennit.bench import gains
from sennit.bench.moe import peers
from sennit.bench.moe.cases import ROUTE, TITLES
from sennit.bench.report import SENNIT, Report, Result, Row

# Two further columns, so that a bound is compared as a peer is.
_FLOOR, _ROUTE_BOUND = "the floor", "3 µs"
_ROUTE_MICROSECONDS = 3


@dataclass(frozen=True)
class _Line:
    case: str
    tokens: range
    against: str
    theirs: Sequence[str]  # columns, of which the fastest counts at each shape
    target: str


def _titles(*names: str) -> list[str]:
    return [peers.PEERS[name].title for name in names]


def _block(case: str, *names: str) -> _Line:
    tokens = range(1, peers.MOST_BLOCK_TOKENS + 1)
    return _Line(case, tokens, "vLLM's whole block", _titles(*names), "mean 1.25x, least 1x")


_ALONE = "two products alone"
_HUMMING = _titles(peers.HUMMING, peers.HUMMING_ROWS, peers.HUMMING_BF16)
_LINES = (
    _Line("mxfp4-experts", range(8, sys.maxsize), _ALONE, _HUMMING, "mean 1x"),
    _Line("mxfp4-experts", range(8192, sys.maxsize), _ALONE, _HUMMING, "least 1.2x"),
    _Line(
        "fp8-experts", range(8, sys.maxsize), _ALONE, _titles(peers.DEEP_GEMM, peers.TRITON), "mean 0.909x"
    ),
    _Line("mxfp4-experts", range(64, 1025), _FLOOR, [_FLOOR], "least 0.870x"),
    _Line("fp8-experts", range(64, 1025), _FLOOR, [_FLOOR], "least 0.870x"),
    _block("mxfp4-experts", peers.VLLM_HUMMING),
    _block("mxfp4-width", peers.VLLM_HUMMING),
    _block("fp8-experts", peers.VLLM_FLASHINFER, peers.VLLM_TRITON),
    _block("fp8-width", peers.VLLM_TRITON),
    _Line(ROUTE, range(1, 65), _ROUTE_BOUND, [_ROUTE_BOUND], "least 1x"),
)


def show(reports: Sequence[Report], console: Console) -> None:
    gains.show("Summary", ("Sennit", "T", "against", "target"), _lines(reports), console)


def _lines(reports: Sequence[Report]) -> Iterator[list[str]]:
    for line in _LINES:
        found = (row for report in reports if report.title == TITLES[line.case] for row in report.rows)
        if rows := [_with_bounds(row) for row in found if row.shape["T"] in line.tokens]:
            cells = gains.cells(rows, SENNIT, line.theirs)
            yield [line.case, gains.batch_sizes(rows), line.against, line.target, *cells]


def _with_bounds(row: Row) -> Row:
    bounds = {_FLOOR: Result(row.floor_microseconds), _ROUTE_BOUND: Result(_ROUTE_MICROSECONDS)}
    return replace(row, results=row.results | bounds)
