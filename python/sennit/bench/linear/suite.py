"""`sennit bench linear`: a model's dense layers, in each layout that checkpoints have."""

import argparse
import time
from collections.abc import Collection, Sequence

import torch

from sennit.bench import machine, parts, workers
from sennit.bench.fp8 import problem as fp8_problem
from sennit.bench.linear import layouts, peers, summary
from sennit.bench.linear.measure import measure
from sennit.bench.linear.problem import Problem
from sennit.bench.machine import Machine
from sennit.bench.report import Row

PEERS = tuple(peers.PEERS)

_TOKENS = (1, 16, 64, 512, 4096)
_CPU_TOKENS = (1, 16, 128)


def run(args: argparse.Namespace) -> int:
    """Each layout is a report of its own."""
    device = machine.choose_device(args.device)
    chosen = {name: layouts.LAYOUTS[name] for name in ([args.layout] if args.layout else layouts.ALL)}
    problems = {name: _problems(args, device, layout) for name, layout in chosen.items()}
    plan = {each: peers.serving(each, args.peers, device) for part in problems.values() for each in part}
    start = time.monotonic()
    crashed = peers.precompile(device, plan) if args.precompile else set()
    here = machine.survey(device)
    titles = {name: layout.title(args.after_foreign) for name, layout in chosen.items()}
    rows = (
        (name, _row(problem, here, plan[problem], crashed, args.after_foreign))
        for name, part in problems.items()
        for problem in part
    )
    return parts.run(args, here, titles, rows, summary.show, start)


def _problems(args: argparse.Namespace, device: torch.device, layout: layouts.Layout) -> list[Problem]:
    gpu = device.type == "cuda"
    usual = layout.weights if gpu else layout.weights[:1]
    return [
        Problem(m, n, k, layout.block, layout.scale_format, layout.batches)
        for n, k in fp8_problem.chosen_weights(usual, args.outputs, args.hidden)
        for m in args.tokens or (_TOKENS if gpu else _CPU_TOKENS)
    ]


def _row(
    problem: Problem, here: Machine, names: Sequence[str], crashed: Collection[str], after_foreign: bool
) -> Row:
    sound = [peers.PEERS[name] for name in names if name not in crashed]
    results = measure(problem, torch.device(here.device), sound, after_foreign)
    results |= {peers.PEERS[name].title: workers.CRASHED for name in names if name in crashed}
    floor = fp8_problem.floor(here, problem.bytes_moved, problem.operations)
    return Row({"M": problem.m, "N": problem.n, "K": problem.k}, floor, results)
