"""What a run has found so far, which is the report's JSON."""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sennit.bench.comm import model
from sennit.bench.comm.selftest import hardware, markdown
from sennit.bench.comm.selftest.protocol import START, Outcome, Settings
from sennit.bench.comm.selftest.steps import STEPS

_VERSION = 1  # raised when a field goes, or changes its meaning


class Findings:
    def __init__(self, steps: Sequence[str], world: int, settings: Settings) -> None:
        abouts = {START: "The ranks start and meet", **{name: STEPS[name].about for name in steps}}
        self._steps: dict[str, dict[str, Any]] = {
            name: {"about": about, "status": "not run", "cases": 0, "seconds": 0, "notes": []}
            for name, about in abouts.items()
        }
        self._data: dict[str, Any] = {
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "world_size": world,
            "quick": settings.quick,
            "left_out": [name for name in STEPS if name not in steps],
            "placement": None,
            "multi_gpu": False,
            "ranks": [],
            "steps": self._steps,
            "tables": {},
            "model": {
                "base": model.BASE,
                "latency": model.LATENCY,
                "bandwidth": model.BANDWIDTH,
                "times": [],
            },
        }

    @property
    def passed(self) -> bool:
        return not self._count("failed") and not self._count("not run")

    @property
    def verdict(self) -> str:
        counts = (
            f"{n} {status}"
            for status in ("passed", "failed", "skipped", "not run")
            if (n := self._count(status))
        )
        word = "PASSED" if self.passed else "FAILED" if self._count("failed") else "UNFINISHED"
        return f"{word}: of {len(self._steps)} steps, {', '.join(counts)}."

    def add(self, step: str, outcomes: Sequence[Outcome], seconds: float) -> str:
        """Returns what to show as progress."""
        first, ranks_with = outcomes[0], dict[str, list[str]]()
        for rank, outcome in enumerate(outcomes):
            for problem in outcome.problems:
                ranks_with.setdefault(problem, []).append(str(rank))
        notes = [
            f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {text}" for text, ranks in ranks_with.items()
        ]
        status = "failed" if notes else "skipped" if first.skipped else "passed"
        if status == "skipped":
            notes = [str(first.skipped)]
        self._steps[step] |= {
            "status": status,
            "cases": first.cases,
            "seconds": round(seconds, 1),
            "notes": notes,
        }
        if step == START and status == "passed":
            placement = hardware.placement([outcome.data["card"] for outcome in outcomes])
            self._data |= {"placement": placement, "multi_gpu": placement == hardware.SEPARATE}
            self._data["ranks"] = [outcome.data for outcome in outcomes]
        if "table" in first.data:
            self._data["tables"][step] = first.data["table"]
        self._data["model"]["times"] += first.data.get("model", [])
        return f"{step}: {status} in {seconds:.1f} s" + (f" ({notes[0]})" if notes else "")

    def write(self, folder: Path) -> None:
        data = {"format": "sennit-comm-report", "version": _VERSION, "passed": self.passed, **self._data}
        (folder / "report.json").write_text(json.dumps(data, indent=2) + "\n")
        (folder / "report.md").write_text(markdown.render(data, self.verdict), "utf-8")

    def _count(self, status: str) -> int:
        return sum(step["status"] == status for step in self._steps.values())
