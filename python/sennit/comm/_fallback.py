"""The same calls through `torch.distributed`, once all ranks are known to make them."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from sennit._runtime.rendezvous import Rendezvous
from sennit.comm import _ops as ops
from sennit.comm._ops import Sizes
from sennit.comm._peers import Peers
from sennit.comm._replay_guard import ReplayGuard


class Fallback:
    """`peers` is given where smaller calls go through them: a rank that disagrees is then found there."""

    def __init__(
        self, group: dist.ProcessGroup, rendezvous: Rendezvous, device: torch.device, peers: Peers | None
    ) -> None:
        self.guard = ReplayGuard(device) if peers is None and device.type == "cuda" else None
        self._skipped = 0
        self._group = group
        self._rendezvous = rendezvous
        self._device = device
        self._peers = peers

    def skip(self) -> None:
        self._skipped += 1
        if self.guard is not None:
            self.guard.skip()

    def run(self, op: int, x: Tensor, dim: int, sizes: Sizes, out: Tensor | None = None) -> Tensor:
        if x.device != self._device:
            raise ValueError(f"x: expected it on {self._device}, where the communicator is, got {x.device}")
        shape = ops.output_shape(op, x, dim, self._rendezvous.world_size, self._rendezvous.rank, sizes)
        out = x.new_empty(shape) if out is None else ops.expect_output(out, x, shape)
        self._rendezvous.check()
        if self.guard is not None:
            self.guard.check()
        if x.numel() == out.numel() == 0:
            self.skip()
            return out
        if sizes is not None and min(sizes) == max(sizes):
            sizes = None
        self._agree(op, x, dim, sizes, out)
        try:
            if ops.PLAIN[op] == ops.ALL_REDUCE:
                self._all_reduce(x, out)
            elif sizes is None:
                (self._all_gather if op == ops.ALL_GATHER else self._reduce_scatter)(x, dim % x.dim(), out)
            else:
                uneven = self._gather_padded if op == ops.ALL_GATHER else self._scatter_padded
                uneven(x.movedim(dim, 0), sizes, out.movedim(dim, 0))
        except RuntimeError as error:
            raise self._rendezvous.fail(f"{ops.NAMES[op]} failed in torch.distributed ({error})") from error
        return out

    def _agree(self, op: int, x: Tensor, dim: int, sizes: Sizes, out: Tensor) -> None:
        if self._peers is not None:
            ops.AGREE.dispatch((x, self._peers.id, dim, op, sizes))
            # NCCL would wait for a rank that took the other route, so learn the verdict first.
            # A capture runs nothing, and there the hosts compare their calls.
            if not _is_captured(x):
                if x.is_cuda:
                    torch.cuda.current_stream(x.device).synchronize()
                self._peers.check()
                return
        alike = out if op == ops.ALL_GATHER and sizes is not None else x  # on all ranks
        call = f"{ops.NAMES[op]} of {alike.nbytes} bytes of {ops.type_name(x)} in shape {list(alike.shape)}"
        if ops.PLAIN[op] != ops.ALL_REDUCE:
            call += f" along dimension {dim % x.dim()}"
        if sizes is not None:
            call += f" with sizes {sizes}"
        skipped = f" after {self._skipped} empty or refused calls" if self._skipped else ""
        captured = " in a capture" if _is_captured(x) else ""
        self._rendezvous.exchange(call + skipped + captured)
        self._skipped = 0
        if self.guard is not None:
            self.guard.compare(call, self._group)

    def _finish(self, work: dist.Work | None, result: Tensor) -> None:
        """A replay runs the collective whatever the comparison found. `result` is contiguous."""
        if work is not None:
            work.wait(timedelta(seconds=self._rendezvous.timeout))
        if self.guard is not None:
            self.guard.spoil(result)
        elif self._peers is not None and _is_captured(result):
            ops.SPOIL.dispatch((result, self._peers.id))

    @property
    def _blocks(self) -> bool:
        """Whether to wait here, with a bound. On a GPU the call is queued on the current stream."""
        return self._device.type == "cpu"

    def _all_reduce(self, x: Tensor, out: Tensor) -> None:
        total = out.copy_(x) if out.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        self._finish(dist.all_reduce(total, group=self._group, async_op=self._blocks), total)
        out.copy_(total)

    def _all_gather(self, x: Tensor, dim: int, out: Tensor) -> None:
        parts = out.unflatten(dim, (self._rendezvous.world_size, -1)).movedim(dim, 0)
        dense = parts if parts.is_contiguous() else x.new_empty(parts.shape)
        joined, own = (_flat(tensor).view(torch.uint8) for tensor in (dense, x))
        self._finish(dist.all_gather_into_tensor(joined, own, self._group, self._blocks), joined)
        parts.copy_(dense)

    def _reduce_scatter(self, x: Tensor, dim: int, out: Tensor) -> None:
        parts = x.unflatten(dim, (self._rendezvous.world_size, -1)).movedim(dim, 0)
        dense = out if out.is_contiguous() else x.new_empty(out.shape)
        work = dist.reduce_scatter_tensor(
            _flat(dense), _flat(parts), group=self._group, async_op=self._blocks
        )
        self._finish(work, dense)
        out.copy_(dense)

    # These two split the first dimension. Gloo has no uneven collectives, so parts are padded to the longest.

    def _gather_padded(self, x: Tensor, sizes: list[int], out: Tensor) -> None:
        own = x.new_zeros(max(sizes), *x.shape[1:])
        own[: len(x)].copy_(x)
        padded = own.new_empty(len(sizes), *own.shape)
        self._all_gather(own, 0, padded.flatten(0, 1))
        for part, rows in zip(out.split(sizes), padded, strict=True):
            part.copy_(rows[: len(part)])

    def _scatter_padded(self, x: Tensor, sizes: list[int], out: Tensor) -> None:
        padded = x.new_zeros(len(sizes), max(sizes), *x.shape[1:])
        for part, rows in zip(x.split(sizes), padded, strict=True):
            rows[: len(part)].copy_(part)
        own = x.new_empty(padded.shape[1:])
        self._reduce_scatter(padded.flatten(0, 1), 0, own)
        out.copy_(own[: len(out)])


def _is_captured(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()


def _flat(tensor: Tensor) -> Tensor:
    """With a stride of 1, which a lone element need not have."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))
