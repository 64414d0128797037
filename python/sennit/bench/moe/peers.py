"""Which other libraries run the experts, and on which problems.

Run as a module, it makes them compile for the jobs on its command line.
"""

import functools
import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from sennit.bench import workers
from sennit.bench.moe import deep_gemm, humming, plain, vllm
from sennit.bench.moe.problem import Data, Format, Problem, Settings

# By their names in --peers.
DEEP_GEMM, TRITON, EAGER = "deep-gemm", "triton", "eager"
HUMMING, HUMMING_ROWS, HUMMING_BF16 = "humming", "humming-rows", "humming-bf16"
VLLM_HUMMING, VLLM_TRITON, VLLM_FLASHINFER = "vllm-humming", "vllm-triton", "vllm-flashinfer"

MOST_BLOCK_TOKENS = 8192  # vLLM cuts a longer prompt into steps


@dataclass(frozen=True)
class Peer:
    title: str
    packages: Sequence[str]
    serves: Callable[[Problem], bool]
    prepare: Callable[[Data], Settings]


def _alone(form: Format) -> Callable[[Problem], bool]:
    return lambda problem: problem.format == form and problem.splits_experts


def _block(form: Format) -> Callable[[Problem], bool]:
    return lambda problem: problem.format == form and problem.tokens <= MOST_BLOCK_TOKENS


def _fp8_block_by_experts(problem: Problem) -> bool:
    return _block("fp8")(problem) and problem.splits_experts


def _humming(title: str, form: humming.Input) -> Peer:
    return Peer(title, ["humming"], _alone("mxfp4"), functools.partial(humming.prepare, form=form))


PEERS = {
    HUMMING: _humming("Humming 1x128", "blocks"),
    HUMMING_ROWS: _humming("Humming rows", "rows"),
    HUMMING_BF16: _humming("Humming bf16", "bf16"),
    DEEP_GEMM: Peer("DeepGEMM", ["deep_gemm"], _alone("fp8"), deep_gemm.prepare),
    TRITON: Peer("Triton", ["vllm", "triton"], _alone("fp8"), vllm.triton_products),
    VLLM_HUMMING: Peer("vLLM Humming", ["vllm", "triton", "humming"], _block("mxfp4"), vllm.with_humming),
    VLLM_TRITON: Peer("vLLM Triton", ["vllm", "triton"], _block("fp8"), vllm.with_triton),
    VLLM_FLASHINFER: Peer("vLLM FlashInfer", ["flashinfer"], _fp8_block_by_experts, vllm.with_flashinfer),
    EAGER: Peer("PyTorch in bf16", [], lambda _: True, plain.in_bf16),
}


def usual(device: torch.device) -> list[str]:
    """Those that are installed, but for FlashInfer: its first call builds a large library."""
    if device.type != "cuda":
        return [EAGER]
    found = (name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.packages)))
    return [name for name in found if name != VLLM_FLASHINFER]


def serving(problem: Problem, names: Sequence[str]) -> list[str]:
    return [name for name, peer in PEERS.items() if name in names and peer.serves(problem)]


def precompile(device: torch.device, plan: Mapping[Problem, Sequence[str]]) -> set[str]:
    """Fills the caches of each problem's peers. Returns those that crashed, and so must not be timed."""
    compiling = set(usual(device)) - {EAGER}
    jobs = ((problem, [name]) for problem, names in plan.items() for name in names if name in compiling)
    return workers.run_peers(__name__, device, jobs)


def _compile(device: torch.device, job: str) -> None:
    name, *fields = json.loads(job)
    torch.cuda.empty_cache()  # many processes share the card, and a job holds gigabytes
    for call in PEERS[name].prepare(Data(Problem(*fields), device)).values():
        call(0)


if __name__ == "__main__":
    workers.serve(_compile)
