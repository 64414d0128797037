"""Ranks in this process: threads on the CPU, and streams on disjoint SMs of a GPU."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import torch

from sennit.bench.comm.green_contexts import disjoint_streams
from sennit.comm import Communicator

MAX_BYTES = 4 << 20


@functools.cache
def gpu_streams():
    return disjoint_streams(torch.device("cuda", torch.cuda.current_device()), 8)


class Group:
    """On a GPU the ranks take turns on one thread, so a body must not wait for the device.

    Nor may it launch one of PyTorch's kernels for the first time after a collective: loading it would wait.
    """

    def __init__(self, device, world, max_bytes=MAX_BYTES, timeout=10, streams=None):
        self.device, self.world = device, world
        self.streams = (streams or gpu_streams())[:world] if device == "cuda" else None
        self.comms = Communicator.local([device] * world, max_bytes=max_bytes, timeout=timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for comm in self.comms:
            comm.close()

    def attempt(self, body):
        """What body(comm) returned on each rank, or the error that it or the communicator gave."""
        if self.streams is None:
            with ThreadPoolExecutor(self.world) as threads:
                outcomes = list(threads.map(functools.partial(_outcome, body), self.comms))
        else:
            torch.cuda.synchronize()
            outcomes = self._on_streams(functools.partial(_outcome, body))
            torch.cuda.synchronize()
        return [
            outcome if isinstance(outcome, Exception) else _outcome(Communicator.check, comm) or outcome
            for comm, outcome in zip(self.comms, outcomes, strict=True)
        ]

    def run(self, body):
        outcomes = self.attempt(body)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def register(self, tensors):
        for comm, tensor in zip(self.comms, tensors, strict=True):
            assert comm.register(tensor)
        return tensors

    def capture(self, body):
        """A graph of body(comm) for each rank, and what each returned."""
        torch.cuda.synchronize()
        return zip(*self._on_streams(lambda comm: capture(lambda: body(comm))), strict=True)

    def replay(self, graphs):
        """After what the current stream holds, and before what it is given next."""
        current = torch.cuda.current_stream()
        ready = current.record_event()
        for stream, graph in zip(self.streams, graphs, strict=True):
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in self.streams:
            current.wait_stream(stream)

    def _on_streams(self, body):
        results = []
        for comm, stream in zip(self.comms, self.streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(body(comm))
        return results


def capture(body):
    """On the current stream, and without the device-wide wait of torch.cuda.graph."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    gc.disable()  # collecting an earlier test's graph would spoil the capture
    try:
        return graph, body()
    finally:
        gc.enable()
        graph.capture_end()


def _outcome(body, comm):
    try:
        return body(comm)
    except (RuntimeError, TypeError, ValueError) as error:
        return error
