"""Tries a few splits on the user's own step."""

import contextlib
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from sennit.partition._backward import route_backward
from sennit.partition._buckets import route_buckets
from sennit.partition._handle import Handle
from sennit.partition._ranks import Ranks
from sennit.partition._report import device_of
from sennit.partition._split import Partition, available, split

Router = Callable[[Partition, Partition], Iterable[Handle]]

_GPU_SIZES = (8, 16, 20, 28)  # the last two can take an H100's scattered SMs
_CPU_SIZES = (1, 2, 4)


@dataclass(frozen=True)
class Trial:
    sizes: tuple[int, int] | None  # the SMs granted to communication and to backward; None for no split
    milliseconds: float

    def __str__(self) -> str:
        return "no split" if self.sizes is None else f"{self.sizes[0]} + {self.sizes[1]}"


@dataclass(frozen=True)
class Search:
    """The trials, of which the first has no split. Printing it gives a table."""

    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.milliseconds)

    def __str__(self) -> str:
        rows = (f"{trial!s:>10}  {trial.milliseconds:9.2f} ms" for trial in self.trials)
        return "\n".join((*rows, f"fastest: {self.best}"))


def search(
    step: Callable[[], object],
    model: nn.Module,
    sizes: Sequence[int] | None = None,
    *,
    route: Router | None = None,
    steps: int = 10,
    warmup: int = 3,
    group: dist.ProcessGroup | None = None,
) -> Search:
    """Times `step` with no split, then with each of `sizes` SMs for communication and the rest for backward.

    By default all of `model`'s backward is routed, and all its buckets if it is a DDP model. To choose, give
    `route(comm_part, compute_part)`, which returns its handles. A trial is the median of `steps` calls after
    `warmup` more, and they all count as training. No route or partition is left behind.

    With DDP, FSDP or DTensor every rank calls this, and gets the slowest rank's times. If `step` communicates
    by other means, give its ranks as `group`.

    Raises:
        ValueError: nothing was routed, or the ranks would not make the same trials.
    """
    if not callable(step):
        raise TypeError(f"step: expected a function that runs one step, got {type(step).__name__}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if route is not None and not callable(route):
        raise TypeError(f"route: expected a function or None, got {type(route).__name__}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group: expected a ProcessGroup or None, got {type(group).__name__}")
    for name, value, least in (("steps", steps, 1), ("warmup", warmup, 0)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name}: expected an integer of at least {least}, got {value!r}")
    device = device_of(model)
    if device is None:
        raise ValueError("model: expected it to have parameters, got none")
    ranks = Ranks(model, device, group)
    if route is None and ranks.is_sharded and not ranks.replicated:
        raise ValueError(
            f"model: nothing was routed, since this {type(model).__name__} is sharded, and only DDP's "
            "communication is routed by default. Give `route`, to choose what runs on each partition"
        )

    def route_everything(comm_part: Partition, compute_part: Partition) -> Iterable[Handle]:
        yield route_backward(model, compute_part)
        for ddp in ranks.replicated:
            yield route_buckets(ddp, comm_part, lambda _: True)

    def measure() -> float:
        samples = [_milliseconds(step, device) for _ in range(warmup + steps)]
        return ranks.largest([statistics.median(samples[warmup:])])[0]

    granted = _agreed(ranks, device, sizes, warmup + steps)  # first, so that a wrong size costs no step
    trials = [Trial(None, measure())]
    for size in granted:
        with contextlib.ExitStack() as stack:
            comm_part, compute_part = map(stack.enter_context, split(device, [size, None]))
            for handle in (route or route_everything)(comm_part, compute_part):
                stack.enter_context(handle)
            trials.append(Trial((comm_part.sm_count, compute_part.sm_count), measure()))
        communicated, computed = ranks.largest([comm_part._was_used, compute_part._was_used])
        if not communicated and not computed:
            raise ValueError(
                "step: nothing was routed, so the splits cannot be compared. It must run the forward and "
                "backward of what is routed, and not replay a graph that was captured earlier"
            )
        if route is None and ranks.replicated and not communicated:
            raise ValueError(
                "step: nothing was routed to the partition for communication: it reduced no bucket"
            )
    return Search(tuple(trials))


def _agreed(ranks: Ranks, device: torch.device, sizes: Sequence[int] | None, steps: int) -> list[int]:
    """The sizes to try. Ranks that made different trials would compare unlike things, or hang."""
    try:
        granted = _granted(device, sizes)
    except Exception:
        ranks.largest([-1, 1])  # no digest is negative, so the others fail too
        raise
    plan = f"{granted} for {steps} steps each"
    digest = zlib.crc32(plan.encode())
    if ranks.largest([digest, -digest]) != [digest, -digest]:
        raise ValueError(f"sizes: the ranks differ. This one would try {plan}, and another would not")
    return granted


def _granted(device: torch.device, sizes: Sequence[int] | None) -> list[int]:
    """What each size is rounded to, without repeats."""
    if sizes is None:
        usual = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
        sizes = [size for size in usual if 2 * size <= available(device)] or usual[:1]
    if not isinstance(sizes, Sequence):
        raise TypeError(f"sizes: expected a list of SM counts, got {type(sizes).__name__}")
    if not sizes:
        raise ValueError("sizes: expected at least one, got none")
    granted = []
    for size in sizes:
        first, rest = split(device, [size, None])
        with first, rest:
            granted.append(first.sm_count)
    return list(dict.fromkeys(granted))


def _milliseconds(step: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1e3 * (time.perf_counter() - start)
