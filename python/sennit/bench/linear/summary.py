"""The comparisons that matter, each over all its shapes and in one line."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console

from sennit.bench import gains
from sennit.bench.linear import peers
from sennit.bench.linear.layouts import LAYOUTS, WITH_128, WITH_E8M0
from sennit.bench.linear.problem import MOST_WIDE_TOKENS
from sennit.bench.linear.vllm import SWAPPED_BELOW
from sennit.bench.report import SENNIT, Report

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
        gains.show(f"Summary, {how}", ("Sennit", "M", "against"), _lines(reports, after_foreign), console)


def _lines(reports: Sequence[Report], after_foreign: bool) -> Iterator[list[str]]:
    for line in _LINES:
        titles = [LAYOUTS[name].title(after_foreign) for name in line.layouts]
        for report in reports:
            if report.title in titles and (rows := [r for r in report.rows if r.shape["M"] in line.tokens]):
                cells = gains.cells(rows, line.ours, line.theirs)
                yield [line.what, gains.batch_sizes(rows), line.against, *cells]
