"""The benchmark's reports: DeepSeek-V4-Flash's experts on one rank of eight, and its router."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sennit.bench.moe.problem import ALL_EXPERTS, Format, Problem

_RANKS = 8

# Each is (H, W).
_SIZES, _CPU_SIZES = (4096, 2048), (128, 1024)
_TOKENS, _CPU_TOKENS = (1, 8, 64, 256, 1024, 8192), (1, 8, 64)
_PREFILL_TOKENS = 32768


@dataclass(frozen=True)
class Case:
    format: Format
    splits_experts: bool

    @property
    def title(self) -> str:
        return f"Experts, {self.format.upper()} by {'experts' if self.splits_experts else 'width'}"

    def problems(self, device: torch.device, tokens: Sequence[int] | None) -> list[Problem]:
        gpu = device.type == "cuda"
        hidden, width = _SIZES if gpu else _CPU_SIZES
        if self.splits_experts:
            experts, usual = ALL_EXPERTS // _RANKS, [*_TOKENS, _PREFILL_TOKENS]
        else:
            experts, width, usual = ALL_EXPERTS, width // _RANKS, [*_TOKENS]
        counts = tokens or (usual if gpu else _CPU_TOKENS)
        return [Problem(self.format, count, experts, hidden, width) for count in counts]


CASES = {
    "mxfp4-experts": Case("mxfp4", splits_experts=True),
    "mxfp4-width": Case("mxfp4", splits_experts=False),
    "fp8-experts": Case("fp8", splits_experts=True),
    "fp8-width": Case("fp8", splits_experts=False),
}
ROUTE, ROUTE_TOKENS = "route", (1, 16, 64)
TITLES = {name: case.title for name, case in CASES.items()} | {ROUTE: "Experts, routing"}
