"""Compares the ranks' calls on the GPU, for a group with no direct route. The hosts do not see a replay."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

_FAILURE = (
    "ranks disagree: under graph replay they made different calls, or different numbers of empty ones. "
    "This communicator refuses further calls"
)

_captured: list["ReplayGuard"] = []  # a graph may use their few bytes for as long as the process lasts


class ReplayGuard:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self._skipped = torch.zeros((), dtype=torch.int64, device=device)
            self._failed = torch.zeros((), dtype=torch.bool, device=device)
            self._seen_failed = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        torch.cuda.current_stream(device).synchronize()  # the calls may come on any stream
        self._compares = self._is_reported = False

    def skip(self) -> None:
        self._keep_if_captured()
        self._skipped.add_(1)

    def compare(self, call: str, group: dist.ProcessGroup) -> None:
        """Before each call. It does nothing until one is captured, which all ranks do together."""
        self._compares |= self._keep_if_captured()
        if not self._compares:
            return
        own = torch.stack([self._skipped, torch.full_like(self._skipped, zlib.crc32(call.encode()))])
        everyone = own.new_empty(group.size(), len(own))
        dist.all_gather_into_tensor(everyone, own, group)
        self._failed |= (everyone != own).any()
        self._seen_failed.copy_(self._failed, non_blocking=True)

    def spoil(self, out: Tensor) -> None:
        """After each call. If the ranks have disagreed, its output becomes NaN."""
        if self._compares:
            out.unsqueeze(-1).view(torch.uint8).masked_fill_(self._failed, 0xFF)

    def check(self) -> None:
        if self._compares and self._seen_failed:
            self._is_reported = True
            raise RuntimeError(_FAILURE)

    def report(self) -> None:
        """`check`, unless that has raised before."""
        if not self._is_reported:
            self.check()

    def _keep_if_captured(self) -> bool:
        with torch.cuda.device(self.device):
            is_captured = torch.cuda.is_current_stream_capturing()
        if is_captured and self not in _captured:
            _captured.append(self)
        return is_captured


def report(index: int) -> None:
    """For `sennit.check`, on the GPU of that index."""
    for guard in _captured:
        if guard.device.index == index:
            guard.report()
