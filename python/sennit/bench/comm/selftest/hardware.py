"""What the ranks run on."""

import os
import platform
import re
import subprocess
from collections.abc import Sequence
from typing import Any

import torch

import sennit
from sennit._runtime import calls, native

CPU = "ranks on the CPU"
SHARED = "ranks that share a GPU"
SEPARATE = "a GPU for each rank"

_SETTINGS = ("NCCL_", "SENNIT_", "CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_TOOL_SECONDS = 20


def card(device: torch.device) -> str | None:
    """Its UUID, since ranks may number the cards differently."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def placement(cards: Sequence[str | None]) -> str:
    return CPU if None in cards else SEPARATE if len(set(cards)) == len(cards) else SHARED


def describe(device: torch.device, rank: int) -> dict[str, Any]:
    info = native.describe(calls.native_device(device))
    versions = {
        "sennit": sennit.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    facts: dict[str, Any] = {
        "device": str(device),
        "name": info.name,
        "target": info.target,
        "processors": info.sm_count,
        "card": card(device),
        "peer_access": {},
        "topology": None,
        "versions": versions,
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)},
    }
    if device.type == "cuda":
        versions |= {"driver": info.driver, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
        others = [torch.device("cuda", i) for i in range(torch.cuda.device_count()) if i != device.index]
        facts["peer_access"] = {
            card(other): torch.cuda.can_device_access_peer(device, other) for other in others
        }
        facts["topology"] = _topology() if rank == 0 else None
    return facts


def _topology() -> str | None:
    """In the words of the vendor's tool, where that is installed and answers."""
    command = ["rocm-smi", "--showtopotype"] if torch.version.hip else ["nvidia-smi", "topo", "-m"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TOOL_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return re.sub(r"\x1b\[\d*m", "", done.stdout).expandtabs().strip("\n")
