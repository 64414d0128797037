"""Keeps a communicator's calls from overlapping, whichever streams an engine makes them on.

A communicator orders its eager calls. It cannot see a replay, or the branches of a graph.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_steps: torch.cuda.Stream | None = None  # where the engine replays its graphs


def step(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A hook for an engine's steps, which notes their stream."""
    global _steps
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        _steps = torch.cuda.current_stream()
    return run(*args, **kwargs)


class StreamOrder:
    """For one communicator on a GPU."""

    def __init__(self) -> None:
        self._captured: torch.cuda.Stream | None = None  # that of the last call in any capture

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        stream, steps = torch.cuda.current_stream(), _steps
        if torch.cuda.is_current_stream_capturing():
            last, self._captured = self._captured, stream
            if last is not None and last != stream and _is_capturing(last):
                stream.wait_stream(last)
            yield
        elif steps is None or steps == stream:
            yield
        else:
            stream.wait_stream(steps)
            yield
            steps.wait_stream(stream)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
