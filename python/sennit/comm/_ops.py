"""The collectives' torch ops."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import calls, dispatch, schemas, torch_private
from sennit._runtime.ops import DECLARED

Sizes = list[int] | None  # each rank's length along the split dimension

# As in the C ABI.
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, POST_PRE, POST_PRE_SHARDED = range(5)
NAMES = ("all_reduce", "all_gather", "reduce_scatter", "post_pre", "post_pre_sharded")
PLAIN = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, REDUCE_SCATTER)  # what each starts with
_LARGEST_SIZE = 2**31 - 1

OPS = [DECLARED[f"sennit_comm_{name}"] for name in NAMES]
AGREE = DECLARED["sennit_comm_agree"]
SPOIL = DECLARED["sennit_comm_spoil"]

for _collective in OPS:  # every rank must make each call, whether or not it uses the result
    torch_private.keep_in_order(_collective.op)


def expect_summable(op: int, x: Tensor) -> None:
    """As the C ABI checks it, for a call that does not get there, or not until the compiled code runs."""
    if op != ALL_GATHER and x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x: expected bfloat16 or float16 or float32, got {type_name(x)}")


def expect_dim(dim: object) -> None:
    if not isinstance(dim, int):
        raise TypeError(f"dim: expected an integer, got {type(dim).__name__}")


def split_dimension(x: Tensor, dim: int) -> int:
    """`dim`, counted from the front."""
    if not -x.dim() <= dim < x.dim():
        output_shape(ALL_GATHER, x, dim, 1)  # refuses it
    return dim % x.dim()


def expect_sizes(sizes: Any, world_size: int) -> list[int]:
    """As a list. A compiled call looks at their values only as it runs."""
    is_listed = isinstance(sizes, (list, tuple, Sequence)) and not isinstance(sizes, (str, bytes))
    if not is_listed and not (hasattr(sizes, "__array_interface__") and sizes.ndim == 1):
        raise TypeError(f"sizes: expected a sequence of integers, got {type(sizes).__name__}")
    if len(sizes) != world_size:
        raise ValueError(f"sizes: expected one for each of the {world_size} ranks, got {len(sizes)}")
    listed: list[Any] = [size if isinstance(size, (int, torch.SymInt)) else _integer(size) for size in sizes]
    if not torch.compiler.is_compiling() and (min(listed) < 0 or max(listed) > _LARGEST_SIZE):
        raise ValueError(f"sizes: expected each from 0 to {_LARGEST_SIZE}, got {listed}")
    return listed


def _integer(size: Any) -> int:
    if isinstance(size, Tensor) or not hasattr(size, "__index__"):  # reading a tensor may wait for a device
        raise TypeError(f"sizes: expected a sequence of integers, got one that holds {type(size).__name__}")
    return operator.index(size)


def output_shape(
    op: int, x: Tensor, dim: int, world_size: int, rank: int = 0, sizes: Sizes = None
) -> list[int]:
    """Of the collective that `op` starts with."""
    expect_summable(op, x)
    if PLAIN[op] == ALL_REDUCE:
        return list(x.shape)
    return OPS[PLAIN[op]].shape("out", x=x, dim=dim, world_size=world_size, rank=rank, sizes=sizes)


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
