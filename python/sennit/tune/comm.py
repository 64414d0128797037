"""The collectives' default shapes. Timing one takes a group of ranks, so the benchmark tunes them."""

from typing import NoReturn

import torch

from sennit import pack, tune
from sennit.bench.comm import boundaries, collectives

SHAPES = {
    "ranks": [2, 8],
    "bytes": [14336, 229376, 3670016],
    "dtype": ["bf16"],
    "streams": [4],
    "hidden": [7168],
    "gather": ["y"],
    "tokens": [1, 64],
}


def prepare(op: str, shape: pack.Shape, device: torch.device) -> NoReturn:
    name = op.removeprefix("comm.")
    if name not in (*collectives.NAMES, *boundaries.TOKENS):
        tune.refuse_lone_kernel(op)
    command = f"sennit bench comm --collective {name} --table FILE"
    raise ValueError(f"{op}: it needs several ranks, so run `{command}` under torchrun")
