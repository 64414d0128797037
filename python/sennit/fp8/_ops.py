"""The FP8 torch ops, with the shapes of their results for tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import calls, fp8_types
from sennit.mhc import _ops as mhc_ops

QUANTIZE: calls.Op = torch.ops.sennit.sennit_fp8_quantize.default
SCALED_MM: calls.Op = torch.ops.sennit.sennit_fp8_scaled_mm.default
SCALED_MM_OUT: calls.Op = torch.ops.sennit.sennit_fp8_scaled_mm_out.default
SCALED_MM_LIST_OUT: calls.Op = torch.ops.sennit.sennit_fp8_scaled_mm_list_out.default

UE8M0 = 1  # a bit of the cast's `flags`
FAST_ACCUM, BATCH_INVARIANT = 1, 2  # bits of the products' `flags`
ALL = -1  # in a block: the whole dimension

FP8_TYPES = (*fp8_types.OCP, *fp8_types.FNUZ)
WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
OUT_TYPES = (*WIDE_TYPES, *FP8_TYPES)


def allocate_result(a: Tensor, b: Tensor, dtype: torch.dtype | None) -> Tensor:
    """An uninitialised product. As in the binding, it is empty for a call that will be refused."""
    legal = a.dim() == 2 and b.dim() == 2 and a.shape[1] == b.shape[0]
    return a.new_empty((a.shape[0], b.shape[1]) if legal else (0, 0), dtype=dtype or torch.bfloat16)


def _allocate_scales(x: Tensor, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    if block is None or block[0] == ALL:
        return x.new_empty((), dtype=dtype)
    height, width = block
    if x.dim() == 0 or (height > 1 and x.dim() != 2):
        raise calls.refusal(f"x: expected shape [{'M' if height > 1 else '...'}, K], got {list(x.shape)}")
    *leading, k = x.shape
    if height > 1:
        leading = [(leading[0] + height - 1) // height]
    elif width == 128 and dtype == torch.float32:
        return mhc_ops.allocate("y_scale", mhc_ops.Sizes(x, tuple(leading), 1, k), mhc_ops.QUANT_1X128)
    return x.new_empty((*leading, 1 if width == ALL else (k + width - 1) // width), dtype=dtype)


def _quantize(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    x = arguments["x"]
    q = x.new_empty(x.shape, dtype=arguments["dtype"] or fp8_types.own(x.device)[0])
    scale_dtype = torch.float8_e8m0fnu if arguments["flags"] & UE8M0 else torch.float32
    return q, _allocate_scales(x, arguments["block"], scale_dtype)


def _check_operands(a: Tensor, b: Tensor, name: str = "b") -> None:
    if a.dim() != 2:
        raise calls.refusal(f"a: expected shape [M, K], got {list(a.shape)}")
    if b.dim() != 2 or b.shape[0] != a.shape[1]:
        raise calls.refusal(
            f"{name}: expected shape [{a.shape[1]}, N] to match a {list(a.shape)}, got {list(b.shape)}"
        )


def _scaled_mm(arguments: dict[str, Any]) -> Tensor:
    _check_operands(arguments["a"], arguments["b"])
    return allocate_result(arguments["a"], arguments["b"], arguments["out_dtype"])


def _scaled_mm_list_out(arguments: dict[str, Any]) -> None:
    a = arguments["a"]
    for name in ("b", "scale_b", "bias", "scale_result", "out"):
        for i, tensor in enumerate(arguments[name]):
            if tensor is not None and tensor.device != a.device:
                raise calls.refusal(
                    f"{name}[{i}]: expected it on {a.device}, where a is, got {tensor.device}"
                )
    for i, b in enumerate(arguments["b"]):
        _check_operands(a, b, f"b[{i}]")


calls.register_fake(QUANTIZE, _quantize)
calls.register_fake(SCALED_MM, _scaled_mm)
calls.register_fake(SCALED_MM_OUT, lambda arguments: _check_operands(arguments["a"], arguments["b"]))
calls.register_fake(SCALED_MM_LIST_OUT, _scaled_mm_list_out)
