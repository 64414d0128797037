"""Where a step's time goes, from the times at which its kernels start and end."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

IDLE = "between kernels"

# The first that matches a kernel's name. Attention's kernels cast and take a top k too, and the
# boundary's and the experts' include products.
_PATTERNS = {
    "boundary": r"mhc|hc_prenorm|hc_head|hc_expand",
    "attention": r"attn|mla|rope|indexer|compress|mqa|per_?row|persistent_topk|cooperative_topk"
    r"|kda|conv1d|delta_rule|kpool",
    "experts' products": r"^moe_(sm90|portable_product)|humming|marlin_moe|fused_moe_kernel|GemmType\)[125]",
    "routing, sorting and sums": r"moe(?!_portable_logits)|topk|expert|silu|swiglu|act_and_mul"
    r"|ep_scatter|ep_gather",
    "casts": r"^fp8_\w*cast|quant|scale_1x128",
    "dense FP8 products": r"^fp8_|fp8_gemm|gemm_sm90_fp8|fp8_bmm|scaled_mm|float_e4m3|mxfp8gemv",
    "bf16 products": r"logits|nvjet|cublas|gemm|gemv|xmma|splitk",
    "the rest": r"",
}
CATEGORIES = (*_PATTERNS, IDLE)
_PREFIXES = {
    "mhc": r"mhc_(sm90|portable)",
    "linear": r"fp8_(sm90|portable|general)",
    "moe": r"moe_(sm90|portable)",
}
_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


class Kernel(NamedTuple):
    name: str
    start: float  # in microseconds
    end: float


def record(work: Callable[[], object]) -> list[Kernel]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        return kernels_in(json.loads(path.read_bytes())["traceEvents"])


def kernels_in(events: Iterable[Mapping[str, Any]]) -> list[Kernel]:
    """In the order in which they start. Copies and fills count as kernels."""
    found = (each for each in events if each.get("cat") in _ON_THE_GPU)
    kernels = (Kernel(each["name"], each["ts"], each["ts"] + each["dur"]) for each in found)
    return sorted(kernels, key=lambda kernel: kernel.start)


def durations(kernels: Iterable[Kernel]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for name, start, end in kernels:
        totals[name] = totals.get(name, 0) + end - start
    return totals


def critical_path(kernels: Iterable[Kernel]) -> dict[str, float]:
    """The microseconds for which the step waited on each kernel. They add up to the step's time.

    A trace has no edges. So a kernel is taken to have waited for the one that ended last of those that both
    started and ended before it did. That leaves out what ran beside it on another stream, and the part of a
    dependent launch that overlaps its predecessor.
    """
    latest_first = sorted(kernels, key=lambda kernel: (-kernel.end, kernel.start))
    path = latest_first[:1]
    for kernel in latest_first:
        if kernel.start < path[-1].start:
            path.append(kernel)
    waits, now = [], path[-1].start if path else 0
    for name, start, end in reversed(path):
        if start > now:
            waits.append(Kernel(IDLE, now, start))
        waits.append(Kernel(name, max(start, now), end))
        now = end
    return durations(waits)


def category_of(name: str) -> str:
    if name == IDLE:
        return IDLE
    return next(category for category, pattern in _PATTERNS.items() if re.search(pattern, name, re.I))


def shares(times: Mapping[str, float]) -> dict[str, float]:
    """Of each category, as fractions of the whole."""
    found, whole = dict.fromkeys(CATEGORIES, 0.0), sum(times.values())
    for name, time in times.items():
        found[category_of(name)] += time / whole
    return found


def parts_served(names: Iterable[str]) -> set[str]:
    """Those of `SENNIT_PLUGINS` that have a kernel among these."""
    return {part for name in names for part, prefix in _PREFIXES.items() if re.match(prefix, name)}
