"""Checks a contender on every rank, and then times it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit import pack
from sennit.bench.comm.ranks import Ranks
from sennit.bench.report import Result
from sennit.comm import Communicator

Function = Callable[[Communicator, Any], Any]

PEER_TOLERANCE = 2e-2  # relative L2, since a peer may round after each term

_SAMPLE_BYTES = 32 << 30  # some tens of milliseconds of a GPU
_FEWEST_CALLS = 4


@dataclass(frozen=True)
class Options:
    peers: bool = True
    each_kernel: bool = False
    table: pack.StrPath | None = None  # for the best kernel's row


@dataclass(frozen=True)
class Trial:
    """One shape of one collective."""

    ranks: Ranks
    copies: Sequence[Sequence[Any]]  # for each rank
    error: Callable[[int, Any], float]  # of a rank's result from its first copy
    bytes_moved: int  # by this process in one call
    outputs: Sequence[Tensor] = ()  # that contenders share, so that one might pass on the last one's result

    def measure(self, function: Function, tolerance: float = 0) -> Result:
        error = self._largest_error(function)
        if error > tolerance:
            return Result(failure=f"its error is {error:.1e}, past {tolerance:.1e}")
        count = min(self.ranks.calls, max(_SAMPLE_BYTES // self.bytes_moved, _FEWEST_CALLS))
        return Result(self.ranks.time(function, self.copies, count), {"output": error})

    def measure_each_kernel(
        self, function: Function, op: str, shape: pack.Shape, options: Options
    ) -> dict[str, Result]:
        if not options.each_kernel:
            return {}
        call, results = pack.Call(op, shape, device=self.ranks.device.index), {}
        for kernel in pack.explain(call)["candidates"]:
            with pack.force(op, kernel):
                results[kernel] = self.measure(function)
        times = {kernel: result.microseconds for kernel, result in results.items() if result.microseconds}
        if times and options.table and self.ranks.comms[0].rank == 0:
            best = min(times, key=times.__getitem__)
            pack.record(call, best, times[best], options.table)
        return {short_name(op, kernel): result for kernel, result in results.items()}

    def _largest_error(self, function: Function) -> float:
        for output in self.outputs:
            output.fill_(torch.nan)
        outputs = self.ranks.run(function, [own[0] for own in self.copies])
        errors = [self.error(comm.rank, own) for comm, own in zip(self.ranks.comms, outputs, strict=True)]
        return self.ranks.largest(float(torch.tensor(errors).max()))


def short_name(op: str, kernel: str) -> str:
    return kernel.removeprefix(f"{op.replace('.', '_')}_")
