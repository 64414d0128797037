"""`sennit bench linear`: a model's dense layers, in each layout that checkpoints have."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench.comparison import Comparison, Prepare
from sennit.bench.fp8 import peers as fp8_peers
from sennit.bench.fp8 import problem as fp8_problem
from sennit.bench.linear.problem import Inputs, Problem
from sennit.bench.machine import Machine
from sennit.bench.report import SENNIT, Result, Row

PEERS = (fp8_peers.DEEP_GEMM, fp8_peers.EAGER)

_BF16 = "PyTorch in bf16"
_TOKENS = (1, 16, 64, 512, 4096)
_CPU_TOKENS = (1, 16, 128)

# Each is (N, K).
_V4 = (
    *((1536, 4096), (32768, 1024), (4096, 8192), (8192, 1024), (4096, 4096), (4096, 2048)),
    *((2048, 7168), (65536, 1536), (6144, 7168), (4096, 1024)),
)
_V4_1 = ((1792, 5120), (32768, 1280), (5120, 8192))


@dataclass(frozen=True)
class _Layout:
    title: str
    weights: Sequence[tuple[int, int]]
    block: int
    scale_format: fp8.ScaleFormat
    batches: int | None = None


_LAYOUTS = {
    "fp32": _Layout("fp32 scales of 128x128", _V4, 128, "f32"),
    "e8m0": _Layout("e8m0 scales of 128x128", _V4, 128, "ue8m0"),
    "32x32": _Layout("e8m0 scales of 32x32", _V4_1, 32, "ue8m0"),
    "batched": _Layout("8 batches, with e8m0 scales of 128x128", [(1024, 4096)], 128, "ue8m0", 8),
}


def title(args: argparse.Namespace) -> str:
    return f"FP8 linear: {_LAYOUTS[args.layout].title}; from bf16 up to M=64, and from FP8 above"


def rows(args: argparse.Namespace, machine: Machine) -> Iterator[Row]:
    device, layout = torch.device(machine.device), _LAYOUTS[args.layout]
    gpu = device.type == "cuda"
    weights = fp8_problem.chosen_weights(
        layout.weights if gpu else layout.weights[:1], args.outputs, args.hidden
    )
    shapes = [(m, n, k) for n, k in weights for m in args.tokens or (_TOKENS if gpu else _CPU_TOKENS)]
    peers = set(fp8_peers.installed(device) if args.peers is None else args.peers)
    if layout.block != 128 or layout.batches:
        peers.discard(fp8_peers.DEEP_GEMM)
    if fp8_peers.DEEP_GEMM in peers & set(fp8_peers.installed(device)):
        fp8_peers.precompile(device, [fp8_problem.Problem("block", *shape) for shape in shapes], [])
    for m, n, k in shapes:
        problem = Problem(m, n, k, layout.block, layout.scale_format, layout.batches)
        floor = fp8_problem.floor(machine, problem.bytes_moved, problem.operations)
        yield Row({"M": m, "N": n, "K": k}, floor, _measure(problem, device, peers))


def _measure(problem: Problem, device: torch.device, peers: set[str]) -> dict[str, Result]:
    copies = problem.copies(device)
    expected = problem.exact(copies[0])
    tolerances = {"out": fp8_problem.tolerance(expected)}
    comparison = Comparison[Inputs, Tensor](
        device, copies, lambda _, out: {"out": fp8_problem.error(out, expected)}
    )

    def linear(inputs: Inputs) -> Tensor:
        return fp8.linear(inputs.x if problem.casts else inputs.cast_x, inputs.weight, inputs.scale)

    candidates: dict[str, Prepare[Inputs, Tensor]] = {SENNIT: lambda: (linear, None)}
    if fp8_peers.DEEP_GEMM in peers:
        candidates[fp8_peers.TITLES[fp8_peers.DEEP_GEMM]] = functools.partial(_deep_gemm, comparison)
    own = {}
    if fp8_peers.EAGER in peers:
        candidates[_BF16] = lambda: (_in_bf16, None)
        # It does not cast x, so it differs from the answer by what the cast does.
        cast_error = fp8_problem.error(problem.exact(copies[0], from_cast=False), expected)
        own[_BF16] = {"out": tolerances["out"] + cast_error}
    return comparison.measure_all(candidates, tolerances, own)


def _in_bf16(inputs: Inputs) -> Tensor:
    if inputs.wide_weight.dim() == 2:
        return torch.nn.functional.linear(inputs.x, inputs.wide_weight)
    return torch.einsum("mgk,gnk->mgn", inputs.x, inputs.wide_weight)


def _deep_gemm(comparison: Comparison[Inputs, Tensor]) -> tuple[Callable[[Inputs], Tensor], str | None]:
    """Its product alone, from a cast x and from scales that are already as it reads them on Hopper."""

    def operands_of(inputs: Inputs) -> fp8_problem.Operands:
        _, in_columns = fp8.quantize(inputs.x, (1, 128))
        in_columns.copy_(inputs.cast_x[1])
        return fp8_problem.Operands(inputs.cast_x[0], inputs.weight.t(), in_columns, inputs.scale.float().t())

    operands = {id(inputs): operands_of(inputs) for inputs in comparison.copies}

    def on_inputs(function: fp8_peers.Function) -> Callable[[Inputs], Tensor]:
        return lambda inputs: function(operands[id(inputs)])

    best, config = fp8_peers.prepare(fp8_peers.DEEP_GEMM, lambda each: comparison.time(on_inputs(each), 0))
    return on_inputs(best), config
