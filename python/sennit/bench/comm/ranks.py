"""The ranks that one process of `sennit bench comm` drives."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from sennit.bench import timer
from sennit.bench.comm import green_contexts
from sennit.comm import Communicator

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")

_TIMEOUT_IN_ONE_PROCESS = 5.0


@dataclass(frozen=True)
class Ranks:
    comms: Sequence[Communicator]
    streams: Sequence[torch.cuda.Stream | None]
    backend: str | None  # of torch.distributed, where the others are processes
    calls: int = 128  # in a sample, unless they are large
    samples: int = 9

    @property
    def device(self) -> torch.device:
        return self.comms[0].device

    @property
    def world_size(self) -> int:
        return self.comms[0].world_size

    def run(
        self, function: Callable[[Communicator, Inputs], Outputs], inputs: Sequence[Inputs]
    ) -> list[Outputs]:
        """One call on each rank, finished."""
        self._synchronize()
        outputs = []
        for comm, stream, own in zip(self.comms, self.streams, inputs, strict=True):
            with torch.inference_mode(), torch.cuda.stream(stream):
                outputs.append(function(comm, own))
        self._synchronize()
        return outputs

    def time(
        self,
        function: Callable[[Communicator, Inputs], object],
        copies: Sequence[Sequence[Inputs]],
        count: int,
    ) -> float:
        """`copies` holds, for each rank, the inputs to rotate over. A sample has at least `count` calls."""
        calls = [
            [functools.partial(function, comm, inputs) for inputs in own]
            for comm, own in zip(self.comms, copies, strict=True)
        ]
        microseconds = timer.measure_in_step(list(zip(self.streams, calls, strict=True)), count, self.samples)
        self._synchronize()
        return self.largest(microseconds)

    def largest(self, value: float) -> float:
        """Over all processes, so that they all decide alike. A NaN counts as infinite."""
        values = torch.tensor([value], dtype=torch.float64, device=self.device).nan_to_num(torch.inf)
        if self.backend is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return float(values)

    def _synchronize(self) -> None:
        for comm in self.comms:
            if comm.device.type == "cuda":
                torch.cuda.synchronize(comm.device)
            comm.check()


@contextlib.contextmanager
def launched(device: torch.device, max_bytes: int) -> Iterator[Ranks]:
    """This process's rank under torchrun."""
    gpu = device.type == "cuda"
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(backend)
    try:
        with Communicator(device=device, max_bytes=max_bytes) as comm:
            yield Ranks([comm], [torch.cuda.Stream() if gpu else None], backend)
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def on_one_gpu(device: torch.device, count: int, max_bytes: int) -> Iterator[Ranks]:
    comms = Communicator.local([device] * count, max_bytes=max_bytes, timeout=_TIMEOUT_IN_ONE_PROCESS)
    with contextlib.ExitStack() as stack:
        yield Ranks(
            [stack.enter_context(comm) for comm in comms],
            green_contexts.disjoint_streams(device, count),
            None,
        )
