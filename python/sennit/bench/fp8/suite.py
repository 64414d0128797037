"""`sennit bench fp8`: the GEMM in each recipe, the cast, and the boundary with the GEMM after it."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from sennit.bench import machine, report
from sennit.bench.fp8 import gemm, pair, quantize
from sennit.bench.fp8 import peers as fp8_peers
from sennit.bench.fp8 import problem as fp8_problem
from sennit.bench.fp8.problem import Problem
from sennit.bench.machine import Machine
from sennit.bench.report import Report, Row

_TITLES = {
    "tensor": "FP8 scaled_mm: e4m3 to bf16, one scale a tensor",
    "row": "FP8 scaled_mm: e4m3 to bf16, row by column scales",
    "block": "FP8 scaled_mm: e4m3 to bf16, scales of 1x128 by 128x128",
    "quantize": "FP8 quantize: bf16 to e4m3, by the rows and columns of a block",
    "pair": "mHC post_pre with the 1x128 cast, then scaled_mm",
}

PEERS = (fp8_peers.THREE_LAUNCH, fp8_peers.DEEP_GEMM, fp8_peers.EAGER)

_CPU_TOKENS = (1, 16, 128)
_CPU_WEIGHTS = fp8_problem.WEIGHTS[:2]
_CAST_SHAPE = (4096, 7168)


def run(args: argparse.Namespace) -> int:
    """Each part is a report of its own. They share one JSON file, and each has its own plot."""
    device = machine.choose_device(args.device)
    here = machine.survey(device)
    parts = list(dict.fromkeys(args.part or _TITLES))
    peers = fp8_peers.installed(device) if args.peers is None else args.peers
    if fp8_peers.DEEP_GEMM in set(peers) & set(fp8_peers.installed(device)):
        pairs = _problems(args, device, "pair") if "pair" in parts else []
        blocks = _problems(args, device, "block") if "block" in parts else pairs
        fp8_peers.precompile(device, blocks, pairs if fp8_peers.THREE_LAUNCH in peers else [])

    console = report.console()
    reports: dict[str, Report] = {}
    for part in parts:
        results = reports[part] = Report(_TITLES[part], here)
        results.rows.extend(_rows(args, here, part, peers))
        report.show(results, console)
        console.print()
        if args.json:  # after each part, so that a run cut short keeps what it has measured
            report.write_parts(reports, args.json)
        if args.plot:
            suffix = f"-{part}" if len(parts) > 1 else ""
            report.write_plot(results, args.plot.with_stem(args.plot.stem + suffix))
    return 0 if all(results.succeeded for results in reports.values()) else 1


def _problems(args: argparse.Namespace, device: torch.device, part: str) -> list[Problem]:
    gpu = device.type == "cuda"
    tokens = args.tokens or (fp8_problem.TOKENS if gpu else _CPU_TOKENS)
    weights: Sequence[tuple[int, int]] = fp8_problem.WEIGHTS if gpu else _CPU_WEIGHTS
    if part == "pair":
        weights = weights[:1]
    weights = fp8_problem.chosen_weights(weights, args.outputs, args.hidden)
    return [Problem("block" if part == "pair" else part, m, n, k) for n, k in weights for m in tokens]


def _rows(args: argparse.Namespace, here: Machine, part: str, peers: Sequence[str]) -> Iterator[Row]:
    if part == "quantize":
        for m in args.tokens or _CAST_SHAPE[:1]:
            for k in args.hidden or _CAST_SHAPE[1:]:
                yield from quantize.rows(m, k, here)
        return
    for problem in _problems(args, torch.device(here.device), part):
        floor = fp8_problem.floor(here, problem.bytes_moved, problem.operations)
        if part == "pair":
            floor += here.floor(pair.boundary_of(problem).bytes_moved - problem.m * problem.k)  # y is FP8
            results = pair.measure(problem, here, peers)
        else:
            results = gemm.measure(problem, here, peers, args.variants)
        yield Row({"M": problem.m, "N": problem.n, "K": problem.k}, floor, results)
