"""DeepGEMM's products alone: from a cast x, and from scales that are already as it reads them on Hopper."""

import functools

import torch
from torch import Tensor

from sennit.bench.fp8 import peers as fp8_peers
from sennit.bench.fp8.problem import Operands
from sennit.bench.linear.problem import Candidate, Data

_TMA_FLOATS = 4  # a column of scales starts on 16 bytes


def prepare(data: Data) -> Candidate:
    q, scale = data.cast()
    if data.problem.batches:  # vLLM's attention writes one batch after another
        q = q.transpose(0, 1).contiguous().transpose(0, 1)
        scale = in_columns(scale.transpose(0, 1)).transpose(0, 1)
    else:
        scale = in_columns(scale)
    xs, x_scales, scales = data.copies(q), data.copies(scale), data.copies(data.scale.float())

    def call(i: int, pdl: bool) -> Tensor:
        function = _einsum if data.problem.batches else product
        return function((xs[i], x_scales[i]), data.weights[i], scales[i], pdl)

    return Candidate(xs, {f"pdl={pdl}": functools.partial(call, pdl=pdl) for pdl in (False, True)})


def product(x: tuple[Tensor, Tensor], weight: Tensor, scale: Tensor, pdl: bool) -> Tensor:
    return fp8_peers.deep_gemm_product(Operands(x[0], weight.t(), x[1], scale.t()), pdl)


def _einsum(x: tuple[Tensor, Tensor], weight: Tensor, scale: Tensor, pdl: bool) -> Tensor:
    """As vLLM calls it for DeepSeek-V4's grouped output projection."""
    import deep_gemm

    out = weight.new_empty(len(x[0]), *weight.shape[:2], dtype=torch.bfloat16)
    with fp8_peers.deep_gemm_pdl(pdl):
        deep_gemm.fp8_einsum("bhr,hdr->bhd", x, (weight, scale), out, recipe=(1, 128, 128))
    return out


def padded(rows: int) -> int:
    """The stride of a column of scales."""
    return -(-rows // _TMA_FLOATS) * _TMA_FLOATS


def in_columns(scale: Tensor) -> Tensor:
    """Matrices of fp32 with padded columns. From any other layout DeepGEMM would launch a copy."""
    *batch, rows, columns = scale.shape
    transposed = scale.new_zeros(*batch, columns, padded(rows), dtype=torch.float32)
    return transposed.mT[..., :rows, :].copy_(scale.float())
