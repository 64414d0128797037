"""TransformerEngine's Triton mHC kernels as a peer, from the installed package.

Only its two mHC files are loaded, so `pip install --no-deps transformer-engine` is enough.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sennit.bench.comparison import Comparison
from sennit.bench.mhc.problem import EPS, MIXES, SINKHORN_ITERS, STREAMS, Inputs
from sennit.bench.mhc_backward import training
from sennit.bench.mhc_backward.training import Gradients, Step
from sennit.bench.report import Result
from sennit.mhc import Boundary

_PACKAGE = "transformer_engine"


def installed() -> bool:
    return all(importlib.util.find_spec(package) is not None for package in (_PACKAGE, "triton"))


def measure(comparison: Comparison[Step, Gradients], tolerances: Mapping[str, float]) -> Result:
    """Its time in its own layout, which has the streams innermost, at its faster setting."""

    def errors(step: Step, gradients: Gradients) -> dict[str, float]:
        fn = gradients["fn"].view(MIXES, -1, STREAMS).mT.flatten(1)
        return comparison.errors(step, gradients | {"residual": gradients["residual"].mT, "fn": fn})

    own = Comparison(comparison.device, [in_own_layout(step) for step in comparison.copies], errors)

    def prepare() -> tuple[Callable[[Step], Gradients], str]:
        if comparison.device.type != "cuda" or not installed():
            raise RuntimeError(f"it needs a GPU, {_PACKAGE} and triton")
        settings = {split: training.through(boundary(own.copies[0].inputs, split)) for split in (True, False)}
        best = min(settings, key=lambda split: own.time(settings[split], seconds=0))
        return settings[best], f"use_split_k={best}"

    return own.measure(prepare, tolerances)


def in_own_layout(step: Step) -> Step:
    fn = step.inputs.fn.view(MIXES, STREAMS, -1).mT.flatten(1)
    residual, *others = step.upstream
    assert residual is not None
    inputs = step.inputs._replace(residual=step.inputs.residual.mT.contiguous(), fn=fn)
    return Step(inputs, (residual.mT.contiguous(), *others))


def boundary(like: Inputs, split_k: bool) -> Callable[[Inputs], Boundary]:
    ops = _ops()
    # With a weight for step 2's norm, a Triton kernel takes fn's gradient from the bf16 residual. Without
    # one the package copies the residual to fp32 for cuBLAS, which moves five times the bytes.
    with torch.inference_mode(False):
        ones = torch.ones_like(like.fn[0])

    def forward(inputs: Inputs) -> Boundary:
        rows: Tensor = ops.mhc_fused_expand_combine(
            inputs.x[None], None, inputs.post_mix[None], inputs.residual[None], inputs.comb_mix[None], STREAMS
        )
        flat = rows.view(len(inputs.x), -1)
        products, squares = ops.mhc_fused_projection(flat, inputs.fn, norm_weight=ones, use_split_k=split_k)
        pre, post, logits = ops.mhc_fused_scale(products, inputs.scale, inputs.base[None], squares, STREAMS)
        comb = ops.mhc_fused_sinkhorn(logits.view(1, -1, STREAMS, STREAMS), STREAMS, iters=SINKHORN_ITERS)
        u = ops.mhc_fused_aggregate(rows, (pre if inputs.pre_mix is None else inputs.pre_mix)[None], STREAMS)
        y = torch.nn.functional.rms_norm(u.squeeze(0), u.shape[-1:], inputs.norm_weight, EPS)
        return Boundary(rows.squeeze(0), pre, post, comb.squeeze(0), y)

    return forward


@functools.cache
def _ops() -> Any:
    package = importlib.util.find_spec(_PACKAGE)
    assert package is not None
    folder = Path(package.origin or "").parent
    imports: dict[str, Any] = {
        f"{_PACKAGE}.common.triton.mhc": _load("kernels", folder / "common/triton/mhc.py"),
        f"{_PACKAGE}.pytorch.cpp_extensions.gemm": SimpleNamespace(general_gemm=None),  # see `ones`
    }
    lent = {name: module for name, module in imports.items() if name not in sys.modules}
    sys.modules.update(lent)
    try:
        return _load("ops", folder / "pytorch/triton/mhc.py")
    finally:
        for name in lent:
            del sys.modules[name]


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{_PACKAGE}_mhc_{name}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
