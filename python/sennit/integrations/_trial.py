"""The start-up check of Sennit's collectives against an engine's own, for their results and their speed.

Each step ends with an exchange over the engine's CPU group, and runs either Sennit's calls or the engine's.
So all ranks leave at the same step, and a failure of Sennit's leaves none of the engine's calls unpaired.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import sennit
from sennit import mhc
from sennit._runtime import torch_private
from sennit.bench import timer
from sennit.comm import Communicator
from sennit.integrations._collectives import ALL_GATHER, ALL_REDUCE, KINDS, REDUCE_SCATTER, Collectives

_MOST_BYTES = 16 << 20
_FRACTIONS = (256, 64, 16, 4, 1)  # of that, which are tried in turn
_TIMEOUT = 30.0  # the ranks have just met
_ROUNDS, _CALLS = 3, 5
_LARGEST_TERM = 15  # so that bf16 holds any sum of 8 ranks' integers, in whatever order it is taken
_STREAMS = 4

Call = Callable[[Tensor], Tensor]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Group:
    """One of an engine's groups. The trial has the model's rows, by which an engine may size its buffers."""

    name: str
    cpu_group: Any
    device_group: Any
    device: torch.device
    own: Mapping[str, Call]  # by kind, along the first dimension. Each may overwrite its input.
    hidden: int
    dtype: torch.dtype


class Verdict(NamedTuple):
    collectives: Collectives | None
    lines: list[str]  # for the log


class _ObstacleError(Exception):
    """Every rank raises it, with the same text."""


def declined(library: str, name: str, obstacle: str) -> Verdict:
    return Verdict(None, [f"Sennit leaves the {name} group's collectives to {library}, because {obstacle}."])


def run(library: str, group: Group, *, fused: bool = False) -> Verdict:
    """All ranks of the group call it together. With `fused` it checks the fused boundary too."""
    trial, limits, lines = _Trial(library, group), {}, []
    try:
        with trial.connected(_TIMEOUT) as comm:
            trial.check_uneven(comm)
            if fused:
                trial.check_boundary(comm)
            for kind in KINDS:
                limit, line = trial.race(comm, kind)
                limits.update({kind: limit} if limit else {})
                lines.append(line)
        if not limits:
            return Verdict(None, lines)
        # A step must outwait a rank that compiles a kernel, so it gets a communicator of its own.
        timeout = torch_private.group_timeout(group.device_group, torch.device(group.device.type))
        with trial.connected(timeout, keep=True) as comm:
            return Verdict(Collectives(comm, limits), lines)
    except _ObstacleError as obstacle:
        return declined(library, group.name, str(obstacle))


class _Trial:
    def __init__(self, library: str, group: Group) -> None:
        self._library, self._group = library, group
        self._rank, self._ranks = group.cpu_group.rank(), group.cpu_group.size()
        self._random = torch.Generator().manual_seed(self._rank)  # the engine's seed stays as it is

    @contextlib.contextmanager
    def connected(self, timeout: float, *, keep: bool = False) -> Iterator[Communicator]:
        group, made = self._group, []

        def connect() -> None:
            made.append(Communicator(group.cpu_group, group.device, max_bytes=_MOST_BYTES, timeout=timeout))

        self._exchange(None)  # ranks finish loading minutes apart
        try:
            self._step("its set-up", connect)
            if made[0].fallback_reason is not None:
                raise _ObstacleError(made[0].fallback_reason)
            yield made.pop() if keep else made[0]
        finally:
            for comm in made:
                with contextlib.suppress(RuntimeError):  # a step has reported it
                    comm.close()

    def check_uneven(self, comm: Communicator) -> None:
        """Rank r has r rows. The engine's even calls give what to expect."""
        sizes, x = list(range(self._ranks)), self._rows(self._ranks**2)
        parts, total = self._theirs(ALL_GATHER, x).chunk(self._ranks), self._theirs(ALL_REDUCE, x)
        self._compare(
            comm,
            "uneven all-gather",
            lambda: comm.all_gather(x[: self._rank], sizes=sizes),
            torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]),
        )
        self._compare(
            comm,
            "uneven reduce-scatter",
            lambda: comm.reduce_scatter(x[: sum(sizes)], sizes=sizes),
            total[: sum(sizes)].split(sizes)[self._rank],
        )

    def check_boundary(self, comm: Communicator) -> None:
        x, mixes = self._rows(self._ranks), _STREAMS * (_STREAMS + 2)
        total = self._theirs(ALL_REDUCE, x)
        shapes = ((len(x), _STREAMS), (len(x), _STREAMS, _STREAMS), (mixes, _STREAMS * x.shape[1]), 3, mixes)
        others = (
            torch.stack([total] * _STREAMS, 1),
            *(x.new_ones(shape, dtype=torch.float32) / x.shape[1] for shape in shapes),
        )
        wanted = self._step("its boundary", lambda: mhc.post_pre(total, *others).residual)
        self._compare(comm, "fused boundary", lambda: comm.post_pre(x, *others).residual, wanted)

    def race(self, comm: Communicator, kind: str) -> tuple[int, str]:
        """The most bytes up to which Sennit is right and no slower, and a line that says so."""
        ours = functools.partial(_CALLS_BY_KIND[kind], comm)
        what, limit = f"the {self._group.name} group's {kind}", 0
        row = self._group.hidden * self._group.dtype.itemsize
        for share in sorted({max(1, _MOST_BYTES // each // (row * self._ranks)) for each in _FRACTIONS}):
            size = share * self._ranks * row
            x = self._rows(share if kind == ALL_GATHER else share * self._ranks)
            name = f"{kind} of {_bytes(size)}"
            self._compare(comm, name, functools.partial(ours, x), self._theirs(kind, x))
            sennit_time, own_time = self._times(comm, name, ours, self._group.own[kind], x)
            times = f"at {_bytes(size)} it takes {sennit_time:.1f} us, and {self._library} {own_time:.1f}"
            if sennit_time > own_time:
                if not limit:
                    return 0, f"Sennit leaves {what} to {self._library}, because it is slower: {times}."
                return limit, f"Sennit serves {what} up to {_bytes(limit)}, and is slower beyond: {times}."
            limit = size
        return limit, f"Sennit serves {what} up to {_bytes(limit)}: {times}."

    def _times(
        self, comm: Communicator, name: str, ours: Call, theirs: Call, x: Tensor
    ) -> tuple[float, float]:
        """The slowest rank's microseconds a call, without the host's time, as in a graph."""

        def measure(call: Call) -> float:
            # The first round absorbs the ranks' different starts.
            rounds = timer.measure_once([[functools.partial(call, x)] * _CALLS] * (1 + _ROUNDS), x.device)
            return statistics.median(rounds[1:])

        first = self._step(f"its {name}", lambda: measure(ours), comm)
        second = self._step(f"{self._library}'s {name}", lambda: measure(theirs))
        firsts, seconds = zip(*self._exchange((first, second)), strict=True)
        return max(firsts), max(seconds)

    def _rows(self, count: int) -> Tensor:
        def draw() -> Tensor:
            bounds, shape = (-_LARGEST_TERM, _LARGEST_TERM + 1), (count, self._group.hidden)
            values = torch.randint(*bounds, shape, generator=self._random, dtype=torch.int8, device="cpu")
            return values.to(self._group.device).to(self._group.dtype)

        return self._step("its check", draw)

    def _theirs(self, kind: str, x: Tensor) -> Tensor:
        return self._step(f"{self._library}'s {kind}", lambda: self._group.own[kind](x.clone()))

    def _compare(self, comm: Communicator, name: str, ours: Callable[[], Tensor], wanted: Tensor) -> None:
        agreements = self._exchange(self._step(f"its {name}", lambda: torch.equal(ours(), wanted), comm))
        if not all(agreements):
            raise _ObstacleError(
                f"its {name} differs from {self._library}'s on rank {agreements.index(False)}"
            )

    def _step(self, name: str, action: Callable[[], Result], comm: Communicator | None = None) -> Result:
        failure = None
        try:
            result = action()
            timer.synchronize(self._group.device)
            if comm is not None:
                comm.check()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            with contextlib.suppress(RuntimeError):  # or the engine's first step would raise it
                sennit.check(self._group.device)
        for rank, theirs in enumerate(self._exchange(failure)):
            if theirs is not None:
                raise _ObstacleError(f"{name} failed on rank {rank} ({theirs})")
        return result

    def _exchange(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self._ranks
        dist.all_gather_object(values, value, self._group.cpu_group)
        return values


_CALLS_BY_KIND: Mapping[str, Callable[[Communicator, Tensor], Tensor]] = {
    ALL_REDUCE: lambda comm, x: comm.all_reduce(x),
    ALL_GATHER: lambda comm, x: comm.all_gather(x),
    REDUCE_SCATTER: lambda comm, x: comm.reduce_scatter(x),
}


def _bytes(count: int) -> str:
    return f"{count / (1 << 20):.3g} MiB" if count >= 1 << 20 else f"{count / (1 << 10):.4g} KiB"
