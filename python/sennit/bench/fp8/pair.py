"""The boundary and the GEMM after it, against three launches, a cast and the fastest peer's GEMM."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sennit import fp8, mhc
from sennit.bench.comparison import Comparison
from sennit.bench.fp8 import peers as fp8_peers
from sennit.bench.fp8 import problem as fp8_problem
from sennit.bench.fp8.problem import Operands, Problem
from sennit.bench.machine import Machine
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.report import SENNIT, Result

_TOLERANCES = {"out": 4e-2}  # the answer is taken from y before its cast


class Inputs(NamedTuple):
    boundary: mhc_problem.Inputs
    gemm: Operands  # the boundary's y stands in for its a


def boundary_of(problem: Problem) -> mhc_problem.Problem:
    return mhc_problem.Problem(problem.m, problem.k)


def measure(problem: Problem, machine: Machine, peers: Sequence[str]) -> dict[str, Result]:
    device = torch.device(machine.device)
    boundaries, gemms = boundary_of(problem).copies(device), problem.copies(device)
    count = max(len(boundaries), len(gemms))
    copies = [Inputs(boundaries[i % len(boundaries)], gemms[i % len(gemms)]) for i in range(count)]
    y = mhc_problem.eager(boundaries[0]).y
    assert y is not None
    expected = y.double() @ fp8_problem.weight_of(gemms[0], "block")

    comparison = Comparison[Inputs, Tensor](
        device, copies, lambda _, out: {"out": fp8_problem.error(out, expected)}
    )
    results = {SENNIT: comparison.measure(lambda: (_sennit, None), _TOLERANCES)}
    if fp8_peers.THREE_LAUNCH in peers:
        prepare = functools.partial(_prepare_peer, problem, machine, peers, copies)
        results[fp8_peers.THREE_LAUNCH] = comparison.measure(prepare, _TOLERANCES)
    return results


def _sennit(inputs: Inputs) -> Tensor:
    cast = mhc.post_pre(*inputs.boundary[:8], quant="1x128", return_y=False)
    assert cast.y_fp8 is not None
    return fp8.scaled_mm(cast.y_fp8, inputs.gemm.b, cast.y_scale, inputs.gemm.scale_b)


def _prepare_peer(
    problem: Problem, machine: Machine, peers: Sequence[str], copies: Sequence[Inputs]
) -> tuple[Callable[[Inputs], Tensor], str]:
    from sennit.bench.mhc.peers import three_launches

    device = torch.device(machine.device)
    gemms = Comparison[Operands, Tensor](device, [inputs.gemm for inputs in copies], lambda *_: {})
    time_gemm = functools.partial(gemms.time, seconds=0)
    found, refusals = {}, []
    for peer in fp8_peers.serving("block", peers):
        try:
            function, _ = fp8_peers.prepare(peer, time_gemm)
            found[fp8_peers.TITLES[peer]] = (time_gemm(function), function)
        except Exception as error:  # another may serve the shape
            refusals.append(f"{fp8_peers.TITLES[peer]}: {str(error).partition(chr(10))[0]}")
    if not found:
        raise RuntimeError(f"no peer's GEMM ran ({'; '.join(refusals) or 'none was chosen'})")
    title = min(found, key=lambda name: found[name][0])
    multiply = found[title][1]

    boundaries = Comparison[mhc_problem.Inputs, mhc.Boundary](
        device, [inputs.boundary for inputs in copies], lambda *_: {}
    )
    time_boundary = functools.partial(boundaries.time, seconds=0)
    projections = [False, True] if fp8_peers.TITLES[fp8_peers.DEEP_GEMM] in found else [False]
    tune = functools.partial(three_launches.tune, boundary_of(problem), machine.processors, time_boundary)
    launches = min(map(tune, projections), key=time_boundary)

    def run(inputs: Inputs) -> Tensor:
        y = launches(inputs.boundary).y
        assert y is not None
        a, scale_a = fp8.quantize(y)  # Sennit's own, which moves the least that a cast can
        return multiply(inputs.gemm._replace(a=a, scale_a=scale_a))

    return run, f"{launches}, then {title}"
