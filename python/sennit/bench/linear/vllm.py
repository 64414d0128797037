"""The layer as vLLM 0.36 runs it on Hopper, from x in bf16 and by its own code."""

import importlib
from typing import Any

import torch
from torch import Tensor

from sennit.bench import vllm_import
from sennit.bench.linear import deep_gemm
from sennit.bench.linear.problem import Candidate, Data
from sennit.bench.vllm_import import OPS, UTILS

SWAPPED_BELOW = 32  # rows. From here on FlashInfer does not swap its operands, and vLLM does not call it.

_KERNELS = "vllm.model_executor.kernels.linear"
_MODULES = (
    "vllm.utils.import_utils",
    *(f"{_KERNELS}.{name}" for name in ("base", "mxfp8.Mxfp8LinearKernel", "mxfp8.humming")),
)
_SUPPLIED = {"vllm.utils.deep_gemm.get_tma_aligned_size": lambda rows, _: deep_gemm.padded(rows)}


def _import(module: str) -> Any:
    vllm_import.install(_MODULES, _SUPPLIED)
    return importlib.import_module(module)


def with_deep_gemm(data: Data) -> Candidate:
    """Its first choice for blocks of 128x128: a cast with scales that are powers of two, then DeepGEMM."""
    cast = _import(f"{UTILS}.fp8_utils").per_token_group_quant_fp8
    xs, scales = data.copies(data.x), data.copies(data.scale.float())

    def call(i: int) -> Tensor:
        x = cast(xs[i], 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=True)
        return deep_gemm.product(x, data.weights[i], scales[i], pdl=True)

    return Candidate(xs, {None: call})


def with_cutlass(data: Data) -> Candidate:
    """Its choice without DeepGEMM: the cast, then its own CUTLASS kernel."""
    cast, product = _import(f"{UTILS}.fp8_utils").per_token_group_quant_fp8, _import(OPS).cutlass_scaled_mm
    xs, scales = data.copies(data.x), data.copies(data.scale.float())

    def call(i: int) -> Tensor:
        q, scale = cast(xs[i], 128, column_major_scales=True, use_ue8m0=False)
        out: Tensor = product(q, data.weights[i].t(), scale, scales[i].t(), out_dtype=torch.bfloat16)
        return out

    return Candidate(xs, {None: call})


def with_flashinfer(data: Data) -> Candidate:
    """Its choice for a few rows: FlashInfer's cast, and its kernel with swapped operands."""
    product = importlib.import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90
    xs, scales = data.copies(data.x), data.copies(data.scale.float())
    return Candidate(xs, {None: lambda i: product(xs[i], data.weights[i], weight_scale=scales[i])})


def with_humming(data: Data) -> Candidate:
    """Its kernel for blocks of 32x32, which it loads as MXFP8: Humming, which leaves x in bf16.

    Under tensor parallelism vLLM keeps the weight in bf16 too, and calls cuBLAS above 24 rows.
    """
    module, (n, k) = _import(f"{_KERNELS}.mxfp8.humming"), data.weights[0].shape
    kernel = module.HummingMxfp8LinearKernel(module.Mxfp8LinearLayerConfig((n, k)))
    by_rows = data.scale.view(torch.uint8).repeat_interleave(data.problem.block, 0)[:n]

    def load(weight: Tensor) -> Any:
        layer = vllm_import.module_with({"weight": weight, "weight_scale": by_rows})
        layer.input_size, layer.output_partition_sizes = k, [n]
        layer.params_dtype, layer.has_bias = data.x.dtype, False
        kernel.process_weights_after_loading(layer)
        return layer

    with torch.inference_mode(False):  # as vLLM loads
        layers = [load(weight) for weight in data.weights]
    xs = data.copies(data.x)
    return Candidate(xs, {None: lambda i: kernel.apply_weights(layers[i], xs[i])})
