"""An FP8 linear layer as the benchmark poses it: its data, its cost, and its answer in float64."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench import timer
from sennit.bench.fp8.problem import dequantize

# The boundary before a layer casts a large batch, so only smaller ones come in bf16.
_MOST_WIDE_TOKENS = 64


class Inputs(NamedTuple):
    x: Tensor
    cast_x: tuple[Tensor, Tensor]
    weight: Tensor
    scale: Tensor
    wide_weight: Tensor  # what the weight and its scales stand for, in bf16


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    block: int  # the side of a weight's blocks
    scale_format: fp8.ScaleFormat
    batches: int | None = None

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
        return self.m <= _MOST_WIDE_TOKENS

    def copies(self, device: torch.device) -> list[Inputs]:
        generator = torch.Generator(device).manual_seed(0)
        batch = (self.batches,) if self.batches else ()
        x = torch.randn(self.m, *batch, self.k, dtype=torch.bfloat16, device=device, generator=generator)
        shape = (*batch, self.n, self.k)
        weight = (64 * torch.randn(shape, device=device, generator=generator)).clamp(-240, 240)
        weight = weight.to(fp8.e4m3(device))
        counts = (*batch, -(-self.n // self.block), -(-self.k // self.block))
        scale = torch.randint(-9, -5, counts, device=device, generator=generator).float().exp2()
        if self.scale_format == "ue8m0":
            scale = scale.to(torch.float8_e8m0fnu)
        wide = self._dequantized(weight, scale).view(shape).bfloat16()
        return [
            Inputs(x.clone(), self._cast(x), weight.clone(), scale.clone(), wide.clone())
            for _ in range(timer.copies_needed(weight.numel() + x.numel(), device))
        ]

    def exact(self, inputs: Inputs, *, from_cast: bool = True) -> Tensor:
        """Of the cast x, or of x itself."""
        q, scale = (each.flatten(0, -2) for each in inputs.cast_x)
        x = dequantize(q, scale.float(), (1, self.block)) if from_cast else inputs.x.double()
        weight = self._dequantized(inputs.weight, inputs.scale)
        product = torch.einsum("mgk,gnk->mgn", x.view(self.m, -1, self.k), weight)
        return product.reshape(*inputs.x.shape[:-1], self.n)

    def _cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return fp8.quantize(x, (1, self.block), scale_format=self.scale_format)

    def _dequantized(self, weight: Tensor, scale: Tensor) -> Tensor:
        """With a dimension for batches, even where there are none."""
        matrices = zip(
            weight.view(-1, self.n, self.k), scale.float().view(-1, *scale.shape[-2:]), strict=True
        )
        return torch.stack([dequantize(q, own, (self.block, self.block)) for q, own in matrices])
