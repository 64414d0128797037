"""The benchmark's mHC problem: its data, its traffic, and its answer in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sennit import fp8, mhc
from sennit.bench import timer
from sennit.mhc import Boundary, Quant

STREAMS = 4
MIXES = STREAMS * (STREAMS + 2)

# The defaults of sennit.mhc.
EPS = 1e-6
POST_SCALE = 2.0
SINKHORN_ITERS = 20

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_AMAX = 1e-4
GROUPS: dict[Quant | None, int] = {None: 0, "1x128": 128, "1x32": 32}

_CHECKED_TOKENS = 128


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor
    post_mix: Tensor
    comb_mix: Tensor
    fn: Tensor
    scale: Tensor
    base: Tensor
    norm_weight: Tensor
    pre_mix: Tensor | None
    quant: Quant | None

    def rows(self, index: Tensor | slice) -> "Inputs":
        """Of some of the tokens."""
        pre_mix = None if self.pre_mix is None else self.pre_mix[index]
        return Inputs(
            self.x[index],
            self.residual[index],
            self.post_mix[index],
            self.comb_mix[index],
            *self[4:8],
            pre_mix,
            self.quant,
        )


Function = Callable[[Inputs], Boundary]


@dataclass(frozen=True)
class Problem:
    """`post_pre` with four streams and the norm."""

    tokens: int
    hidden: int
    shifted: bool = False
    quant: Quant | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def bytes_read(self) -> int:
        return (2 * (STREAMS + 1) * self.tokens + 4 * MIXES * STREAMS) * self.hidden

    @property
    def bytes_moved(self) -> int:
        """The least traffic. It leaves out the mixes and scales, which are under 1% of it."""
        return self.bytes_read + (2 * (STREAMS + 1) + (self.quant is not None)) * self.tokens * self.hidden

    def copies(self, device: torch.device) -> list[Inputs]:
        generator = torch.Generator(device).manual_seed(0)
        return [self.draw(generator) for _ in range(timer.copies_needed(self.bytes_read, device))]

    def draw(self, generator: torch.Generator) -> Inputs:
        def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=generator.device, generator=generator)

        return Inputs(
            x=normal(self.tokens, self.hidden, dtype=self.dtype),
            residual=normal(self.tokens, STREAMS, self.hidden, dtype=self.dtype),
            post_mix=POST_SCALE * normal(self.tokens, STREAMS).sigmoid(),
            comb_mix=normal(self.tokens, STREAMS, STREAMS).softmax(-1),
            fn=0.02 * normal(MIXES, STREAMS * self.hidden),
            scale=0.2 + 0.02 * normal(3),
            base=normal(MIXES),
            norm_weight=(1 + 0.1 * normal(self.hidden)).to(self.dtype),
            pre_mix=normal(self.tokens, STREAMS).sigmoid() if self.shifted else None,
            quant=self.quant,
        )


def fused(inputs: Inputs) -> Boundary:
    return mhc.post_pre(*inputs[:8], pre_mix=inputs.pre_mix, quant=inputs.quant)


def eager(inputs: Inputs) -> Boundary:
    """The boundary as a model's own code would compute it."""
    residual = _post(inputs, torch.float32).to(inputs.x.dtype)
    pre_mix, post_mix, comb_mix, y = _pre(inputs, residual.float())
    y = y.to(inputs.x.dtype)
    return Boundary(residual, pre_mix, post_mix, comb_mix, y, *_cast(y, inputs.quant))


def fusable(inputs: Inputs) -> Boundary:
    """For torch.compile: sums that it can fuse for the small products, and the large one in 16 bits."""
    mixed = (inputs.comb_mix[..., None] * inputs.residual[:, :, None]).sum(1)
    residual = (mixed + inputs.post_mix[..., None] * inputs.x[:, None]).to(inputs.x.dtype)
    flat = residual.flatten(1)
    pre, post, comb = _mixes(inputs, flat @ inputs.fn.to(flat.dtype).T * _inverse_rms(flat.float()))
    collapsed = ((pre if inputs.pre_mix is None else inputs.pre_mix)[..., None] * residual).sum(1)
    y = collapsed * _inverse_rms(collapsed) * inputs.norm_weight
    return Boundary(residual, pre, post, comb, y.to(flat.dtype))


def exact(inputs: Inputs, dtype: torch.dtype) -> Boundary:
    """The same in float64. The new residual alone is rounded, to `dtype`, and gradients pass through that."""
    residual = _post(inputs, torch.float64)
    residual = residual + (residual.to(dtype) - residual).detach()
    return Boundary(residual, *_pre(inputs, residual))


def errors(inputs: Inputs, result: Boundary) -> dict[str, float]:
    """Against float64, on tokens spread from the first to the last: relative L2, and absolute for mixes."""
    tokens = len(inputs.x)
    rows = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS), dtype=torch.float64)
    rows = rows.round().long().to(inputs.x.device)
    sample = inputs.rows(rows)
    residual = result.residual[rows].double()
    *mixes, y = _pre(sample, residual)
    pairs = list(zip(result[1:4], mixes, strict=True))
    if result.pre_mix is None and inputs.pre_mix is None:  # nothing but y depends on it
        del pairs[0]
    gaps = [(ours[rows].flatten() - exact.flatten()).abs().max() for ours, exact in pairs]
    found = {
        "residual": _relative(residual, _post(sample, torch.float64)),
        "mixes": float(torch.stack(gaps).max()),
    }
    if result.y is not None or inputs.quant is None:
        assert result.y is not None
        found["y"] = _relative(result.y[rows], y)
    if inputs.quant is not None:
        assert result.y_fp8 is not None
        assert result.y_scale is not None
        scales = result.y_scale.float()[rows].repeat_interleave(GROUPS[inputs.quant], -1)
        found["y_fp8"] = _relative(result.y_fp8.float()[rows] * scales, y)
    return found


def _relative(ours: Tensor, exact: Tensor) -> float:
    return float((ours - exact).norm() / exact.norm())


def _post(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    mixed = inputs.comb_mix.to(dtype).mT @ inputs.residual.to(dtype)
    return mixed.addcmul_(inputs.post_mix.to(dtype)[:, :, None], inputs.x.to(dtype)[:, None])


def _inverse_rms(rows: Tensor) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square() / rows.shape[-1] + EPS)


def _mixes(inputs: Inputs, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sizes = [STREAMS, STREAMS, STREAMS * STREAMS]
    parts = zip(products.split(sizes, -1), inputs.scale, inputs.base.split(sizes), strict=True)
    pre, post, comb = (m * s + b for m, s, b in parts)
    comb = comb.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + EPS
    comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    for _ in range(SINKHORN_ITERS - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + EPS)
        comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    return pre.sigmoid() + EPS, POST_SCALE * post.sigmoid(), comb


def _pre(inputs: Inputs, residual: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    flat = residual.flatten(1)
    pre, post, comb = _mixes(inputs, flat @ inputs.fn.to(flat.dtype).T * _inverse_rms(flat))
    weights = pre if inputs.pre_mix is None else inputs.pre_mix.to(flat.dtype)
    collapsed = (weights[:, None] @ residual)[:, 0]
    return pre, post, comb, collapsed * _inverse_rms(collapsed) * inputs.norm_weight


def _cast(y: Tensor, quant: Quant | None) -> tuple[Tensor | None, Tensor | None]:
    if quant is None:
        return None, None
    groups = y.float().unflatten(-1, (-1, GROUPS[quant]))
    e4m3 = fp8.e4m3(y.device)
    scales = groups.abs().amax(-1).clamp_min(LEAST_AMAX) / torch.finfo(e4m3).max
    if quant == "1x32":
        scales = scales.log2().ceil().exp2()
    y_fp8 = (groups / scales[..., None]).flatten(1).to(e4m3)
    return y_fp8, scales.to(torch.float8_e8m0fnu) if quant == "1x32" else scales
