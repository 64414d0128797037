"""Linear layers to test, and their answers in float64."""

import dataclasses
import itertools
from dataclasses import dataclass

import pytest
import torch

from sennit import fp8

from .cases import E4M3, activations, assert_equal, cast, name_of, poisoned, reference_cast

E8M0 = torch.float8_e8m0fnu

# The lines and the length of K that share a scale, where None is all of them.
WEIGHT_BLOCKS = ((None, None), (1, None), (128, 128), (32, 32), (1, 32))
X_BLOCKS = ((None, None), (1, None), (1, 128), (1, 32))
SCALE_TYPES = (torch.float32, E8M0)

each_weight_block = pytest.mark.parametrize("block", WEIGHT_BLOCKS, ids=name_of)
each_scale_type = pytest.mark.parametrize("scale_type", SCALE_TYPES, ids=name_of)
each_form = pytest.mark.parametrize("batched", [False, True], ids=["single", "batched"])


def scale_shape(shape, block):
    counts = (1 if step is None else -(-size // step) for size, step in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


def dequantize(q, scale, block):
    scale = scale.float().double()
    for dim, step in zip((-2, -1), block, strict=True):
        if step not in (None, 1):
            scale = scale.repeat_interleave(step, dim).narrow(dim, 0, q.shape[dim])
    return q.double() * scale


@dataclass(frozen=True)
class Layer:
    """Its x is cast already."""

    q: torch.Tensor
    x_scale: torch.Tensor
    weight: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor | None
    x_block: tuple
    block: tuple

    def __str__(self):
        scales = f"{self.x_block} {name_of(self.x_scale.dtype)}, {self.block} {name_of(self.scale.dtype)}"
        return f"{list(self.q.shape)} by {list(self.weight.shape)}, {scales}"

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)

    def rows(self, index):
        return self.replace(q=self.q[index], x_scale=self.x_scale[index])

    def run(self, x=None, **options):
        x = (self.q, self.x_scale) if x is None else x
        return fp8.linear(x, self.weight, self.scale, self.bias, **options)

    def values(self):
        x = dequantize(self.q, self.x_scale, self.x_block)
        weight = dequantize(self.weight, self.scale, self.block)
        product = torch.einsum("...gk,gnk->...gn" if weight.dim() == 3 else "...k,nk->...n", x, weight)
        return product if self.bias is None else product + self.bias.double()


def exact_layer(device, x_shape, n, block, x_block, types=(torch.float32,) * 2, batched=False, e4m3=E4M3):
    """Small integers, and scales of few bits. No sum rounds, so one wrong term shows."""
    generator = torch.Generator(device).manual_seed(0)

    def integers(low, high, shape):
        return torch.randint(low, high + 1, shape, dtype=torch.float32, device=device, generator=generator)

    def scales(shape, dtype):
        return integers(-2, 1, shape).exp2().to(E8M0) if dtype == E8M0 else integers(1, 8, shape) / 4

    shape = (*x_shape[-2:-1], n, x_shape[-1]) if batched else (n, x_shape[-1])
    return Layer(
        integers(-3, 3, x_shape).to(e4m3),
        scales(() if x_block[0] is None else scale_shape(x_shape, x_block), types[0]),
        integers(-3, 3, shape).to(e4m3),
        scales(scale_shape(shape, block), types[1]),
        (integers(-64, 64, shape[:-1]) / 2).bfloat16(),
        x_block,
        block,
    )


def layers_of(device, block, shapes, batched):
    """With each block of x and each pair of scale types."""
    for (m, n, k), x_block, types in itertools.product(
        shapes, X_BLOCKS, itertools.product(*[SCALE_TYPES] * 2)
    ):
        yield exact_layer(device, (m, 3, k) if batched else (m, k), n, block, x_block, types, batched)


def assert_layer_is_exact(layer, out_dtype=torch.float32):
    values = layer.values()
    out = poisoned(values.shape, out_dtype, values.device)
    assert layer.run(out=out) is out
    assert_equal(out.float(), cast(values, out_dtype).float(), f"{layer} to {name_of(out_dtype)}")


def random_layer(device, x_shape, n, block, scale_type, batched=False, dtype=torch.bfloat16, e4m3=E4M3):
    """An x, and a layer that holds it as `linear` should cast it. Sizes change every 32 of K."""
    k, scale_format = x_shape[-1], "ue8m0" if scale_type == E8M0 else "f32"
    x = activations(device, torch.Size(x_shape[:-1]).numel(), k, dtype)
    x_block = (1, block[1])
    q, x_scale = reference_cast(x, x_block, scale_format, e4m3)
    weights, scales = [], []
    for seed in range(x_shape[-2] if batched else 1):
        values = activations(device, n, k, seed=seed + 1) / 64
        weight, scale = reference_cast(values, block[0] and block, scale_format, e4m3)
        weights.append(weight.view(torch.uint8))
        scales.append(scale.float().view(scale_shape((n, k), block)))
    weight, scale = torch.stack(weights).view(e4m3), torch.stack(scales).to(scale_type)
    pair = q.reshape(x_shape), x_scale.view(*x_shape[:-1], -1)
    held = (weight, scale) if batched else (weight[0], scale[0])
    return x.view(x_shape), Layer(*pair, *held, None, x_block, block)
