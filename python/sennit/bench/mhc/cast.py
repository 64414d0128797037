"""`sennit bench mhc-cast`: the boundary with y in FP8, against the same with y in bf16 and in both."""

import argparse
import dataclasses
from collections.abc import Iterator

import torch

from sennit import mhc
from sennit.bench.comparison import Comparison
from sennit.bench.machine import Machine
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc import suite
from sennit.bench.mhc.problem import Function, Inputs
from sennit.bench.report import SENNIT, Row

_DEFAULT_QUANT: mhc.Quant = "1x128"


def _fp8(inputs: Inputs) -> mhc.Boundary:
    return mhc.post_pre(*inputs[:8], pre_mix=inputs.pre_mix, quant=inputs.quant, return_y=False)


def _bf16(inputs: Inputs) -> mhc.Boundary:
    return mhc.post_pre(*inputs[:8], pre_mix=inputs.pre_mix)


def _errors(inputs: Inputs, result: mhc.Boundary) -> dict[str, float]:
    return mhc_problem.errors(inputs._replace(quant=None) if result.y_fp8 is None else inputs, result)


PEERS: dict[str, Function] = {"bf16": _bf16, "both": mhc_problem.fused}


def title(args: argparse.Namespace) -> str:
    return f"mHC post_pre: {args.mode}, with y in FP8 {args.quant or _DEFAULT_QUANT} alone"


def rows(args: argparse.Namespace, machine: Machine) -> Iterator[Row]:
    device = torch.device(machine.device)
    functions = {
        SENNIT: _fp8,
        **{name: PEERS[name] for name in (PEERS if args.peers is None else args.peers)},
    }
    for given in suite.problems(args, machine):
        problem = dataclasses.replace(given, quant=args.quant or _DEFAULT_QUANT)
        comparison = Comparison(device, problem.copies(device), _errors)
        candidates = {name: lambda f=function: (f, None) for name, function in functions.items()}
        results = comparison.measure_all(candidates, suite.tolerances(problem))
        floor = machine.floor(problem.bytes_moved - 2 * problem.tokens * problem.hidden)
        yield Row({"T": problem.tokens, "H": problem.hidden}, floor, results)
