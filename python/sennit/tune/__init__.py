"""Finds the fastest right kernel for a call, and writes it into a tuned table.

Each family of ops has a module here, named as its ops' prefix, with `SHAPES`, the values to tune where
none are given, and `prepare(op, shape, device) -> Workload`.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

import torch
from torch import Tensor

import sennit
from sennit import pack
from sennit.bench import timer

__all__ = ["Outcome", "Workload", "family_of", "tune"]

_ROUNDS = 2  # each kernel's turns, taken in rotation so that a drifting clock favours none
_LEAST_GAIN = 0.01  # over the rule's kernel; less is noise


@dataclass(frozen=True)
class Workload:
    """One op at one shape."""

    calls: Sequence[timer.Call]
    """What the timer rotates over."""
    run: Callable[[], Sequence[Tensor]]
    """One call on fixed inputs, into outputs that hold no earlier result."""
    fault: Callable[[Sequence[Tensor]], str | None]
    """What is wrong with the outputs of `run`, judged by something other than a GPU kernel of Sennit's."""
    same_bits: bool
    """Whether the op promises that no row changes its results."""
    shortlist: Callable[[Sequence[str]], Sequence[str]] = list
    """Which of the right kernels are worth timing in full."""


@dataclass(frozen=True)
class Outcome:
    kernel: str | None
    """The one now in the table. None if all were rejected, and then nothing was written."""
    by_rule: str
    microseconds: dict[str, float]
    rejected: dict[str, str]


def family_of(op: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{op.partition('.')[0].lower()}")


def refuse_lone_kernel(op: str) -> NoReturn:
    raise ValueError(f"{op}: cannot be tuned, because a shape has only one kernel that a row could choose")


def tune(call: pack.Call, table: pack.StrPath, *, seconds: float = 0.02) -> Outcome:
    """Times each kernel that a row could give `call`, for about `seconds` a turn, and records the best.

    It runs on the current stream of `call.device`. The row takes effect once `table` is in SENNIT_PATH,
    in this process after `sennit.pack.reload()`.
    """
    device = _device_of(call)
    report = pack.explain(call)
    op, by_rule = report["op"], report["by_rule"]
    if by_rule is None:
        raise RuntimeError(f"{op}: no kernel can run this shape: {'; '.join(report['ruled_out'])}")
    kernels = sorted(report["candidates"], key=lambda kernel: kernel != by_rule)

    with torch.inference_mode():
        workload = family_of(op).prepare(op, report["shape"], device)
        rejected = _reject(op, kernels, workload, device)
    times = dict.fromkeys(
        workload.shortlist([name for name in kernels if name not in rejected]), float("inf")
    )
    for kernel in list(times) * _ROUNDS:
        with pack.force(op, kernel):
            times[kernel] = min(times[kernel], timer.measure(workload.calls, device, seconds=seconds))
    sennit.check(device)

    best = min(times, key=lambda name: times[name] * (1 - _LEAST_GAIN * (name == by_rule)), default=None)
    if best is not None:
        pack.record(call, best, times[best], table)
    return Outcome(best, by_rule, times, rejected)


def _device_of(call: pack.Call) -> torch.device:
    if call.device is None:
        raise ValueError("call.device: required, since tuning runs the kernels")
    return torch.device("cuda", call.device)


def _reject(op: str, kernels: Sequence[str], workload: Workload, device: torch.device) -> dict[str, str]:
    """Each wrong kernel's fault. The first right one sets the bits that the others must give."""
    rejected: dict[str, str] = {}
    first: tuple[str, Sequence[Tensor]] | None = None
    for kernel in kernels:
        with pack.force(op, kernel):
            outputs = workload.run()
        fault = workload.fault(outputs)  # it reads the outputs, so the kernel has ended
        try:
            sennit.check(device)
        except RuntimeError as error:
            fault = str(error)
        if fault is None and first and workload.same_bits and not all(map(torch.equal, outputs, first[1])):
            fault = f"its bits differ from those of {first[0]}"
        if fault is not None:
            rejected[kernel] = fault
        elif first is None:
            first = (kernel, outputs)
    return rejected
