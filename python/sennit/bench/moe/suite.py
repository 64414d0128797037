"""`sennit bench moe`: one rank's experts in each format and each split, and the router."""

import argparse
import time
from collections.abc import Collection, Iterator, Sequence

import torch

from sennit.bench import machine, parts, workers
from sennit.bench.fp8.problem import floor
from sennit.bench.machine import Machine
from sennit.bench.moe import cases, peers, route, summary
from sennit.bench.moe.measure import measure
from sennit.bench.moe.problem import Data, Problem
from sennit.bench.report import Row

PEERS = tuple(peers.PEERS)


def run(args: argparse.Namespace) -> int:
    """Each case is a report of its own."""
    device = machine.choose_device(args.device)
    names = peers.usual(device) if args.peers is None else args.peers
    chosen = {name: case for name, case in cases.CASES.items() if name in args.case}
    problems = {name: case.problems(device, args.tokens) for name, case in chosen.items()}
    plan = {each: peers.serving(each, names) for part in problems.values() for each in part}
    start = time.monotonic()
    crashed = peers.precompile(device, plan) if args.precompile else set()
    here = machine.survey(device)

    def rows() -> Iterator[tuple[str, Row]]:
        if cases.ROUTE in args.case:
            for tokens in args.tokens or cases.ROUTE_TOKENS:
                yield cases.ROUTE, route.row(tokens, here, peers.EAGER in names)
        for name, part in problems.items():
            for problem in part:
                yield name, _row(problem, here, plan[problem], crashed)

    return parts.run(args, here, cases.TITLES, rows(), summary.show, start)


def _row(problem: Problem, here: Machine, names: Sequence[str], crashed: Collection[str]) -> Row:
    data = Data(problem, torch.device(here.device))
    results = measure(data, [peers.PEERS[name] for name in names if name not in crashed])
    results |= {peers.PEERS[name].title: workers.CRASHED for name in names if name in crashed}
    shape = {"T": problem.tokens, "E": problem.experts, "H": problem.hidden, "W": problem.width}
    return Row(shape, floor(here, data.bytes_read, data.operations), results)
