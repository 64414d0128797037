"""`fp8.linear` as the block product of SGLang's FP8 method."""

import functools
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.quantization import fp8 as sglang_fp8
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from torch import Tensor

from sennit import fp8
from sennit.integrations import _support


def obstacle(method: Any) -> str | None:
    if method.use_mxfp8 or method.use_marlin:
        return "they are in MXFP8, or a setting asks for Marlin"
    if not (backend := get_fp8_gemm_runner_backend()).is_auto():
        return f"--fp8-gemm-backend is {backend.value}"
    return _support.block_obstacle(method.weight_block_size)


class Fp8LinearMethod(sglang_fp8.Fp8LinearMethod):
    """It has its base's name, by which SGLang chooses how to load the weights.

    It keeps no copy of a weight or a scale, since SGLang can update those in place and tell no one.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.w8a8_block_fp8_linear = functools.partial(
            _block_product, scale_format=_support.scale_format(config.scale_fmt)
        )
        self.block_fp8_as_mxfp8 = False

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.small_m_w8a16 = False  # a kernel that SGLang would choose before the block product


def _block_product(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale_format: fp8.ScaleFormat | None,
) -> Tensor:
    """The scales' shape gives the block's."""
    x = input if input_scale is None else (input, input_scale)
    weight, weight_scale = weight.data, weight_scale.data  # subclasses would miss the op's fast path
    return fp8.linear(
        x,
        weight,
        weight_scale,
        bias,
        scale_format=scale_format,
        batch_invariant=is_batch_invariant_mode_enabled(),
    )


def serve_output_projection() -> None:
    """V4 multiplies by that layer's weight itself, a group of heads at a time."""
    from sglang.srt.models import deepseek_v4

    deepseek_v4._fp8_wo_a_einsum = _grouped_product


def _grouped_product(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, recipe: object) -> Tensor:
    """For that module's one call on Hopper. The scales' shapes give the recipe."""
    return fp8.linear((x, x_scale), weight.data, scale, batch_invariant=is_batch_invariant_mode_enabled())
