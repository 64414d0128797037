"""What supervisors and workers tell each other."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]

START = "start"  # a worker's first step, which joins the group and describes the hardware

_START_SECONDS = 300  # eight processes may import PyTorch from a slow disk


@dataclass(frozen=True)
class Settings:
    device: str | None
    quick: bool
    step_timeout: int

    def seconds_for(self, step: str) -> int:
        return max(self.step_timeout, _START_SECONDS) if step == START else self.step_timeout


@dataclass
class Outcome:
    """Of one step on one rank."""

    cases: int = 0
    problems: list[str] = field(default_factory=list)
    is_broken: bool = False  # it stopped part way, so the ranks may no longer be in step
    skipped: str | None = None  # why
    data: dict[str, Any] = field(default_factory=dict)


class Exchange:
    """Through a store, so that it needs neither a GPU nor a library that is under test."""

    def __init__(self, store: Store, rank: int, world: int) -> None:
        self.store, self.rank, self.world = store, rank, world
        self.round = 0

    def __call__(self, value: object = None) -> list[Any]:
        """Every rank's `value`, which is JSON."""
        self.round += 1
        self.store.set(f"{self.round}/{self.rank}", json.dumps(value))
        return [json.loads(self.store.get(f"{self.round}/{rank}")) for rank in range(self.world)]
