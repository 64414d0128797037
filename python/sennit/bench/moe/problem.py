"""One rank's experts as the benchmark poses them: their data and their cost."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench import timer
from sennit.bench.fp8.problem import dequantize

# DeepSeek-V4-Flash's.
ALL_EXPERTS, TOP_K, SWIGLU_LIMIT = 256, 6, 10.0

BLOCK = 128  # the side of an FP8 weight's blocks, and the length of an activation's
_MXFP4_BLOCK = 32
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the next eight codes are their negatives

Format = Literal["mxfp4", "fp8"]


class Products(NamedTuple):
    """The answer of a peer that runs the two products alone."""

    outputs: Sequence[Tensor]
    places: Tensor | None = None  # of the sorted rows, where the outputs have padding between them


Call = Callable[[int], Tensor | Products]  # with the routing of this index
Settings = Mapping[str | None, Call]  # the fastest counts


class Weight(NamedTuple):
    """As a checkpoint holds it."""

    data: Tensor
    scale: Tensor

    def wide(self, expert: int) -> Tensor:
        """One expert's, in float64."""
        data, scale = self.data[expert], self.scale[expert].float()
        if data.dtype != torch.uint8:
            return dequantize(data, scale, (BLOCK, BLOCK))
        values = scale.new_tensor([*_E2M1, *(-value for value in _E2M1)])
        codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
        return dequantize(values[codes.int()], scale, (1, _MXFP4_BLOCK))


class Rows(NamedTuple):
    """A product's input. A power of two for each row gives the same values in every peer's recipe."""

    q: Tensor
    scale: Tensor

    def block_scales(self) -> Tensor:
        return self.scale.repeat(1, self.q.shape[1] // BLOCK)

    def wide(self) -> Tensor:
        """bf16 holds them exactly."""
        return self.q.bfloat16() * self.scale.bfloat16()


@dataclass(frozen=True)
class Problem:
    format: Format
    tokens: int
    experts: int  # the first of all, which this rank holds
    hidden: int
    width: int

    @property
    def splits_experts(self) -> bool:
        return self.experts < ALL_EXPERTS


class Data:
    """All candidates read one set of weights, which is far larger than L2.

    Where few experts are live, calls rotate over routings that reach different ones. The first is checked.
    """

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        generator = torch.Generator(device).manual_seed(0)
        shapes = (2 * problem.width, problem.hidden), (problem.hidden, problem.width)
        self.weights = [_weight(problem, *shape, generator) for shape in shapes]
        x = torch.randn(problem.tokens, problem.hidden, device=device, generator=generator)
        self.x = (4 * x).bfloat16()  # so that the limit clamps some values

        routing = torch.Generator().manual_seed(0)  # the same on any device and in either format
        shares, ids = torch.rand(problem.tokens, ALL_EXPERTS, generator=routing).topk(TOP_K)
        ids = (ids - ids[0, 0]) % ALL_EXPERTS  # so that even one token reaches this rank
        here = ids[ids < problem.experts]
        self.shares = (shares / shares.sum(-1, keepdim=True)).to(device)
        self.live: list[int] = here.unique().tolist()
        self.row_count = len(here)
        count = timer.copies_needed(self.bytes_read, device)
        self.ids = [self._relabelled(ids, turn).to(device, torch.int32) for turn in range(count)]

    @property
    def bytes_read(self) -> int:
        """The live experts' weights and scales."""
        return len(self.live) * sum(tensor[0].nbytes for weight in self.weights for tensor in weight)

    @property
    def operations(self) -> int:
        return 2 * self.row_count * 3 * self.problem.hidden * self.problem.width

    def sorted_experts(self, turn: int) -> Tensor:
        """The expert of each sorted row."""
        ids = self.ids[turn]
        return ids[ids < self.problem.experts].sort().values

    def counts(self, turn: int) -> Tensor:
        return self.sorted_experts(turn).bincount(minlength=self.problem.experts)

    @functools.cached_property
    def rows(self) -> list[Rows]:
        """For each product alone."""
        generator = torch.Generator(self.device).manual_seed(1)

        def random(columns: int) -> Rows:
            exponents = torch.randint(-7, -4, (self.row_count, 1), device=self.device, generator=generator)
            return Rows(_e4m3((self.row_count, columns), generator), exponents.float().exp2())

        return [random(self.problem.hidden), random(self.problem.width)]

    def _relabelled(self, ids: Tensor, turn: int) -> Tensor:
        """Each turn gives the live experts' rows to as many others, which the last turns did not read."""
        order = torch.tensor([*self.live, *sorted(set(range(self.problem.experts)) - set(self.live))])
        labels = torch.arange(ALL_EXPERTS)
        labels[order] = order.roll(-turn * len(self.live))
        return labels[ids]


def _weight(problem: Problem, n: int, k: int, generator: torch.Generator) -> Weight:
    """It keeps the size of what it multiplies. Its exponents are close, so that no peer rounds them."""
    device = generator.device

    def scale(rows: int, columns: int, size: float) -> Tensor:
        exponents = 3 * torch.rand(problem.experts, rows, columns, device=device, generator=generator) - 2
        return exponents.exp2().div(size * k**0.5)

    if problem.format == "fp8":
        data = torch.stack([_e4m3((n, k), generator) for _ in range(problem.experts)])
        return Weight(data, scale(n // BLOCK, k // BLOCK, 64))
    shape = (problem.experts, n, k // 2)
    data = torch.randint(256, shape, dtype=torch.uint8, device=device, generator=generator)
    return Weight(data, scale(n, k // _MXFP4_BLOCK, 3).to(torch.float8_e8m0fnu))


def _e4m3(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, device=generator.device, generator=generator)
    return values.mul_(64).clamp_(-240, 240).to(fp8.e4m3(generator.device))
