"""`sennit bench mhc-sweep`: the largest change in time from one token more, over every T.

Timing each T as `sennit bench mhc` does would take minutes. So one pass times a few calls at every T, a
second repeats the largest steps to tell them from noise, and the timer proper judges those that remain.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from sennit.bench import machine, report, timer
from sennit.bench.machine import Machine
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc import suite
from sennit.bench.mhc.problem import Inputs, Problem
from sennit.bench.report import SENNIT, Report, Result, Row

NEXT = "one more"

_GPU_TOKENS = 8192
_CPU_TOKENS = 64
_REPEATED = 32
_REPEATS = 3
_JUDGED = 3
_SAMPLE_TOKENS = 2048  # a sample has calls for about this many, so that the events around it hardly count
_MOST_CALLS = 16


def run(args: argparse.Namespace) -> int:
    here = machine.survey(machine.choose_device(args.device))
    most = max(args.tokens or [_CPU_TOKENS if here.device == "cpu" else _GPU_TOKENS])
    if most < 2:
        raise ValueError("--tokens: expected at least 2, the end of the sweep")
    results = Report(f"{suite.title(args)}, at every T up to {most}", here)
    print(f"{results.title}\n{here}")
    for hidden in args.hidden or suite.HIDDEN:
        results.rows.append(row := _sweep(Problem(most, hidden, args.mode == "shifted", args.quant), here))
        print(_verdict(row))
        if args.json:
            report.write_json(results, args.json)
    if args.plot:
        report.write_plot(results, args.plot)
    return 0 if all(row.speedup(NEXT) for row in results.rows) else 1


def largest_steps(sample: Callable[[Sequence[int]], list[float]], most: int) -> tuple[list[float], list[int]]:
    """The time at each T from 1, and each T after which it changes most. `sample` times the sizes given."""
    sizes = range(most, 0, -1)  # the largest first, whose memory then serves the rest
    times = dict(zip(sizes, sample(sizes), strict=True))

    def largest(count: int, among: Iterable[int]) -> list[int]:
        return sorted(among, key=lambda size: -_step(times[size], times[size + 1]))[:count]

    suspects = largest(_REPEATED, range(1, most))
    again = sorted({*suspects, *(size + 1 for size in suspects)}, reverse=True) * _REPEATS
    for size, time in zip(again, sample(again), strict=True):
        times[size] = min(times[size], time)  # noise only adds
    return [times[size] for size in reversed(sizes)], largest(_JUDGED, range(1, most))


def _step(time: float, other: float) -> float:
    return max(time, other) / min(time, other)


def _sweep(problem: Problem, here: Machine) -> Row:
    """The row of the largest step."""
    device = torch.device(here.device)
    whole = problem.copies(device)[0]
    weights = itertools.cycle(dataclasses.replace(problem, tokens=1).copies(device))
    first = 0

    def next_inputs(tokens: int) -> Inputs:
        """Rows and weights that the last calls have not left in L2."""
        nonlocal first
        start = first if first + tokens <= problem.tokens else 0
        first = start + tokens
        return whole.rows(slice(start, first))._replace(fn=next(weights).fn)

    def sample(sizes: Sequence[int]) -> list[float]:
        counts = (
            min(_MOST_CALLS, -(-_SAMPLE_TOKENS // size)) if device.type == "cuda" else 1 for size in sizes
        )
        groups = (
            [functools.partial(mhc_problem.fused, next_inputs(size)) for _ in range(count)]
            for size, count in zip(sizes, counts, strict=True)
        )
        return timer.measure_once(groups, device)

    curve, suspects = largest_steps(sample, problem.tokens)
    timed = {
        size: suite.measure(dataclasses.replace(problem, tokens=size), here)
        for size in {*suspects, *(size + 1 for size in suspects)}
    }

    def step(size: int) -> float:
        before, after = timed[size].time(SENNIT), timed[size + 1].time(SENNIT)
        return _step(before, after) if before and after else float("inf")

    worst = max(suspects, key=step)
    results: dict[str, Result] = {**timed[worst].results, NEXT: timed[worst + 1].results[SENNIT]}
    return dataclasses.replace(timed[worst], results=results, curve=[round(time, 2) for time in curve])


def _verdict(row: Row) -> str:
    where = f"H={row.shape['H']}: from T={row.shape['T']} to {row.shape['T'] + 1}"
    if not (ratio := row.speedup(NEXT)):
        return f"{where}, {row.results[SENNIT].failure or row.results[NEXT].failure}"
    return f"{where} is the largest step, {ratio - 1:+.1%}: {row.time(SENNIT):.1f} to {row.time(NEXT):.1f} us"
