"""The process that torchrun starts. It touches no GPU, and has a worker do each step.

So a step that hangs, crashes or spoils its CUDA context costs only itself: every rank's worker is replaced.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

from sennit.bench.comm.selftest.findings import Findings
from sennit.bench.comm.selftest.protocol import START, Exchange, Outcome, Settings

_RANKS = range(2, 9)
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2  # for a worker to give its own account, once its time is up or another rank has failed


class _Worker:
    def __init__(self, settings: Settings, namespace: str, log: Path) -> None:
        self._settings, self._log = settings, log
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", f"{__package__}.worker", str(theirs.fileno())]
        with theirs, log.open("a") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[theirs.fileno()]
            )
        self._pipe.send((settings, namespace))

    def do(self, step: str, has_another_failed: Callable[[], bool]) -> Outcome:
        seconds = self._settings.seconds_for(step)
        deadline = time.monotonic() + seconds
        try:
            self._pipe.send(step)
            while not (self._pipe.poll(_POLL_SECONDS) or time.monotonic() > deadline or has_another_failed()):
                pass
            if self._pipe.poll(_GRACE_SECONDS):
                outcome: Outcome = self._pipe.recv()
                return outcome
            problem = "it was stopped, since another rank had failed"
        except (EOFError, OSError):
            problem = f"its process ended with status {self.close(_GRACE_SECONDS)}; see {self._log.name}"
        if time.monotonic() > deadline:
            problem = f"it did not finish within {seconds} s; see {self._log.name}"
        return Outcome(problems=[problem], is_broken=True)

    def close(self, patience: float = 0) -> int | None:
        """By a signal, since taking down a process group may hang too."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold on to it
            self._process.wait(_GRACE_SECONDS)
        self._pipe.close()
        return self._process.returncode


def run(folder: Path, steps: Sequence[str], settings: Settings) -> int:
    if "RANK" not in os.environ:
        raise ValueError(
            "--report: run `torchrun --standalone --nproc-per-node 8 -m sennit bench comm --report FOLDER`"
        )
    if (world := int(os.environ["WORLD_SIZE"])) not in _RANKS:
        raise ValueError(f"--report: expected {_RANKS[0]} to {_RANKS[-1]} ranks, got {world}")
    folder.mkdir(parents=True, exist_ok=True)
    store, rank, _ = next(rendezvous("env://", timeout=timedelta(seconds=2 * settings.seconds_for(START))))
    namespace = f"sennit-report/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    exchange = Exchange(PrefixStore(namespace, store), rank, world)
    log = folder / f"rank{rank}.log"
    log.write_text("")
    results = _results(steps, settings, exchange, namespace, log)
    if rank != 0:
        for _ in results:
            pass
        exchange.store.set(f"left/{rank}", "")
        return 0  # or torchrun would end rank 0 before it had written the report

    findings = Findings(steps, world, settings)
    findings.write(folder)
    for step, outcomes, seconds in results:
        print(findings.add(step, outcomes, seconds), file=sys.stderr, flush=True)
        findings.write(folder)  # after each step, so that a run cut short keeps what it has found
    exchange.store.wait([f"left/{other}" for other in range(1, world)])  # this process may hold the store
    print(f"{findings.verdict} The report is in {folder}.")
    return 0 if findings.passed else 1


def _results(
    steps: Sequence[str], settings: Settings, exchange: Exchange, namespace: str, log: Path
) -> Iterator[tuple[str, list[Outcome], float]]:
    """Each step with every rank's outcome and its seconds. It ends early only if workers cannot start."""
    remaining = list(steps)
    while remaining:
        with contextlib.closing(_Worker(settings, f"{namespace}/workers{exchange.round}", log)) as worker:
            for step in [START, *remaining]:
                start = time.monotonic()
                outcomes = _do_together(worker, step, exchange)
                yield step, outcomes, time.monotonic() - start
                if step != START:
                    remaining.remove(step)
                if any(outcome.is_broken for outcome in outcomes):
                    if step == START:
                        return
                    break


def _do_together(worker: _Worker, step: str, exchange: Exchange) -> list[Outcome]:
    alarm = f"broken/{exchange.round}"
    outcome = worker.do(step, lambda: exchange.store.check([alarm]))
    if outcome.is_broken:
        exchange.store.set(alarm, "")
    return [Outcome(**theirs) for theirs in exchange(dataclasses.asdict(outcome))]
