"""The boundary from the kernels of TileKernels and of FlashInfer.

Neither has a projection, so each gets DeepGEMM's, and the norm is a launch of its own.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sennit.bench.mhc.peers import partial_import
from sennit.bench.mhc.peers.engines import rms_norm, with_pdl, without_pre_mix
from sennit.bench.mhc.problem import (
    EPS,
    MIXES,
    POST_SCALE,
    SINKHORN_ITERS,
    STREAMS,
    Function,
    Inputs,
)
from sennit.mhc import Boundary

_NUMBERS = (EPS, EPS, EPS, POST_SCALE, SINKHORN_ITERS)
_PROJECTION_ROWS = 64
_FLASHINFER_SPLITS = (1, 2, 4, 8, 16)
_FLASHINFER_JIT = ("_cuda_architecture", "core", "cpp_ext", "env", "mhc", "spdlog_patch", "utils")
_FLASHINFER_MODULES: tuple[str, ...] = ("mhc", "compilation_context", "version", "_build_meta")
_FLASHINFER_MODULES += tuple(f"jit.{name}" for name in _FLASHINFER_JIT)


def _most_splits(inputs: Inputs) -> int:
    """The engines' rule: one block for each SM, with at least 256 values of a row."""
    tokens, hidden = inputs.x.shape
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    return max(1, min(sm_count // -(-tokens // _PROJECTION_ROWS), STREAMS * hidden // 256))


def _project(residual: Tensor, fn: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    import deep_gemm

    products, squares = fn.new_empty(splits, len(residual), MIXES), fn.new_empty(splits, len(residual))
    deep_gemm.tf32_hc_prenorm_gemm(residual.flatten(1), fn, products, squares, splits)
    return products, squares


def tile_kernels(copies: Sequence[Inputs]) -> Function:
    """Four launches. It fuses nothing of the shifted form, which takes seven."""
    library: Any = importlib.import_module("tile_kernels")
    library.set_pdl(True)
    kernels, splits = library.mhc, _most_splits(copies[0])
    tokens, hidden = copies[0].x.shape

    def boundary(inputs: Inputs) -> Boundary:
        x, residual, post_mix, comb_mix, fn, scale, base = inputs[:7]
        residual = kernels.mhc_post_fwd(x[None], residual[None], post_mix[None, ..., None], comb_mix[None])[0]
        products, squares = _project(residual, fn, splits)
        post, comb, collapsed = torch.empty_like(post_mix), torch.empty_like(comb_mix), torch.empty_like(x)
        if inputs.pre_mix is None:
            outputs = (post, comb.flatten(1), collapsed)
            kernels.mhc_pre_big_fuse_fwd(
                products, squares, scale, base, residual, *outputs, *_NUMBERS, splits
            )
            return without_pre_mix(
                residual, post, comb, library.quant.norm_forward(collapsed, inputs[7], EPS)[0]
            )
        sums = (fn.new_empty(tokens, 1, MIXES), fn.new_empty(tokens, 1))
        mixes, pre, logits = fn.new_empty(tokens, MIXES), torch.empty_like(post), torch.empty_like(comb)
        kernels.mhc_reduce_partials_and_rmsnorm_fwd(
            products[:, :, None], squares[:, :, None], *sums, mixes, STREAMS * hidden, EPS, splits
        )
        kernels.mhc_pre_split_mixes_fwd(mixes, scale, base, pre, post, logits.flatten(1), POST_SCALE, EPS)
        kernels.mhc_sinkhorn_fwd(logits, comb, SINKHORN_ITERS, EPS)
        kernels.mhc_pre_apply_mix_fwd(residual, inputs.pre_mix, collapsed)
        return Boundary(residual, pre, post, comb, library.quant.norm_forward(collapsed, inputs[7], EPS)[0])

    return with_pdl(boundary)


def flashinfer(copies: Sequence[Inputs]) -> Function:
    """Four launches, as SGLang calls them. Its fused and shifted kernels are for Blackwell."""
    partial_import.install("flashinfer", [f"flashinfer.{name}" for name in _FLASHINFER_MODULES], {})
    kernels: Any = importlib.import_module("flashinfer.mhc")
    splits = max(count for count in _FLASHINFER_SPLITS if count <= _most_splits(copies[0]))

    def boundary(inputs: Inputs) -> Boundary:
        residual = kernels.mhc_post(*inputs[:4])
        sums = (part.squeeze(0) for part in _project(residual, inputs.fn, splits))
        post, comb, collapsed = kernels.mhc_pre_big_fuse(
            *sums, residual, inputs.scale, inputs.base, inputs.fn.shape[1], *_NUMBERS, splits
        )
        return without_pre_mix(residual, post, comb, rms_norm(collapsed, inputs.norm_weight))

    return with_pdl(boundary)
