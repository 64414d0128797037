"""Other libraries' FP8 GEMMs, each at its fastest setting.

Run as a module, it makes DeepGEMM compile for the shapes on its command line.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sennit._runtime import torch_private
from sennit.bench import workers
from sennit.bench.fp8.problem import Operands, Problem
from sennit.bench.mhc import problem as mhc_problem

Function = Callable[[Operands], Tensor]

# By their names in --peers.
EAGER, DEEP_GEMM, THREE_LAUNCH = "eager", "deep-gemm", "three-launch"
TITLES = {EAGER: "torch._scaled_mm", DEEP_GEMM: "DeepGEMM"}

_PACKAGES = {EAGER: "torch", DEEP_GEMM: "deep_gemm", THREE_LAUNCH: "triton"}


def installed(device: torch.device) -> list[str]:
    peers = _PACKAGES if device.type == "cuda" else [EAGER]
    return [peer for peer in peers if importlib.util.find_spec(_PACKAGES[peer])]


def serving(recipe: str, peers: Sequence[str]) -> list[str]:
    """Those of `peers` that have a GEMM with this recipe."""
    return [peer for peer in peers if peer == EAGER or (peer, recipe) == (DEEP_GEMM, "block")]


def prepare(peer: str, time: Callable[[Function], float]) -> tuple[Function, str | None]:
    if peer == EAGER:
        return _scaled_mm, None
    settings = {f"pdl={pdl}": functools.partial(deep_gemm_product, pdl=pdl) for pdl in (False, True)}
    best = min(settings, key=lambda name: time(settings[name]))
    return settings[best], best


def _scaled_mm(operands: Operands) -> Tensor:
    return torch_private.scaled_mm(*operands, out_dtype=torch.bfloat16)


@contextlib.contextmanager
def deep_gemm_pdl(pdl: bool) -> Iterator[None]:
    """Whether DeepGEMM uses programmatic dependent launch (PDL). The setting is global."""
    import deep_gemm

    deep_gemm.set_pdl(pdl)
    try:
        yield
    finally:
        deep_gemm.set_pdl(False)


def deep_gemm_product(operands: Operands, pdl: bool = False) -> Tensor:
    import deep_gemm

    a, b, scale_a, scale_b = operands
    out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
    with deep_gemm_pdl(pdl):
        deep_gemm.fp8_gemm_nt((a, scale_a), (b.t(), scale_b.t()), out, compiled_dims="nk")
    return out


def precompile(device: torch.device, gemms: Sequence[Problem], boundaries: Sequence[Problem]) -> None:
    """Fills DeepGEMM's cache."""
    jobs = [f"gemm,{p.m},{p.n},{p.k}" for p in gemms] + [f"boundary,{p.m},0,{p.k}" for p in boundaries]
    workers.run(__name__, device, [[job] for job in jobs])


def _compile(device: torch.device, job: str) -> None:
    kind, *sizes = job.split(",")
    m, n, k = map(int, sizes)
    if kind == "gemm":
        deep_gemm_product(Problem("block", m, n, k).copies(device)[0])
        return
    from sennit.bench.mhc.peers import three_launches

    boundary = mhc_problem.Problem(m, k)
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    for launches in three_launches.candidates(boundary, sm_count, deep_gemm=True):
        launches(boundary.copies(device)[0])


if __name__ == "__main__":
    workers.serve(_compile)
