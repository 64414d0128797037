"""An engine as a program of its own, which leaves a log and its log-probabilities in a folder."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from sennit.bench.engine.results import Accuracy

RESULTS = "results.json"


@dataclass
class Engine:
    process: subprocess.Popen[bytes]
    folder: Path
    deadline: float

    def log(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, self.deadline - time.monotonic()))
        return (self.folder / "engine.log").read_text(errors="replace")

    def results(self) -> Any:
        log, saved = self.log(), self.folder / RESULTS
        if not saved.exists():
            pytest.fail(f"{self.folder.name} gave no results. Its log ends:\n{log[-6000:]}", pytrace=False)
        return json.loads(saved.read_text())

    def accuracy(self) -> Accuracy:
        return Accuracy(self.results()["alone"], self.results()["together"])

    def decoding_error(self) -> float:
        """How far the graphs' log-probabilities are from those of a prefill of the same tokens."""
        pairs = zip(self.results()["decoded"], self.results()["prefilled"], strict=True)
        return statistics.fmean(abs(decoded - prefilled) for decoded, prefilled in pairs)


@contextlib.contextmanager
def started(
    command: Sequence[str | Path], folder: Path, settings: Mapping[str, str], seconds: float
) -> Iterator[Engine]:
    with (folder / "engine.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *command],
            env={**os.environ, **settings, "PYTHONFAULTHANDLER": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be ended with it
        )
    try:
        yield Engine(process, folder, time.monotonic() + seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            if process.poll() is None:  # it hangs, so have each process log where
                os.killpg(process.pid, signal.SIGABRT)
                time.sleep(1)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
