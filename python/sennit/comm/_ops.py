"""The collectives' torch ops, with the shapes of their results for tracing."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from sennit._runtime import calls
from sennit.mhc import _ops as mhc_ops

# As in the C ABI.
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, POST_PRE = range(4)
NAMES = ("all_reduce", "all_gather", "reduce_scatter", "post_pre")

OPS: list[calls.Op] = [getattr(torch.ops.sennit, f"sennit_comm_{name}").default for name in NAMES]
OUT_OPS: list[calls.Op] = [getattr(torch.ops.sennit, f"sennit_comm_{name}_out").default for name in NAMES]
AGREE: calls.Op = torch.ops.sennit.sennit_comm_agree.default
SPOIL: calls.Op = torch.ops.sennit.sennit_comm_spoil.default


def output_shape(op: int, x: Tensor, dim: int, world_size: int) -> list[int]:
    """It follows the C ABI's checks, for the calls that do not reach them."""
    if op != ALL_GATHER and x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x: expected bfloat16 or float16 or float32, got {type_name(x)}")
    shape = list(x.shape)
    if op in (ALL_REDUCE, POST_PRE):
        return shape
    if not shape:
        raise ValueError("x: expected shape [..., size, ...], got []")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim: expected {-len(shape)} to {len(shape) - 1}, got {dim}")
    if op == REDUCE_SCATTER and shape[dim] % world_size != 0:
        raise ValueError(
            f"x: expected dimension {dim % len(shape)} to be a multiple of the {world_size} ranks, "
            f"got shape {shape}"
        )
    shape[dim] = shape[dim] * world_size if op == ALL_GATHER else shape[dim] // world_size
    return shape


def expect_output(out: object, x: Tensor, shape: list[int]) -> Tensor:
    out = calls.expect_tensor("out", out, x.dtype)
    if list(out.shape) != shape:
        raise ValueError(f"out: expected shape {shape}, got {list(out.shape)}")
    if out.device != x.device:
        raise ValueError(f"out: expected it on {x.device}, where x is, got {out.device}")
    return out


def type_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def keep_in_order(op: Any) -> None:
    """Stops the compiler from moving a collective, or dropping one whose result this rank does not use."""
    torch.library._register_effectful_op(op, EffectType.ORDERED)


def _result(op: int, arguments: dict[str, Any]) -> Tensor:
    x: Tensor = arguments["x"]
    return x.new_empty(output_shape(op, x, arguments.get("dim", 0), arguments.get("world_size", 1)))


for _op in range(len(NAMES)):
    calls.register_fake(OPS[_op], mhc_ops.boundary if _op == POST_PRE else functools.partial(_result, _op))
    calls.register_fake(OUT_OPS[_op], lambda _: None)
    keep_in_order(OPS[_op])
