"""The definition of the boundary, in float64 and with no rounding. It shares no code with Sennit."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Numbers:
    """The scalar arguments, with their documented defaults."""

    rms_eps: float = 1e-6
    pre_eps: float = 1e-6
    post_scale: float = 2.0
    sinkhorn_eps: float = 1e-6
    sinkhorn_iters: int = 20
    norm_eps: float = 1e-6
    norm_scale: float = 1.0
    eps_outside_sqrt: bool = False


def post(x, residual, post_mix, comb_mix):
    rows = torch.einsum("tij,tih->tjh", comb_mix.double(), residual.double())
    return rows.addcmul_(post_mix.double()[:, :, None], x.double()[:, None, :])


def _products(rows, fn, numbers):
    flat = rows.double().flatten(1)
    if numbers.eps_outside_sqrt:  # at zero a norm's gradient is 0, where a square root's is NaN
        root = flat.norm(dim=1, keepdim=True) / flat.shape[1] ** 0.5
        return flat @ fn.double().T / (root + numbers.rms_eps)
    mean_square = flat.square().sum(1, keepdim=True) / flat.shape[1]
    return flat @ fn.double().T / (mean_square + numbers.rms_eps).sqrt()


def head_mix(rows, fn, scale, base, numbers):
    return (_products(rows, fn, numbers) * scale.double() + base.double()).sigmoid() + numbers.pre_eps


def mixes(rows, fn, scale, base, numbers):
    """The new pre, post and comb mixes."""
    n = rows.shape[1]
    parts = zip(
        _products(rows, fn, numbers).split([n, n, n * n], 1),
        scale.double(),
        base.double().split([n, n, n * n]),
        strict=True,
    )
    pre, post, comb = (product * factor + bias for product, factor, bias in parts)
    eps = numbers.sinkhorn_eps
    comb = comb.unflatten(1, (n, n)).softmax(2) + eps
    for dimension in [1] + [2, 1] * (numbers.sinkhorn_iters - 1):
        comb = comb / (comb.sum(dimension, keepdim=True) + eps)
    return pre.sigmoid() + numbers.pre_eps, post.sigmoid() * numbers.post_scale, comb


def collapse(rows, weights, norm_weight, numbers, u_dtype=torch.float64):
    u = (weights.double()[:, :, None] * rows.double()).sum(1).to(u_dtype).double()
    if norm_weight is None:
        return u
    rms = (u.square().mean(1, keepdim=True) + numbers.norm_eps).sqrt()
    return u / rms * norm_weight.double() * numbers.norm_scale


def cast_to_fp8(y, quant, dtype=torch.float8_e4m3fn, smallest_amax=2**-110, scale_format=None):
    """The e4m3 values and the scales of a [T, H] tensor.

    Quotients are taken in float64 and rounded once, because on a GPU PyTorch divides by a scalar
    through its reciprocal.
    """
    size = {"1x128": 128, "1x32": 32}[quant]
    hidden, largest = y.shape[1], torch.finfo(dtype).max
    groups = torch.nn.functional.pad(y.float(), (0, -hidden % size)).unflatten(1, (-1, size))
    scale = (groups.abs().amax(2).clamp_min(smallest_amax).double() / largest).float()
    stored = scale
    if quant == "1x32" or scale_format == "ue8m0":
        fraction, exponent = torch.frexp(scale)
        biased = exponent - (fraction == 0.5).int() + 127
        scale = (biased << 23).view(torch.float32)
        stored = biased.to(torch.uint8).view(torch.float8_e8m0fnu)
    scaled = groups * (1 / scale.double()).float()[:, :, None]
    return scaled.clamp(-largest, largest).flatten(1)[:, :hidden].to(dtype), stored


def pack_scales(scales):
    """UE8M0 scales, four to an int32 with the first in the low byte."""
    quads = scales.view(torch.uint8).int().unflatten(1, (-1, 4))
    return quads[..., 0] | quads[..., 1] << 8 | quads[..., 2] << 16 | quads[..., 3] << 24


def shared_row(token, block_m):
    """Where DeepGEMM's shared expert keeps a token's scales."""
    block, i = divmod(token, block_m)
    return block * (-(-block_m // 128) * 128) + i // 128 * 128 + i % 32 * 4 + i % 128 // 32
