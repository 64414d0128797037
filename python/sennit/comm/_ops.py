"""The collectives' torch ops."""

import torch
from torch import Tensor

from sennit._runtime import calls, dispatch, schemas, torch_private
from sennit._runtime.ops import DECLARED

# As in the C ABI.
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, POST_PRE = range(4)
NAMES = ("all_reduce", "all_gather", "reduce_scatter", "post_pre")

OPS = [DECLARED[f"sennit_comm_{name}"] for name in NAMES]
AGREE = DECLARED["sennit_comm_agree"]
SPOIL = DECLARED["sennit_comm_spoil"]

for _collective in OPS:  # every rank must make each call, whether or not it uses the result
    torch_private.keep_in_order(_collective.op)


def expect_summable(op: int, x: Tensor) -> None:
    """As the C ABI checks it, for a call that does not get there, or not until the compiled code runs."""
    if op != ALL_GATHER and x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x: expected bfloat16 or float16 or float32, got {type_name(x)}")


def output_shape(op: int, x: Tensor, dim: int, world_size: int) -> list[int]:
    expect_summable(op, x)
    if op in (ALL_REDUCE, POST_PRE):
        return list(x.shape)
    return OPS[op].shape("out", x=x, dim=dim, world_size=world_size)


def expect_output(out: object, x: Tensor, shape: list[int]) -> Tensor:
    out = calls.expect_tensor("out", out, x.dtype)
    if list(out.shape) != shape:
        raise ValueError(f"out: expected shape {shape}, got {list(out.shape)}")
    if out.device != x.device:
        raise ValueError(f"out: expected it on {x.device}, where x is, got {out.device}")
    return out


def _copy_into(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


_COPY_E8M0 = schemas.define(
    "_copy_e8m0(Tensor x, Tensor(a!) out) -> ()",
    _copy_into,
    lambda *_: torch_private.unwrap_fills_of_any_type(),
)
dispatch.register(_COPY_E8M0)


def copy_to(out: Tensor, x: Tensor) -> Tensor:
    """Inductor cannot always generate a copy of e8m0, so an op makes that."""
    if x.dtype != torch.float8_e8m0fnu:
        return out.copy_(x)
    calls.call(_COPY_E8M0, (x, out))
    return out


def type_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")
