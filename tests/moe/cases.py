"""Experts to test, and their answers in float64. All is made on the CPU, and goes to a device to run."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8.cases import E4M3, activations, reference_cast
from fp8.layers import E8M0, dequantize, scale_shape
from sennit import moe

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Format(NamedTuple):
    block: tuple
    scale_type: torch.dtype
    is_mxfp4: bool = False

    @property
    def cast(self):
        """Of what such a weight multiplies."""
        side = 32 if self.block[1] == 32 and not self.is_mxfp4 else 128
        return (1, side), "ue8m0" if self.scale_type == E8M0 else "f32"


FORMATS = {
    "mxfp4": Format((1, 32), E8M0, is_mxfp4=True),
    "128x128-fp32": Format((128, 128), torch.float32),
    "128x128-e8m0": Format((128, 128), E8M0),
    "32x32-fp32": Format((32, 32), torch.float32),
    "32x32-e8m0": Format((32, 32), E8M0),
    "1x32-e8m0": Format((1, 32), E8M0),
    "row-fp32": Format((1, None), torch.float32),
    "tensor-fp32": Format((None, None), torch.float32),
}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def pack_codes(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


class Weight(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    format: Format

    def values(self):
        data = self.data
        if self.format.is_mxfp4:
            data = E2M1[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]
        return dequantize(data, self.scale, self.format.block)

    def times(self, factors):
        """They are powers of two, one for each scale."""
        return self._replace(scale=(self.scale.float() * factors).to(self.scale.dtype))

    def part(self, index):
        return self._replace(data=self.data[index], scale=self.scale[index])


def random_weight(shape, form, seed, e4m3=E4M3):
    """It keeps the size of what it multiplies."""
    generator = seeded(seed)
    if form.is_mxfp4:
        data, size = pack_codes(torch.randint(16, shape, generator=generator)), 3
    else:
        data, size = (40 * torch.randn(shape, generator=generator)).clamp(-240, 240).to(e4m3), 40
    exponents = 3 * torch.rand(scale_shape(shape, form.block), generator=generator) - 2
    return Weight(data, (exponents.exp2() / (size * shape[-1] ** 0.5)).to(form.scale_type), form)


class Layers(NamedTuple):
    gate_up: Weight
    down: Weight

    def prepare(self, device="cpu"):
        return moe.prepare(*(tensor.to(device) for weight in self for tensor in weight[:2]))

    def part(self, index):
        return Layers(*(weight.part(index) for weight in self))


def random_layers(name, experts, hidden, width, seed=0, e4m3=E4M3):
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    return Layers(
        *(random_weight(shape, FORMATS[name], 2 * seed + i, e4m3) for i, shape in enumerate(shapes))
    )


def swiglu(gate_up, limit):
    gate, up = gate_up.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return torch.nn.functional.silu(gate) * up


@dataclass(frozen=True)
class Case:
    x: torch.Tensor
    layers: Layers
    ids: torch.Tensor
    shares: torch.Tensor
    first_expert: int = 0
    swiglu_limit: float | None = None
    shared: Layers | None = None
    e4m3: torch.dtype = E4M3
    scale_format: str | None = None

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)

    def tokens(self, index):
        return self.replace(x=self.x[index], ids=self.ids[index], shares=self.shares[index])

    def with_few_bits(self):
        """The first product's terms are small integers, times their scales."""

        def coarse(layers):
            if layers is None or layers.gate_up.format.is_mxfp4:
                return layers
            data = layers.gate_up.data
            return layers._replace(
                gate_up=layers.gate_up._replace(data=(16 * (data.float() / 16).round()).to(data.dtype))
            )

        groups = [group.float() for group in self.x.split(128, -1)]
        sizes = [group.abs().amax(-1, keepdim=True).log2().floor().exp2() / 4 for group in groups]
        x = torch.cat(
            [
                (group / size).round().clamp(-2, 2).nan_to_num() * size
                for group, size in zip(groups, sizes, strict=True)
            ],
            -1,
        )
        return self.replace(x=x.to(self.x.dtype), layers=coarse(self.layers), shared=coarse(self.shared))

    def arguments(self, device="cpu"):
        return {name: getattr(self, name).to(device) for name in ("x", "ids", "shares")} | {
            "weights": self.layers.prepare(device),
            "shared": self.shared and self.shared.prepare(device),
            "first_expert": self.first_expert,
            "swiglu_limit": self.swiglu_limit,
            "scale_format": self.scale_format,
        }

    def run(self, device="cpu", **changes):
        return moe.experts(**self.arguments(device) | changes).cpu()

    def values(self, casts=True):
        """With `casts`, each product's input is rounded by a plain cast to FP8."""

        def rounded(x, weight):
            block, own_format = weight.format.cast
            scale_format = self.scale_format or own_format
            return (
                dequantize(*reference_cast(x, block, scale_format, self.e4m3), block) if casts else x.double()
            )

        def expert(x, gate_up, down):
            return rounded(swiglu(x @ gate_up.T, self.swiglu_limit), self.layers.down) @ down.T

        x = rounded(self.x, self.layers.gate_up)
        total = torch.zeros_like(x)
        for index, weights in enumerate(zip(*(weight.values() for weight in self.layers), strict=True)):
            token, place = (self.ids == self.first_expert + index).nonzero(as_tuple=True)
            if len(token):
                total.index_add_(0, token, self.shares[token, place, None] * expert(x[token], *weights))
        return total + expert(x, *(weight.values()[0] for weight in self.shared)) if self.shared else total


def random_case(
    name, tokens, experts=3, hidden=160, width=96, top_k=2, dtype=torch.bfloat16, e4m3=E4M3, **fields
):
    """Some ids come twice."""
    x = (activations("cpu", tokens, hidden, torch.float32) / 4).to(dtype)
    ids = torch.randint(experts, (tokens, top_k), generator=seeded(0), dtype=torch.int32)
    shares = torch.rand(tokens, top_k, generator=seeded(1)) + 0.1
    return Case(x, random_layers(name, experts, hidden, width, e4m3=e4m3), ids, shares, e4m3=e4m3, **fields)


def scores_of(logits, scoring):
    logits = logits.double()
    if scoring == "sqrtsoftplus":
        return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt()
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)
