"""The mHC torch ops, with the shapes of their results for tracing."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit._runtime import autograd, calls, fp8_types
from sennit.mhc import _autograd

POST_PRE: calls.Op = torch.ops.sennit.sennit_mhc_post_pre.default
POST_PRE_OUT: calls.Op = torch.ops.sennit.sennit_mhc_post_pre_out.default
PRE: calls.Op = torch.ops.sennit.sennit_mhc_pre.default
PRE_OUT: calls.Op = torch.ops.sennit.sennit_mhc_pre_out.default
EXPAND_PRE: calls.Op = torch.ops.sennit.sennit_mhc_expand_pre.default
EXPAND_PRE_OUT: calls.Op = torch.ops.sennit.sennit_mhc_expand_pre_out.default
POST: calls.Op = torch.ops.sennit.sennit_mhc_post.default
POST_OUT: calls.Op = torch.ops.sennit.sennit_mhc_post_out.default
HEAD: calls.Op = torch.ops.sennit.sennit_mhc_head.default
HEAD_OUT: calls.Op = torch.ops.sennit.sennit_mhc_head_out.default

# The ops' `quant` argument.
NO_QUANT, QUANT_1X128, QUANT_1X32 = range(3)
SCALE_TYPES = {QUANT_1X128: torch.float32, QUANT_1X32: torch.float8_e8m0fnu}

FIELDS = ("residual", "pre_mix", "post_mix", "comb_mix", "y", "y_fp8", "y_scale")

_MOST_STREAMS = 8
_SCALE_PADDING = 4


class Sizes(NamedTuple):
    """What a call's results are made from. It follows the binding, which allocates for eager calls."""

    like: Tensor
    leading: tuple[int, ...]
    streams: int
    hidden: int


def sizes_of_residual(residual: Tensor) -> Sizes:
    shape = tuple(calls.expect_tensor("residual", residual).shape)
    if len(shape) < 2 or not 1 <= shape[-2] <= _MOST_STREAMS:
        raise ValueError(
            f"residual: expected shape [..., streams, hidden] with 1 to {_MOST_STREAMS} streams, "
            f"got {list(shape)}"
        )
    return Sizes(residual, shape[:-2], shape[-2], shape[-1])


def sizes_of_expanded(x: Tensor, fn: Tensor) -> Sizes:
    shape = tuple(calls.expect_tensor("x", x).shape)
    if not shape:
        raise ValueError("x: expected shape [..., hidden], got []")
    if calls.expect_tensor("fn", fn).dim() == 2:
        for n in range(1, _MOST_STREAMS + 1):
            if fn.shape[0] == n * (n + 2):
                return Sizes(x, shape[:-1], n, shape[-1])
    raise ValueError(
        f"fn: expected shape [n (n + 2), n hidden] for 1 to {_MOST_STREAMS} streams, got {list(fn.shape)}"
    )


def first_stream(sizes: Sizes) -> Tensor:
    """The pre mix that a shifted model starts with."""
    pre_mix = sizes.like.new_zeros((*sizes.leading, sizes.streams), dtype=torch.float32)
    pre_mix[..., 0].fill_(1)
    return pre_mix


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


def wanted_fields(quant: int, return_y: bool) -> tuple[bool, ...]:
    """Which fields of a Boundary a call returns."""
    return (True, True, True, True, return_y, quant != NO_QUANT, quant != NO_QUANT)


def allocate(field: str, sizes: Sizes, quant: int = NO_QUANT) -> Tensor:
    """An uninitialised field of a Boundary."""
    like, leading, streams, hidden = sizes
    if field == "y_scale" and quant == QUANT_1X128:
        strides = [math.prod([max(size, 1) for size in leading[d + 1 :]]) for d in range(len(leading))]
        column = (math.prod(leading) + _SCALE_PADDING - 1) // _SCALE_PADDING * _SCALE_PADDING
        shape = (*leading, (hidden + 127) // 128)
        return like.new_empty_strided(shape, (*strides, column), dtype=SCALE_TYPES[quant])
    trailing, dtype = {
        "residual": ((streams, hidden), like.dtype),
        "pre_mix": ((streams,), torch.float32),
        "post_mix": ((streams,), torch.float32),
        "comb_mix": ((streams, streams), torch.float32),
        "y": ((hidden,), like.dtype),
        "y_fp8": ((hidden,), fp8_types.own(like.device)[0]),
        "y_scale": (((hidden + 31) // 32,), SCALE_TYPES[QUANT_1X32]),
    }[field]
    return like.new_empty((*leading, *trailing), dtype=dtype)


def boundary(arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    if "residual" in arguments:
        sizes = sizes_of_residual(arguments["residual"])
    else:
        sizes = sizes_of_expanded(arguments["x"], arguments["fn"])
    quant = arguments["quant"]
    wanted = zip(FIELDS, wanted_fields(quant, arguments["return_y"]), strict=True)
    results = tuple(allocate(field, sizes, quant) if present else None for field, present in wanted)
    return results if "x" in arguments else results[1:]


def _single(field: str, arguments: dict[str, Any]) -> Tensor:
    return allocate(field, sizes_of_residual(arguments["residual"]))


def _register(op: calls.Op, out_op: calls.Op, results: Callable[[dict[str, Any]], object]) -> None:
    calls.register_fake(op, results)
    calls.register_fake(out_op, lambda _: None)
    autograd.BACKWARD_PASSES[op] = _autograd.SennitMhc


_register(POST_PRE, POST_PRE_OUT, boundary)
_register(PRE, PRE_OUT, boundary)
_register(EXPAND_PRE, EXPAND_PRE_OUT, boundary)
_register(POST, POST_OUT, functools.partial(_single, "residual"))
_register(HEAD, HEAD_OUT, functools.partial(_single, "y"))
