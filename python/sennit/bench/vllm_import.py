"""Imports parts of vLLM 0.36 without an engine, on a stand-in for its CUDA platform."""

import importlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from sennit.bench.mhc.peers import partial_import
from sennit.bench.mhc.peers.partial_import import Holder

OPS = "vllm._custom_ops"
UTILS = "vllm.model_executor.layers.quantization.utils"

_EXTENSION = "vllm._C_stable_libtorch"
_MODULES = (
    *(_EXTENSION, OPS, "vllm.envs", "vllm.scalar_type", "vllm.model_executor.utils", "vllm.utils.humming"),
    *(f"{UTILS}.{name}" for name in ("fp8_utils", "quant_utils")),
    *(f"{UTILS}.humming{name}" for name in ("", ".linear", ".schema")),
)


class Capability(NamedTuple):
    major: int
    minor: int

    def to_int(self) -> int:
        return 10 * self.major + self.minor


def capability(index: int | None = None) -> Capability:
    return Capability(*torch.cuda.get_device_capability(index))


def install(modules: Collection[str], supplied: Mapping[str, object], **platform: object) -> None:
    """With what a suite needs beyond the casts, the main extension and Humming. The first call holds."""
    common = {
        "vllm.platforms.current_platform": Holder(
            is_cuda=lambda: True,
            is_cuda_alike=lambda: True,
            fp8_dtype=lambda: torch.float8_e4m3fn,
            import_kernels=lambda: importlib.import_module(_EXTENSION),
            has_device_capability=lambda least: capability().to_int() >= least,
            get_device_capability=capability,
            **platform,
        ),
        "vllm.utils.platform_utils.num_compute_units": (
            lambda index: torch.cuda.get_device_properties(index).multi_processor_count
        ),
    }
    partial_import.install("vllm", (*_MODULES, *modules), {**common, **supplied})


def module_with(parameters: Mapping[str, torch.Tensor]) -> Any:
    """A layer for vLLM to load. It gets copies, since it may repack them in place."""
    layer = torch.nn.Module()
    for name, tensor in parameters.items():
        setattr(layer, name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return layer
