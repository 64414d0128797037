"""Which other libraries run the layer, and on which problems.

Run as a module, it makes them compile for the jobs on its command line.
"""

import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from sennit.bench import workers
from sennit.bench.linear import deep_gemm, vllm
from sennit.bench.linear.problem import Candidate, Data, Problem, product

# By their names in --peers.
DEEP_GEMM, HUMMING, EAGER = "deep-gemm", "humming", "eager"
VLLM_DEEP_GEMM, VLLM_CUTLASS, FLASHINFER = "vllm-deep-gemm", "vllm-cutlass", "flashinfer"


@dataclass(frozen=True)
class Peer:
    title: str
    packages: Sequence[str]
    serves: Callable[[Problem], bool]
    prepare: Callable[[Data], Candidate]
    takes_cast: bool = False  # Sennit's. The others cast x in their own way, or not at all.


def _in_bf16(data: Data) -> Candidate:
    xs, weights = data.copies(data.x), data.copies(data.wide_weight().bfloat16())
    return Candidate(xs, {None: lambda i: product(xs[i], weights[i])})


def _decoding(problem: Problem) -> bool:
    return problem.block == 128 and problem.casts and not problem.batches


def _swapped(problem: Problem) -> bool:
    return _decoding(problem) and problem.m < vllm.SWAPPED_BELOW


PEERS = {
    DEEP_GEMM: Peer("DeepGEMM", ["deep_gemm"], lambda p: p.block == 128, deep_gemm.prepare, takes_cast=True),
    VLLM_DEEP_GEMM: Peer("vLLM DeepGEMM", ["vllm", "deep_gemm"], _decoding, vllm.with_deep_gemm),
    VLLM_CUTLASS: Peer("vLLM CUTLASS", ["vllm"], _decoding, vllm.with_cutlass),
    FLASHINFER: Peer("FlashInfer", ["flashinfer"], _swapped, vllm.with_flashinfer),
    HUMMING: Peer("vLLM Humming", ["vllm", "humming"], lambda p: p.block == 32, vllm.with_humming),
    EAGER: Peer("PyTorch in bf16", [], lambda _: True, _in_bf16),
}


def installed(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return [EAGER]
    return [name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.packages))]


def serving(problem: Problem, asked: Sequence[str] | None, device: torch.device) -> list[str]:
    """Unless it is asked for, bf16 is left out where DeepGEMM runs: engines would not take it there."""
    names = installed(device) if asked is None else asked
    found = [name for name, peer in PEERS.items() if name in names and peer.serves(problem)]
    if asked is None and DEEP_GEMM in found:
        found.remove(EAGER)
    return found


def precompile(device: torch.device, plan: Mapping[Problem, Sequence[str]]) -> set[str]:
    """Fills the caches of each problem's peers. Returns those that crashed, and so must not be timed."""
    compiling = set(installed(device)) - {EAGER}
    problems = sorted(plan, key=lambda problem: problem.m)  # each process gets some of every cost
    return workers.run_peers(
        __name__, device, ((each, [name for name in plan[each] if name in compiling]) for each in problems)
    )


def _compile(device: torch.device, job: str) -> None:
    name, *fields = json.loads(job)
    for call in PEERS[name].prepare(Problem(*fields).data(device, copies=1)).settings.values():
        call(0)


if __name__ == "__main__":
    workers.serve(_compile)
