"""What a step is given."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sennit.bench import machine, timer
from sennit.bench.comm import operands
from sennit.bench.comm.selftest.cases import Case, Cases
from sennit.bench.comm.selftest.protocol import Exchange, Outcome, Settings
from sennit.comm import Communicator

_MAX_BYTES = 16 << 20  # more than any case needs


@dataclass
class Rank:
    """A wrong result is noted and not raised, so that all ranks still make the same calls."""

    index: int
    world: int
    device: torch.device
    backend: str
    placement: str
    settings: Settings
    meet: Exchange
    outcome: Outcome = field(default_factory=Outcome)

    @functools.cached_property
    def machine(self) -> machine.Machine:
        return machine.survey(self.device)

    def communicator(self, max_bytes: int = _MAX_BYTES, timeout: float | None = None) -> Communicator:
        """By default it gives up before the step does, and so names the rank that it waited for."""
        self.meet()  # the timeout bounds set-up too
        timeout = timeout or self.settings.step_timeout / 2
        return Communicator(device=self.device, max_bytes=max_bytes, timeout=timeout)

    def cases(self, comm: Communicator | None = None, seed: int = 0) -> Cases:
        """Where `torch.distributed` may take the sums, they are of integers, and so exact in any order."""
        in_order = comm is not None and comm.fallback_reason is None and comm.max_bytes >= _MAX_BYTES
        return Cases(self.index, self.world, self.device, seed, integers=not in_order)

    def finish(self, comm: Communicator) -> None:
        timer.synchronize(self.device)
        comm.check()

    def verify(self, comm: Communicator, case: Case, note: str = "") -> None:
        outputs = case.run(comm)
        self.finish(comm)
        self.expect_bits(f"{case.name}{note}", outputs, case.right)

    def expect_bits(self, what: str, ours: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> None:
        wrong = [
            f"{100 * fraction:.3g}% of output {index} is wrong"
            for index, pair in enumerate(zip(ours, right, strict=True))
            if (fraction := operands.differing(*pair))
        ]
        self.note(what, wrong)

    def note(self, what: str, faults: Sequence[str]) -> None:
        """One case, which has passed if it has no faults."""
        self.outcome.cases += 1
        if faults:
            self.outcome.problems.append(f"{what}: {', '.join(faults)}")
