"""A boundary's FP8 output, on its way to the next product through an engine's code that passes `y` alone.

The request rides on the boundary's `fn`, and the answer on `y`. A product that gets a copy or a view of `y`
finds none, and casts it to the same bits.
"""

from typing import Any

import torch
from torch import Tensor

from sennit import fp8, mhc

_REQUEST, _PAIR = "_sennit_cast", "_sennit_fp8"


def request(fn: Tensor, weight: Tensor, scale: Tensor, scale_format: fp8.ScaleFormat | None) -> None:
    """Has that boundary cast `y` as `fp8.linear` would with these arguments, if it has such a cast."""
    group = weight.shape[-1] / scale.shape[-1]
    scale_format = scale_format or ("ue8m0" if scale.dtype == torch.float8_e8m0fnu else "f32")
    if group == 128 or (group == 32 and scale_format == "ue8m0"):
        setattr(fn, _REQUEST, {"quant": f"1x{group:.0f}", "scale_format": scale_format})


def cast_for(fn: Tensor) -> dict[str, Any]:
    return {} if torch.compiler.is_compiling() else getattr(fn, _REQUEST, {})


def attach(boundary: mhc.Boundary) -> None:
    if boundary.y_fp8 is not None:
        setattr(boundary.y, _PAIR, (boundary.y_fp8, boundary.y_scale))


def input_of(y: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    return y if torch.compiler.is_compiling() else getattr(y, _PAIR, y)
