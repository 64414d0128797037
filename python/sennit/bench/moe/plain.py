"""The experts in plain PyTorch: in float64 as the answer, and in bf16 as a peer."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from sennit import fp8
from sennit.bench.fp8.problem import dequantize
from sennit.bench.moe.problem import BLOCK, SWIGLU_LIMIT, Data, Settings

_Visit = tuple[int, Tensor, Tensor]  # an expert, its tokens and their shares


def exact(data: Data, casts: bool) -> Tensor:
    """With `casts`, both products' inputs are rounded to FP8 as Sennit rounds them."""
    scale_format: fp8.ScaleFormat = "ue8m0" if data.problem.format == "mxfp4" else "f32"

    def rounded(x: Tensor) -> Tensor:
        q, scale = fp8.quantize(x.float(), (1, BLOCK), scale_format=scale_format)
        return dequantize(q, scale.float(), (1, BLOCK))

    wide = functools.partial(_wide, data)
    return _experts(data.x.double(), _visits(data, 0), wide, rounded if casts else lambda x: x)


def exact_products(data: Data) -> list[Tensor]:
    counts = data.counts(0).tolist()
    return [
        torch.cat([linear(parts[expert].double(), weight.wide(expert)) for expert in data.live])
        for weight, parts in zip(data.weights, (rows.wide().split(counts) for rows in data.rows), strict=True)
    ]


def in_bf16(data: Data) -> Settings:
    """A loop over the live experts. It is told the routing beforehand, or no graph could hold it."""
    visits = [_visits(data, turn) for turn in range(len(data.ids))]
    used = {expert for each in visits for expert, _, _ in each}
    weights = {expert: [weight.bfloat16() for weight in _wide(data, expert)] for expert in used}
    return {None: lambda i: _experts(data.x, visits[i], weights.__getitem__, lambda x: x)}


def _wide(data: Data, expert: int) -> list[Tensor]:
    return [weight.wide(expert) for weight in data.weights]


def _visits(data: Data, turn: int) -> list[_Visit]:
    found = []
    for expert in data.counts(turn).nonzero().flatten().tolist():
        tokens, places = (data.ids[turn] == expert).nonzero(as_tuple=True)
        found.append((expert, tokens, data.shares[tokens, places, None]))
    return found


def _experts(
    x: Tensor,
    visits: Sequence[_Visit],
    weights: Callable[[int], Sequence[Tensor]],
    cast: Callable[[Tensor], Tensor],
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, tokens, shares in visits:
        gate_up, down = weights(expert)
        gate, up = linear(cast(x[tokens]), gate_up).chunk(2, -1)
        between = silu(gate.clamp(max=SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        total.index_add_(0, tokens, shares * linear(cast(between), down))
    return total.to(x.dtype)
