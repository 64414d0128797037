"""The types and layouts in which the experts' kernels take a checkpoint's tensors."""

import torch
from torch import Tensor

PACKED_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)  # as which checkpoints hold MXFP4


def viewed(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """As a stack of experts, in the types that C takes. Nothing is copied."""
    weight, scale = weight.detach(), scale.detach()
    if weight.dim() == 2:
        weight, scale = weight[None], scale[None]
    if weight.dtype in PACKED_TYPES:
        weight = weight.view(torch.uint8)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return weight, scale


def column_major(scale: Tensor) -> Tensor:
    """The layout in which a GPU reads MXFP4's scales fastest, since a step's then lie side by side."""
    return scale.mT.contiguous().mT
