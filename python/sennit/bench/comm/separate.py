"""A fused boundary's work as separate calls, by Sennit's collectives or by `torch.distributed`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sennit import fp8, mhc
from sennit.bench.comm import operands
from sennit.bench.mhc.problem import GROUPS, Inputs
from sennit.comm import Communicator
from sennit.mhc import Boundary, Quant

_ALIGNMENT = 16  # of the collectives' fastest rows, and of the boundary's outputs


def boundary(call: Callable[..., Boundary], inputs: Inputs, x: Tensor, **options: Any) -> Boundary:
    return call(x, *inputs[1:8], pre_mix=inputs.pre_mix, quant=inputs.quant, **options)


class Distributed:
    """Stands in for a communicator. It splits evenly along the first dimension."""

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)  # in place, which spares it a copy
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // dist.get_world_size(), *x.shape[1:])
        dist.reduce_scatter_tensor(out, x)
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) * dist.get_world_size(), *x.shape[1:])
        dist.all_gather_into_tensor(out, x)
        return out


def two_calls(comm: Communicator | Distributed, inputs: Inputs, **options: Any) -> Boundary:
    return boundary(mhc.post_pre, inputs, comm.all_reduce(inputs.x), **options)


@dataclass(frozen=True)
class Packing:
    """A rank's FP8 values and then its scales, in one buffer that the boundary fills and one call gathers."""

    hidden: int
    quant: Quant

    def length(self, tokens: int) -> int:
        return math.ceil((tokens * self.hidden + self._scale_bytes(tokens)) / _ALIGNMENT) * _ALIGNMENT

    def views(self, buffer: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        values, scales = buffer[: tokens * self.hidden], buffer[tokens * self.hidden :]
        return (
            values.view(fp8.e4m3(buffer.device)).view(tokens, self.hidden),
            scales[: self._scale_bytes(tokens)].view(self._scale_type).view(tokens, self._groups),
        )

    def unpack(self, gathered: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """With copies, which are for the check alone."""
        parts = gathered.split([self.length(size) for size in sizes])
        values, scales = zip(*map(self.views, parts, sizes), strict=True)
        return _joined(values), _joined(scales)

    @property
    def _groups(self) -> int:
        return self.hidden // GROUPS[self.quant]

    @property
    def _scale_type(self) -> torch.dtype:
        return torch.float32 if self.quant == "1x128" else torch.float8_e8m0fnu

    def _scale_bytes(self, tokens: int) -> int:
        return tokens * self._groups * self._scale_type.itemsize


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def three_calls(comm: Communicator | Distributed, inputs: Inputs, sizes: Sequence[int]) -> Boundary:
    """With `quant`, `y_fp8` is every rank's packed buffer, which nothing pays to put in order."""
    own, buffer = _own_tokens(comm, inputs, sizes)
    if inputs.quant is None:
        assert own.y is not None
        return own._replace(y=comm.all_gather(own.y, **operands.sizes_option(sizes)))
    assert buffer is not None
    lengths = [Packing(inputs.x.shape[1], inputs.quant).length(size) for size in sizes]
    return own._replace(y_fp8=comm.all_gather(buffer, **operands.sizes_option(lengths)), y_scale=None)


def four_calls(comm: Communicator, inputs: Inputs, sizes: Sequence[int]) -> Boundary:
    """It gathers the values and then the scales, and so gives tensors that a product can take."""
    own, _ = _own_tokens(comm, inputs, sizes)
    assert own.y_fp8 is not None
    assert own.y_scale is not None
    split = operands.sizes_option(sizes)
    return own._replace(
        y_fp8=comm.all_gather(own.y_fp8, **split), y_scale=comm.all_gather(own.y_scale, **split)
    )


def _own_tokens(
    comm: Communicator | Distributed, inputs: Inputs, sizes: Sequence[int]
) -> tuple[Boundary, Tensor | None]:
    """Its scales are row-major, since a gather would first have to copy the usual ones."""
    x = comm.reduce_scatter(inputs.x, **operands.sizes_option(sizes))
    if inputs.quant is None:
        return boundary(mhc.post_pre, inputs, x), None
    packing = Packing(x.shape[1], inputs.quant)
    buffer = x.new_empty(packing.length(len(x)), dtype=torch.uint8)
    out: list[Any] = [*[None] * 5, *packing.views(buffer, len(x))]
    return boundary(mhc.post_pre, inputs, x, return_y=False, out=Boundary(*out)), buffer
