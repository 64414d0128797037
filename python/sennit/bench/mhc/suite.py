"""`sennit bench mhc`: the fused boundary against three launches, the engines' kernels and eager PyTorch."""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from sennit import mhc, pack
from sennit.bench import foreign
from sennit.bench.comparison import Comparison, Prepare
from sennit.bench.machine import Machine
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc.peers import engines, libraries
from sennit.bench.mhc.problem import DTYPES, Function, Inputs, Problem
from sennit.bench.report import SENNIT, Row

HIDDEN = (7168, 5120, 4096)
_GPU_TOKENS = (1, 16, 64, 200, 1025, 4096, 32768)
_CPU_TOKENS = (1, 16, 256, 1025)

# Sennit is held to its documented accuracy, and peers to what TF32 products allow.
_TOLERANCES = {"residual": 2e-3, "mixes": 1e-4, "y": 3e-3, "y_fp8": 4e-2}
_SMALL_TOLERANCES = {**_TOLERANCES, "residual": 4e-3, "y": 1.2e-2}  # rounding averages out less
_PEER_TOLERANCES = {**_SMALL_TOLERANCES, "mixes": 5e-3}
_SMALL_VALUES = 4096
_FP16_GAIN = 8  # on bf16's rounding
_PEER_TILE = 128

_PORTABLE = "portable"  # Sennit's kernel for any card. It is timed only if it is asked for.
_MOST_USUAL_HIDDEN = 65536  # as in the rule for its quicker form
_FOREIGN = "torch.neg"

_Candidates = dict[str, Prepare[Inputs, mhc.Boundary]]


def _in_tiles(problem: Problem) -> bool:
    return problem.dtype == torch.bfloat16 and problem.hidden % _PEER_TILE == 0


def _bf16(problem: Problem) -> bool:
    return _in_tiles(problem) and problem.quant is None


@dataclass(frozen=True)
class _Peer:
    packages: tuple[str, ...] = ()  # a peer that needs any runs on a GPU only
    shipped: Callable[[Sequence[Inputs]], Function] | None = None  # for the kernels of others, on Hopper
    serves: Callable[[Problem], bool] = lambda _: True


PEERS = {
    "three-launch": _Peer(("triton",), serves=_in_tiles),
    "deep-gemm": _Peer(("triton", "deep_gemm"), serves=_in_tiles),
    "vllm": _Peer(("vllm", "tilelang", "deep_gemm"), engines.vllm, _bf16),
    "vllm-cute": _Peer(
        ("vllm", "cutlass"),
        engines.vllm_cute,
        lambda problem: _bf16(problem) and problem.shifted and problem.tokens <= engines.VLLM_CUTE_TOKENS,
    ),
    "sglang": _Peer(("sglang", "tilelang", "triton", "deep_gemm"), engines.sglang, _bf16),
    "tile-kernels": _Peer(("tile_kernels", "tilelang", "deep_gemm"), libraries.tile_kernels, _bf16),
    "flashinfer": _Peer(
        ("flashinfer", "tvm_ffi", "triton", "deep_gemm"),
        libraries.flashinfer,
        lambda problem: _bf16(problem) and not problem.shifted,
    ),
    "eager": _Peer(),
    _PORTABLE: _Peer(("sennit",)),
}


def title(args: argparse.Namespace) -> str:
    cast = f", FP8 {args.quant}" if args.quant else ""
    after = foreign.COLD_TITLE if args.cold else foreign.TITLE if args.after_foreign else ""
    return (
        f"mHC post_pre: {args.mode}, {args.dtype}, {mhc_problem.STREAMS} streams, with the norm{cast}{after}"
    )


def problems(args: argparse.Namespace, machine: Machine) -> Iterator[Problem]:
    for hidden in args.hidden or HIDDEN:
        for tokens in args.tokens or (_CPU_TOKENS if machine.device == "cpu" else _GPU_TOKENS):
            yield Problem(tokens, hidden, args.mode == "shifted", args.quant, DTYPES[args.dtype])


def rows(args: argparse.Namespace, machine: Machine) -> Iterator[Row]:
    peers = args.peers
    if peers is None:
        peers = [
            name for name, peer in PEERS.items() if name != _PORTABLE and _obstacle(peer, machine) is None
        ]
    for problem in problems(args, machine):
        yield measure(problem, machine, peers, args.after_foreign, args.cold)


def tolerances(problem: Problem) -> dict[str, float]:
    bounds = _SMALL_TOLERANCES if problem.tokens * problem.hidden < _SMALL_VALUES else _TOLERANCES
    if problem.dtype == torch.bfloat16:
        return bounds
    return bounds | {name: bounds[name] / _FP16_GAIN for name in ("residual", "y")}


def measure(
    problem: Problem,
    machine: Machine,
    peers: Sequence[str] = (),
    after_foreign: bool = False,
    cold: bool = False,
) -> Row:
    """Peers that have no kernel for the problem are left out."""
    device = torch.device(machine.device)
    comparison = Comparison(device, problem.copies(device), mhc_problem.errors)
    candidates: _Candidates = {SENNIT: lambda: _sennit(comparison.copies[0])}
    for name in peers:
        if PEERS[name].serves(problem):
            candidates[name] = functools.partial(_prepare, name, problem, machine, comparison)
    if after_foreign or cold:
        candidates = _after_foreign(candidates, comparison.copies, cold)
    results = comparison.measure_all(
        candidates, _PEER_TOLERANCES, dict.fromkeys((SENNIT, _PORTABLE), tolerances(problem))
    )
    if after_foreign or cold:
        alone = results.pop(_FOREIGN)
        results = {name: foreign.less(result, alone) for name, result in results.items()}
    return Row({"T": problem.tokens, "H": problem.hidden}, machine.floor(problem.bytes_moved), results)


def _after_foreign(candidates: _Candidates, copies: Sequence[Inputs], cold: bool) -> _Candidates:
    """With one more, for the foreign kernels alone."""
    write, places = (
        foreign.writer([each.x for each in copies]),
        {id(each): i for i, each in enumerate(copies)},
    )
    sweep = foreign.sweeper(copies[0].x.device) if cold else lambda: None
    right = mhc_problem.fused(copies[0])

    def prefixed(prepare: Prepare[Inputs, mhc.Boundary]) -> tuple[Function, str | None]:
        function, config = prepare()
        return lambda inputs: (sweep(), write(places[id(inputs)]), function(inputs))[-1], config

    everyone = candidates | {_FOREIGN: lambda: (lambda _: right, None)}
    return {name: functools.partial(prefixed, prepare) for name, prepare in everyone.items()}


def _sennit(inputs: Inputs) -> tuple[Function, str | None]:
    mhc_problem.fused(inputs)
    return mhc_problem.fused, pack.last_kernel() if inputs.x.is_cuda else None


def _portable(problem: Problem) -> tuple[Function, str]:
    usual = problem.hidden % 8 == 0 and problem.hidden <= _MOST_USUAL_HIDDEN
    (label,) = (label for label, dtype in DTYPES.items() if dtype == problem.dtype)
    kernel = f"mhc_portable_{label}_{'n4' if usual else 'any'}"

    def forced(inputs: Inputs) -> mhc.Boundary:
        with pack.force("mhc.post_pre", kernel):
            return mhc_problem.fused(inputs)

    return forced, kernel


def _obstacle(peer: _Peer, machine: Machine) -> str | None:
    if peer.packages and machine.device == "cpu":
        return "it needs a GPU"
    if peer.shipped and not machine.target.startswith("sm_90"):
        return "it is called as on Hopper, and needs one"
    missing = [package for package in peer.packages if importlib.util.find_spec(package) is None]
    return f"it needs {' and '.join(missing)}" if missing else None


def _prepare(
    name: str, problem: Problem, machine: Machine, comparison: Comparison[Inputs, mhc.Boundary]
) -> tuple[Function, str | None]:
    peer = PEERS[name]
    if obstacle := _obstacle(peer, machine):
        raise RuntimeError(obstacle)
    if peer.shipped:
        return peer.shipped(comparison.copies), None
    if name == _PORTABLE:
        return _portable(problem)
    if name == "eager":
        return mhc_problem.eager, None
    from sennit.bench.mhc.peers import three_launches

    briefly = functools.partial(comparison.time, seconds=0)
    best = three_launches.tune(problem, machine.processors, briefly, deep_gemm=name == "deep-gemm")
    return best, str(best)
