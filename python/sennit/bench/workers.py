"""Runs peers in many processes before they are timed, to fill their compile caches.

A peer takes seconds to compile for each shape, on one core.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from sennit.bench import timer
from sennit.bench.report import Result

CRASHED = Result(failure="it crashed a process that compiled it")

_MOST_PROCESSES = 16  # each holds a CUDA context
_SECONDS = 300


def run(module: str, device: torch.device, groups: Sequence[Sequence[str]]) -> list[str]:
    """Shares out groups of jobs among processes that run `module`, which calls `serve`.

    Returns the jobs that killed their process or spoiled its CUDA context, as they would the caller's.
    """
    count = min(len(groups), len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    deadline = time.monotonic() + _SECONDS
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = {}
        for index in range(count):
            current = Path(folder, str(index))
            current.touch()
            jobs = [job for group in groups[index::count] for job in group]
            command = [sys.executable, "-m", module, str(device), str(current), *jobs]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            processes[current] = stack.enter_context(process)
            stack.callback(process.kill)
        fatal = []
        for current, process in processes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
                if job := current.read_text():
                    fatal.append(job)
        return fatal


def run_peers(module: str, device: torch.device, plan: Iterable[tuple[Any, Sequence[str]]]) -> set[str]:
    """`run` for problems, which are dataclasses, and each one's peers. Returns the peers that crashed.

    A job is a list in JSON: the peer's name, and then the problem's fields.
    """
    groups = [[json.dumps([name, *dataclasses.astuple(each)]) for name in names] for each, names in plan]
    return {json.loads(job)[0] for job in run(module, device, [group for group in groups if group])}


def serve(do: Callable[[torch.device, str], object]) -> None:
    """Does the jobs on the command line. One that raises will be reported when it is timed."""
    device, current = torch.device(sys.argv[1]), Path(sys.argv[2])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timer.synchronize(device)
    for job in sys.argv[3:]:
        current.write_text(job)
        with contextlib.suppress(Exception), torch.inference_mode():
            do(device, job)
        timer.synchronize(device)
    current.write_text("")
