"""Which of one group's collectives Sennit serves. Each call returns None where it stays the engine's.

All ranks must choose alike, so the choice rests on what they share: the type and the whole tensor's size,
and never a stride, an address or a stream.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit import mhc
from sennit._runtime import fp8_types
from sennit.comm import Communicator
from sennit.integrations._stream_order import StreamOrder

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = KINDS = ("all-reduce", "all-gather", "reduce-scatter")

# Past this a fused boundary is two launches anyway, and the plain one can update the residual in place.
_MOST_FUSED_BYTES = 1 << 20

Sizes = Sequence[int] | None


class Collectives:
    """`limits` has the bytes of the largest whole tensor that is served, for each kind that is.

    No limit is past the communicator's `max_bytes`, so every call that is served takes the direct route.
    """

    def __init__(self, comm: Communicator, limits: Mapping[str, int]) -> None:
        self.comm, self.limits = comm, dict(limits)
        self._turn = StreamOrder().turn if comm.device.type == "cuda" else contextlib.nullcontext

    def release(self) -> None:
        """Unlike `Communicator.close` it waits for no rank, since an engine also ends when one has died."""
        if self.limits:
            self.limits = {}
            del self.comm

    def reduces(self, x: Tensor) -> bool:
        return self._can_take(ALL_REDUCE, x) and 0 < x.nbytes <= self.limits[ALL_REDUCE]

    def fuses(self, x: Tensor) -> bool:
        return self.reduces(x) and x.nbytes <= _MOST_FUSED_BYTES

    def gathers(self, x: Tensor, dim: int, sizes: Sizes) -> bool:
        if not (self._can_take(ALL_GATHER, x) and -x.dim() <= dim < x.dim()):
            return False
        others = list(x.shape)
        length = others.pop(dim)
        whole = length * self.comm.world_size if sizes is None else sum(sizes)
        return 0 < whole * math.prod(others) * x.element_size() <= self.limits[ALL_GATHER]

    def all_reduce(self, x: Tensor) -> Tensor | None:
        if not self.reduces(x):
            return None
        with self._turn():
            return self.comm.all_reduce(x)

    def all_gather(
        self, x: Tensor, dim: int = 0, sizes: Sizes = None, out: Tensor | None = None
    ) -> Tensor | None:
        return self._run(self.comm.all_gather, x, dim, sizes, out) if self.gathers(x, dim, sizes) else None

    def reduce_scatter(
        self, x: Tensor, dim: int = 0, sizes: Sizes = None, out: Tensor | None = None
    ) -> Tensor | None:
        if not (self._can_take(REDUCE_SCATTER, x) and 0 < x.nbytes <= self.limits[REDUCE_SCATTER]):
            return None
        return self._run(self.comm.reduce_scatter, x, dim, sizes, out)

    def post_pre(self, *inputs: Any, **options: Any) -> mhc.Boundary:
        with self._turn():
            return self.comm.post_pre(*inputs, **options)

    def _can_take(self, kind: str, x: Tensor) -> bool:
        """A trace would fix the choice for every size. The engines' own ops ask again as they run."""
        return (
            not torch.compiler.is_compiling()
            and kind in self.limits
            and x.device == self.comm.device
            and (kind == ALL_GATHER or x.dtype in fp8_types.WIDE)
        )

    def _run(
        self, call: Callable[..., Tensor], x: Tensor, dim: int, sizes: Sizes, out: Tensor | None
    ) -> Tensor:
        """NCCL lets `out` overlap `x`, and the engines use that."""
        with self._turn():
            if out is None or out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr():
                return call(x, dim, sizes=sizes, out=out)
            return out.copy_(call(x, dim, sizes=sizes))
