"""The mHC torch ops."""

import torch
from torch import Tensor

from sennit._runtime import calls
from sennit._runtime.ops import DECLARED

POST_PRE = DECLARED["sennit_mhc_post_pre"]
PRE = DECLARED["sennit_mhc_pre"]
EXPAND_PRE = DECLARED["sennit_mhc_expand_pre"]
POST = DECLARED["sennit_mhc_post"]
HEAD = DECLARED["sennit_mhc_head"]
BACKWARD = DECLARED["sennit_mhc_backward"]

# The ops' `quant` argument.
NO_QUANT, QUANT_1X128, QUANT_1X32 = range(3)
SCALE_TYPES = {QUANT_1X128: torch.float32, QUANT_1X32: torch.float8_e8m0fnu}

MOST_STREAMS = 8


def quant_code(quant: object, return_y: bool) -> int:
    if quant is None:
        if not return_y:
            raise ValueError("return_y: expected True, because there is no quant")
        return NO_QUANT
    if quant == "1x128":
        return QUANT_1X128
    if quant == "1x32":
        return QUANT_1X32
    raise ValueError(f"quant: expected '1x128', '1x32' or None, got {quant!r}")


def streams_of(residual: Tensor) -> int:
    shape = calls.expect_tensor("residual", residual).shape
    if len(shape) < 2 or not 1 <= shape[-2] <= MOST_STREAMS:
        raise ValueError(
            f"residual: expected shape [..., streams, hidden] with 1 to {MOST_STREAMS} streams, "
            f"got {list(shape)}"
        )
    return shape[-2]


def first_stream(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The pre mix that a shifted model starts with."""
    pre_mix = like.new_zeros(shape, dtype=torch.float32)
    pre_mix[..., 0].fill_(1)
    return pre_mix
