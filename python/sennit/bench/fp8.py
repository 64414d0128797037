"""`sennit bench fp8`: the product in each recipe, the cast, and the boundary with the product after it."""

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Iterator, Sequence

import torch
from rich.console import Console
from torch import Tensor

from sennit import fp8, pack
from sennit.bench import fp8_pair, fp8_peers, fp8_problem, machine, report, timer
from sennit.bench.contest import Contest, Prepare
from sennit.bench.fp8_problem import Operands, Problem
from sennit.bench.machine import Machine
from sennit.bench.report import SENNIT, Report, Result, Row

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
_MOST_SMALL_TOKENS = 32  # as in the rule for the portable product's small tile
_CAST_SHAPE = (4096, 7168)
_CAST_BLOCKS: tuple[fp8.Block, ...] = ((1, 128), (1, 32), (128, 128), (1, None), None)
_CAST_TOLERANCES = {"q": 4e-2}

# Dense FP8 operations a second. Elsewhere the floor counts bytes alone.
_FLOOR_OPERATIONS = {"NVIDIA H100 80GB HBM3": 1.6e15}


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

    console = Console(width=None if sys.stdout.isatty() else 160, markup=False, highlight=False)
    reports: dict[str, Report] = {}
    for part in parts:
        results = reports[part] = Report(_TITLES[part], here)
        results.rows.extend(_rows(args, here, part, peers))
        report.show(results, console)
        console.print()
        if args.json:  # after each part, so that a run cut short keeps what it has measured
            data = {name: {**dataclasses.asdict(r), "speedups": r.speedups()} for name, r in reports.items()}
            args.json.write_text(json.dumps(data, indent=2) + "\n")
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
    if args.outputs or args.hidden:
        weights = [(n, k) for n in args.outputs or weights[0][:1] for k in args.hidden or weights[0][1:]]
    return [Problem("block" if part == "pair" else part, m, n, k) for n, k in weights for m in tokens]


def _rows(args: argparse.Namespace, here: Machine, part: str, peers: Sequence[str]) -> Iterator[Row]:
    if part == "quantize":
        for m in args.tokens or _CAST_SHAPE[:1]:
            for k in args.hidden or _CAST_SHAPE[1:]:
                yield from _cast_rows(m, k, here)
        return
    for problem in _problems(args, torch.device(here.device), part):
        operations_floor = 1e6 * problem.operations / _FLOOR_OPERATIONS.get(here.name, float("inf"))
        floor = max(here.floor(problem.bytes_moved), operations_floor)
        if part == "pair":
            floor += here.floor(fp8_pair.boundary_of(problem).bytes_moved - problem.m * problem.k)  # y is FP8
            results = fp8_pair.measure(problem, here, peers)
        else:
            results = _measure_product(problem, here, peers, args.variants)
        yield Row({"M": problem.m, "N": problem.n, "K": problem.k}, floor, results)


def _prepare_variant(variant: str, problem: Problem) -> tuple[fp8_peers.Function, str | None]:
    if variant == "batch-invariant":
        return lambda operands: fp8.scaled_mm(*operands, batch_invariant=True), None
    kernel = "fp8_portable_128x128" if problem.m > _MOST_SMALL_TOKENS else "fp8_portable_16x16"

    def portable(operands: Operands) -> Tensor:
        with pack.force("fp8.scaled_mm", kernel):
            return fp8.scaled_mm(*operands)

    return portable, kernel


def _measure_product(
    problem: Problem, here: Machine, peers: Sequence[str], variants: Sequence[str]
) -> dict[str, Result]:
    device = torch.device(here.device)
    copies = problem.copies(device)
    expected = fp8_problem.exact(copies[0], problem.recipe)
    tolerances = {"out": fp8_problem.tolerance(expected)}
    contest = Contest[Operands, Tensor](
        device, copies, lambda _, out: {"out": fp8_problem.error(out, expected)}
    )
    contenders: dict[str, Prepare[Operands, Tensor]] = {
        SENNIT: lambda: (lambda operands: fp8.scaled_mm(*operands), None)
    }
    briefly = functools.partial(contest.time, seconds=0)
    for peer in fp8_peers.serving(problem.recipe, peers):
        contenders[fp8_peers.TITLES[peer]] = functools.partial(fp8_peers.prepare, peer, briefly)
    for variant in variants:
        contenders[variant] = functools.partial(_prepare_variant, variant, problem)
    return contest.enter_all(contenders, tolerances)


def _cast_rows(m: int, k: int, here: Machine) -> Iterator[Row]:
    """The gain over "copy" is the share of a large copy's bandwidth that the cast reaches."""
    device = torch.device(here.device)
    x = torch.randn(
        m, k, dtype=torch.bfloat16, device=device, generator=torch.Generator(device).manual_seed(0)
    )
    copies = [x.clone() for _ in range(timer.copies_needed(x.nbytes, device))]
    for block in _CAST_BLOCKS:
        rows, columns = (m, k) if block is None else (block[0], block[1] or k)
        bytes_moved = 3 * m * k + 4 * -(-m // rows) * -(-k // columns)
        results = {
            SENNIT: _measure_cast(copies, block),
            "copy": Result(1e6 * bytes_moved / here.copy_bandwidth),
        }
        yield Row({"M": m, "K": k, "rows": rows, "columns": columns}, here.floor(bytes_moved), results)


def _measure_cast(copies: Sequence[Tensor], block: fp8.Block) -> Result:
    def errors(x: Tensor, cast: tuple[Tensor, Tensor]) -> dict[str, float]:
        return {"q": fp8_problem.error(fp8_problem.dequantize(*cast, block), x.double())}

    contest = Contest(copies[0].device, copies, errors)
    return contest.enter(lambda: (functools.partial(fp8.quantize, block=block), None), _CAST_TOLERANCES)
