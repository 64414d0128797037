"""Sennit: the kernels that lie between the sublayers of a transformer with hyper-connections.

Submodules load on first use, so that `import sennit` does not import PyTorch.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from sennit import aoti, comm, compat, fp8, integrations, mhc, moe, nn, partition

    __version__: str

__all__ = [
    "__version__",
    "aoti",
    "check",
    "comm",
    "compat",
    "fp8",
    "integrations",
    "mhc",
    "moe",
    "nn",
    "partition",
]

_SUBMODULES = (
    "aoti",
    "bench",
    "comm",
    "compat",
    "fp8",
    "integrations",
    "mhc",
    "moe",
    "nn",
    "pack",
    "partition",
    "tune",
)


def check(device: torch.device | str | int | None = None) -> None:
    """Raises RuntimeError, once, if a kernel's wait ran out or a communicator failed on `device`.

    An op reports such a failure in its next call, but a graph replay calls no op: call this after
    synchronising one. It does not block. The default is the current GPU, or the CPU where there is none.
    """
    from sennit._runtime import calls, native

    where = calls.native_device(device)
    native.check(native.library().sennit_device_check(where))
    if where.device_type != native.CPU and (guards := sys.modules.get("sennit.comm._replay_guard")):
        guards.report(where.device_id)


if not TYPE_CHECKING:  # a type checker would take this to mean that every name exists

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("sennit._runtime.native").version()
        if name in _SUBMODULES:
            return importlib.import_module(f"sennit.{name}")
        raise AttributeError(f"module 'sennit' has no attribute {name!r}")
