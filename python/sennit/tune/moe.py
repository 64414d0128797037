"""The routing's and the experts' launches. `sennit explain` takes them, but `sennit tune` does not."""

from typing import NoReturn

import torch

from sennit import pack
from sennit.tune import refuse_lone_kernel

SHAPES = {
    "experts": [256],
    "hidden": [4096],
    "width": [2048],
    "format": ["fp8", "mxfp4"],
    "tokens": [1, 64, 8192],
}


def prepare(op: str, shape: pack.Shape, device: torch.device) -> NoReturn:
    if op == "moe.experts":
        raise ValueError(f"{op}: cannot be tuned, because its best kernel depends on the routing")
    refuse_lone_kernel(op)
