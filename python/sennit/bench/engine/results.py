"""What was measured of each engine, whether it counts, and its file."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sennit.bench.engine import trace
from sennit.bench.machine import Machine
from sennit.integrations import _plugins

PREFILL = 4000
_FORMAT = {"format": "sennit-bench-engine", "version": 1}
_MOST_DISTANCE = 2  # from stock, in units of stock's distance from itself


@dataclass(frozen=True)
class Setup:
    plugins: str = ""
    moe_backend: str = "auto"

    def __str__(self) -> str:
        if self.plugins:
            return f"Sennit, {self.plugins}"
        return "stock" if self.moe_backend == "auto" else f"stock, {self.moe_backend}"


@dataclass(frozen=True)
class Accuracy:
    """The log-probabilities of the same tokens, a sequence at a time and in one batch."""

    alone: list[float]
    together: list[float]

    @property
    def noise(self) -> float:
        return _distance(self.alone, self.together)

    def distance(self, other: "Accuracy") -> float:
        return _distance(self.alone, other.alone)


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Step:
    kind: Literal["decode", "prefill"]
    tokens: int
    microseconds: float  # of a decode step's graph, or for which a prefill keeps the GPU busy
    launches: int
    kernels: dict[str, float]  # microseconds on the critical path, by name

    def __str__(self) -> str:
        return f"decode, batch {self.tokens}" if self.kind == "decode" else f"prefill of {self.tokens}"

    def milliseconds(self) -> dict[str, float]:
        """In each category. The profiler stretches a step, so it gives only the shares."""
        return {name: share * self.microseconds / 1e3 for name, share in trace.shares(self.kernels).items()}


@dataclass
class Run:
    """One engine. It has steps, or else the reason why not."""

    setup: Setup
    accuracy: Accuracy | None = None
    steps: list[Step] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Results:
    title: str
    machine: Machine
    runs: list[Run]

    @property
    def timed(self) -> list[Run]:
        return [run for run in self.runs if run.steps]

    @property
    def succeeded(self) -> bool:
        """A stock back end may fail, if another runs."""
        return any(not run.setup.plugins for run in self.timed) and all(
            run.steps for run in self.runs if run.setup.plugins
        )

    @property
    def reference(self) -> Accuracy | None:
        """That of the first stock engine that has one."""
        return next((run.accuracy for run in self.runs if run.accuracy and not run.setup.plugins), None)

    def fastest_stock(self, place: int) -> Step | None:
        steps = (run.steps[place] for run in self.timed if not run.setup.plugins)
        return min(steps, key=lambda step: step.microseconds, default=None)


def inaccuracy(accuracy: Accuracy, reference: Accuracy | None, allowance: float = 0) -> str | None:
    if reference is None:
        return "no stock engine has started, to check it against"
    distance, most = accuracy.distance(reference), _MOST_DISTANCE * reference.noise + allowance
    if not distance <= most:
        return f"its log-probabilities are {distance:.4f} from stock's, and the most is {most:.4f}"
    return None


def misattribution(setup: Setup, steps: Sequence[Step]) -> str | None:
    """A plugin that has stood aside would be timed as stock, under Sennit's name."""
    missing = _plugins.parse(setup.plugins) - trace.parts_served(
        name for step in steps for name in step.kernels
    )
    return f"Sennit launched no kernel for {', '.join(sorted(missing))}" if missing else None


def write(results: Results, path: Path) -> None:
    path.write_text(json.dumps(_FORMAT | dataclasses.asdict(results), indent=1) + "\n")


def read(path: Path) -> Results:
    try:
        saved = json.loads(path.read_bytes())
        if (found := {key: saved[key] for key in _FORMAT}) != _FORMAT:
            raise ValueError(f"it is {found}, and this release reads {_FORMAT}")
        runs = [
            Run(
                Setup(**run["setup"]),
                run["accuracy"] and Accuracy(**run["accuracy"]),
                [Step(**step) for step in run["steps"]],
                run["failure"],
            )
            for run in saved["runs"]
        ]
        return Results(saved["title"], Machine(**saved["machine"]), runs)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: expected what `sennit bench engine --json` writes ({error!r})") from None
