"""An engine in a process of its own, since vLLM loads its plugins once and keeps global state."""

import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class EngineError(RuntimeError):
    """The engine raised, died or fell silent."""


class Process:
    """`build` runs there, with all that it prints going to `log`. Its result's methods can then be called."""

    def __init__(self, build: Callable[[], object], log: Path, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._seconds = seconds
        self._process = context.Process(target=_serve, args=(build, log, theirs), daemon=True)
        with theirs:
            self._process.start()

    def begin(self, method: str) -> None:
        self._deadline = time.monotonic() + self._seconds
        with contextlib.suppress(ConnectionError):  # `result` says why
            self._pipe.send(method)

    def result(self) -> Any:
        try:
            if not self._pipe.poll(max(0, self._deadline - time.monotonic())):
                raise EngineError(f"it gave no answer in {self._seconds:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(self._seconds)
            raise EngineError(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, EngineError):
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(build: Callable[[], object], log: Path, pipe: Connection) -> None:
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        engine = build()
        while True:
            answer = getattr(engine, pipe.recv())()
            sys.stdout.flush()
            pipe.send(answer)
    except Exception as error:
        traceback.print_exc()
        sys.stdout.flush()
        pipe.send(EngineError(f"{type(error).__name__}: {error}"))
