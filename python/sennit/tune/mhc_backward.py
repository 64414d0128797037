"""The launches of the mHC backward pass. `sennit explain` takes them, but they leave nothing to tune."""

import torch

from sennit import pack
from sennit.tune import Workload, mhc, refuse_lone_kernel

SHAPES = mhc.SHAPES


def prepare(op: str, shape: pack.Shape, device: torch.device) -> Workload:
    refuse_lone_kernel(op)
