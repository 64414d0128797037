"""The routing's and the experts' launches. `sennit explain` takes them, but there is nothing to tune."""

from typing import NoReturn

import torch

from sennit import pack
from sennit.tune import refuse_lone_kernel

SHAPES = {"experts": [256], "hidden": [4096], "width": [2048], "tokens": [1, 64, 8192]}


def prepare(op: str, shape: pack.Shape, device: torch.device) -> NoReturn:
    refuse_lone_kernel(op)
