"""The boundary as vLLM and SGLang run it on Hopper, by their own code and their own choice of kernels."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit.bench.mhc.peers import partial_import
from sennit.bench.mhc.peers.partial_import import Holder
from sennit.bench.mhc.problem import EPS, POST_SCALE, SINKHORN_ITERS, STREAMS, Function, Inputs
from sennit.mhc import Boundary

VLLM_CUTE_TOKENS = 48  # the most for which vLLM takes those kernels on Hopper

_NUMBERS = (EPS, EPS, EPS, POST_SCALE, SINKHORN_ITERS)

_NORM_WARPS = 8

_VLLM_TILELANG = "vllm.model_executor.kernels.mhc.tilelang"
_VLLM_CUTE = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere"
_VLLM_MODULES = (
    _VLLM_TILELANG,
    f"{_VLLM_TILELANG}_kernels",
    f"{_VLLM_CUTE}.mhc",
    f"{_VLLM_CUTE}.codecs",
    "vllm.model_executor.kernels.mhc.warmup",
    "vllm.model_executor.warmup.jit_warmup",
    "vllm.model_executor.warmup.jit_warmup_tilelang_helper",
    "vllm.tilelang_utils",
    "vllm.utils.math_utils",
)

_SGLANG_KERNELS = "sglang.kernels.ops.layernorm.mhc"
_SGLANG_SHIFTED = "sglang.srt.models.deepseek_v4_mhc"
_SGLANG_MODULES = (
    _SGLANG_KERNELS,
    _SGLANG_SHIFTED,
    f"{_SGLANG_KERNELS}_post_split_h",
    "sglang.kernels.ops.layernorm.hc_combine_norm",
    "sglang.kernels.ops.quantization.mxfp8_epilogue",
    "sglang.srt.environ",
)
_SGLANG_SPLIT_HIDDEN = 5120  # the one width whose weights it splits into bf16 parts
_SGLANG_OVERLAP_TOKENS = 64  # up to here it makes the mixes on a second stream


def with_pdl(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, with programmatic dependent launch (PDL) on in DeepGEMM, as both engines set it."""
    import deep_gemm

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        before = deep_gemm.get_pdl()
        deep_gemm.set_pdl(True)
        try:
            return call(*args, **kwargs)
        finally:
            deep_gemm.set_pdl(before)

    return wrapped


def _project(*args: Any) -> None:
    import deep_gemm

    deep_gemm.tf32_hc_prenorm_gemm(*args)


def _yes() -> bool:
    return True


def _current_stream_handle() -> object:
    return importlib.import_module("cuda.bindings.driver").CUstream(torch.cuda.current_stream().cuda_stream)


def _vllm(module: str) -> Any:
    supplied = {
        "vllm.platforms.current_platform": Holder(is_cuda=_yes, is_arch_support_pdl=_yes),
        "vllm.utils.import_utils.has_tilelang": _yes,
        "vllm.utils.deep_gemm.is_deep_gemm_supported": _yes,
        "vllm.utils.deep_gemm.tf32_hc_prenorm_gemm": _project,
        "vllm.models.common.ops.moe_tail_fusion.primitives.current_cu_stream": _current_stream_handle,
    }
    partial_import.install("vllm", _VLLM_MODULES, supplied)
    return importlib.import_module(module)


def vllm(copies: Sequence[Inputs]) -> Function:
    """TileLang: two launches up to 32 tokens, and three with DeepGEMM's projection above."""
    kernels = _vllm(_VLLM_TILELANG)

    def normal(inputs: Inputs) -> Boundary:
        residual, post, comb, y = kernels.mhc_fused_post_pre_tilelang(
            *inputs[:7], *_NUMBERS, norm_weight=inputs.norm_weight, norm_eps=EPS
        )
        return without_pre_mix(residual, post, comb, y)

    def shifted(inputs: Inputs) -> Boundary:
        residual, post, comb, y, pre, _ = kernels.mhc_fused_post_pre_delayed_tilelang(
            *inputs[:7], *_NUMBERS, inputs.pre_mix, inputs.norm_weight, EPS
        )
        return Boundary(residual, pre, post, comb, y)

    return with_pdl(normal if copies[0].pre_mix is None else shifted)


def vllm_cute(copies: Sequence[Inputs]) -> Function:
    """Its CuTe DSL kernels for shifted decoding: one for y, and beside it one for the mixes."""
    kernels = _vllm(f"{_VLLM_CUTE}.mhc")
    side = torch.cuda.Stream()

    def boundary(inputs: Inputs) -> Boundary:
        residual, post, comb, y, pre, _ = kernels.mhc_post_pre(
            *inputs[:7], *_NUMBERS, inputs.pre_mix, inputs.norm_weight, EPS, stream=side
        )
        torch.cuda.current_stream().wait_stream(side)
        return Boundary(residual, pre, post, comb, y)

    return boundary


def _sglang(module: str) -> Any:
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    symmetric_memory = "sglang.srt.distributed.device_communicators.pynccl_allocator.use_symmetric_memory"
    supplied = {
        "sglang.kernels.arch.current_arch": functools.cache(lambda: Holder(num_sms=sm_count)),
        "sglang.kernels.jit.utils.is_arch_support_pdl": _yes,
        "sglang.srt.runtime_context.get_platform": functools.cache(lambda: Holder(is_sm90=True)),
        "sglang.srt.layers.deep_gemm_wrapper.configurer.ENABLE_JIT_DEEPGEMM": True,
        symmetric_memory: lambda *_, **__: contextlib.nullcontext(),
    }
    partial_import.install("sglang", _SGLANG_MODULES, supplied, foreign=("msgspec",))
    return importlib.import_module(module)


def sglang(copies: Sequence[Inputs]) -> Function:
    """As `vllm`, with its own TileLang kernels. Its shifted form has no fused path on Hopper."""
    if copies[0].pre_mix is not None:
        return _sglang_shifted(copies)
    kernels = _sglang(_SGLANG_KERNELS)

    def boundary(inputs: Inputs) -> Boundary:
        return without_pre_mix(
            *kernels.mhc_fused_post_pre(*inputs[:7], *_NUMBERS, norm_weight=inputs.norm_weight, norm_eps=EPS)
        )

    return with_pdl(boundary)


class _Norm:
    """Stands for SGLang's RMSNorm."""

    cast_x_before_out_mul = False
    variance_size_override = None
    variance_epsilon = EPS

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, rows: Tensor) -> Tensor:
        return rms_norm(rows, self.weight)


def _sglang_shifted(copies: Sequence[Inputs]) -> Function:
    model, kernels = _sglang(_SGLANG_SHIFTED), _sglang(_SGLANG_KERNELS)
    tokens, hidden = copies[0].x.shape
    config = model.HcConfig(STREAMS, SINKHORN_ITERS, EPS, EPS, hidden, pre_from_prev=True, cp_prefill=False)
    side = torch.cuda.Stream() if tokens <= _SGLANG_OVERLAP_TOKENS else None

    def sublayer(inputs: Inputs) -> object:
        parts = kernels.split_bf16_hc_weight(inputs.fn) if hidden == _SGLANG_SPLIT_HIDDEN else None
        return model.HcSubLayer(config, *inputs[4:7], _Norm(inputs.norm_weight), bf16_parts=parts)

    sublayers = {id(inputs): sublayer(inputs) for inputs in copies}

    def boundary(inputs: Inputs) -> Boundary:
        residual = model.post(config, *inputs[:4])
        model.fork_stats_stream(side)
        y = model.combine(sublayers[id(inputs)], Holder(residual=residual, pre=inputs.pre_mix))
        pre, post, comb = model.mix_stats(sublayers[id(inputs)], residual, side)
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)
        return Boundary(residual, pre, post, comb, y)

    return boundary


def rms_norm(rows: Tensor, weight: Tensor) -> Tensor:
    """One launch, for peers whose own norm is in a package that needs another PyTorch."""
    from sennit.bench.mhc.peers import triton_kernels

    y = torch.empty_like(rows)
    block = 1 << (len(weight) - 1).bit_length()
    triton_kernels.norm[(len(rows),)](rows, weight, y, len(weight), block, num_warps=_NORM_WARPS)
    return y


def without_pre_mix(residual: Tensor, post_mix: Tensor, comb_mix: Tensor, y: Tensor) -> Boundary:
    """The normal form of a peer keeps its pre mix to itself, so y alone vouches for it."""
    return Boundary(residual, None, post_mix, comb_mix, y)  # type: ignore[arg-type]
