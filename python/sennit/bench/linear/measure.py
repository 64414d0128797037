"""One shape of the layer: Sennit and its peers, checked against float64 and timed in turns."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench import foreign, timer
from sennit.bench.comparison import Comparison
from sennit.bench.fp8.problem import CAST_SPREAD, error, tolerance
from sennit.bench.linear import layouts
from sennit.bench.linear.peers import Peer
from sennit.bench.linear.problem import Call, Candidate, Data, Problem
from sennit.bench.report import SENNIT, Result

_Outputs = tuple[Tensor, Tensor]  # a candidate's, and what it should be
_Checked = Callable[[int], _Outputs]


class _Entry(NamedTuple):
    prepare: Callable[[Data], Candidate]
    data: Data
    takes_cast: bool = True


def measure(
    problem: Problem, device: torch.device, peers: Sequence[Peer], after_foreign: bool
) -> dict[str, Result]:
    data = problem.data(device, timer.copies_needed(problem.bytes_read, device))
    entries = {SENNIT: _Entry(_sennit, data)}
    entries |= {name: _Entry(_sennit, data.rescaled(*how)) for name, how in layouts.variants(problem).items()}
    entries |= {peer.title: _Entry(peer.prepare, data, peer.takes_cast) for peer in peers}
    comparison = Comparison[int, _Outputs](
        device, range(len(data.weights)), lambda _, outputs: {"out": error(*outputs)}
    )
    columns: dict[str, str] = {}  # for each candidate, the column of the kernel before it

    def prepare(name: str) -> tuple[_Checked, str | None]:
        candidate, expected = entries[name].prepare(entries[name].data), _expected(entries[name])
        before = []
        if after_foreign:
            before.append(foreign.writer(candidate.activations))
            columns[name] = str(candidate.activations[0].dtype)
        calls = {config: _chain([*before, call], expected) for config, call in candidate.settings.items()}
        return comparison.fastest(calls)

    candidates = {name: functools.partial(prepare, name) for name in entries}
    if after_foreign:
        for x in (data.x, data.cast()[0]):
            candidates[str(x.dtype)] = functools.partial(_foreign_alone, data.copies(x))
    tolerances = {name: {"out": _tolerance(entry)} for name, entry in entries.items()}
    results = comparison.measure_all(candidates, {"out": 0}, tolerances)
    for name, column in columns.items():
        results[name] = foreign.less(results[name], results[column])
    return {name: results[name] for name in entries}


def _sennit(data: Data) -> Candidate:
    scales = data.copies(data.scale)
    if data.problem.casts:
        xs = data.copies(data.x)
        return Candidate(xs, {None: lambda i: fp8.linear(xs[i], data.weights[i], scales[i])})
    pairs = [data.cast() for _ in data.weights]
    return Candidate(
        [q for q, _ in pairs], {None: lambda i: fp8.linear(pairs[i], data.weights[i], scales[i])}
    )


def _expected(entry: _Entry) -> Tensor:
    return entry.data.exact if entry.takes_cast else entry.data.exact_without_cast


def _tolerance(entry: _Entry) -> float:
    cast_error = 0 if entry.takes_cast else error(entry.data.exact, _expected(entry))
    return tolerance(entry.data.exact) + CAST_SPREAD * cast_error


def _chain(calls: Sequence[Call], expected: Tensor) -> _Checked:
    return lambda i: ([call(i) for call in calls][-1], expected)


def _foreign_alone(activations: Sequence[Tensor]) -> tuple[_Checked, str | None]:
    one = torch.ones(1)  # there is nothing to check
    return _chain([foreign.writer(activations), lambda _: one], one), None
