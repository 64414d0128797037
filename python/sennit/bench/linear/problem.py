"""An FP8 linear layer as the benchmark poses it: its data, its cost, and its answer in float64."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench.fp8.problem import dequantize

# The boundary before a layer casts a large batch, so only smaller ones come in bf16.
MOST_WIDE_TOKENS = 64

Call = Callable[[int], Tensor]  # the layer, on the copy of its data with this index


class Candidate(NamedTuple):
    activations: Sequence[Tensor]  # the copies of x that it reads, cast or not
    settings: Mapping[str | None, Call]  # the fastest counts


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    block: int  # the side of a weight's blocks
    scale_format: fp8.ScaleFormat
    batches: int | None = None

    @property
    def bytes_read(self) -> int:
        """With x in FP8, and without the scales."""
        return (self.batches or 1) * (self.m + self.n) * self.k

    @property
    def bytes_moved(self) -> int:
        """The least traffic. It leaves out the scales."""
        x_bytes = self.m * self.k * (2 if self.casts else 1)
        return (self.batches or 1) * (x_bytes + self.n * self.k + 2 * self.m * self.n)

    @property
    def operations(self) -> int:
        return (self.batches or 1) * 2 * self.m * self.n * self.k

    @property
    def casts(self) -> bool:
        return self.m <= MOST_WIDE_TOKENS

    def data(self, device: torch.device, copies: int) -> "Data":
        generator = torch.Generator(device).manual_seed(0)
        batch = (self.batches,) if self.batches else ()
        x = torch.randn(self.m, *batch, self.k, dtype=torch.bfloat16, device=device, generator=generator)
        weight = torch.randn(*batch, self.n, self.k, device=device, generator=generator)
        weight = weight.mul_(64).clamp_(-240, 240).to(fp8.e4m3(device))
        return Data(self, x, [weight.clone() for _ in range(copies)])


@dataclass(frozen=True)
class Data:
    """Candidates share the weight's copies. The rest is made, and copied, only for those that read it."""

    problem: Problem
    x: Tensor
    weights: Sequence[Tensor]

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """One for each weight. Unlike a clone, each keeps the gaps between padded columns."""
        return [tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) for _ in self.weights]

    def rescaled(self, block: int, scale_format: fp8.ScaleFormat) -> "Data":
        """The same x and the same bytes of weights, with another layout of scales."""
        return replace(self, problem=replace(self.problem, block=block, scale_format=scale_format))

    @functools.cached_property
    def scale(self) -> Tensor:
        """The weight's. They are powers of two in either format."""
        *batch, n, k = self.weights[0].shape
        counts = (*batch, -(-n // self.problem.block), -(-k // self.problem.block))
        generator = torch.Generator(self.x.device).manual_seed(1)
        scale = torch.randint(-9, -5, counts, device=self.x.device, generator=generator).float().exp2()
        return scale.to(torch.float8_e8m0fnu) if self.problem.scale_format == "ue8m0" else scale

    def cast(self) -> tuple[Tensor, Tensor]:
        """A new copy of x, as the layer would cast it."""
        return fp8.quantize(self.x, (1, self.problem.block), scale_format=self.problem.scale_format)

    def wide_weight(self) -> Tensor:
        """What the weight and its scales stand for, in float64."""
        weight, block = self.weights[0], (self.problem.block, self.problem.block)
        if weight.dim() == 2:
            return dequantize(weight, self.scale.float(), block)
        return torch.stack(
            [dequantize(*each, block) for each in zip(weight, self.scale.float(), strict=True)]
        )

    @functools.cached_property
    def exact(self) -> Tensor:
        """The answer for the cast x."""
        q, scale = (each.flatten(0, -2) for each in self.cast())
        x = dequantize(q, scale.float(), (1, self.problem.block))
        return product(x.view(self.x.shape), self.wide_weight())

    @functools.cached_property
    def exact_without_cast(self) -> Tensor:
        return product(self.x.double(), self.wide_weight())


def product(x: Tensor, weight: Tensor) -> Tensor:
    """The layer in a wide type."""
    if weight.dim() == 2:
        return torch.nn.functional.linear(x, weight)
    return torch.einsum("mgk,gnk->mgn", x, weight)
