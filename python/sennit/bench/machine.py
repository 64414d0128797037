"""The device that a benchmark runs on, and how fast it can move bytes."""

import os
from dataclasses import dataclass

import torch

import sennit
from sennit._runtime import calls, native
from sennit.bench import timer

# Fixed where published figures must be comparable from run to run. Elsewhere a copy is measured.
_FLOOR_BANDWIDTH = {"NVIDIA H100 80GB HBM3": 3.0e12}

_GPU_COPY_BYTES = 1 << 30
_CPU_COPY_BYTES = 1 << 28


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    target: str
    processors: int  # SMs, or PyTorch's threads
    copy_bandwidth: float  # bytes read and written a second
    floor_bandwidth: float
    versions: dict[str, str]

    def floor(self, bytes_moved: int) -> float:
        """The microseconds that moving these bytes takes."""
        return 1e6 * bytes_moved / self.floor_bandwidth

    def __str__(self) -> str:
        unit = "threads" if self.device == "cpu" else "SMs"
        return f"{self.name} ({self.target}, {self.processors} {unit})"


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best one here. Under torchrun each rank has its own GPU."""
    if name in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    chosen = calls.native_device(name)
    if chosen.device_type == native.CPU:
        return torch.device("cpu")
    if chosen.device_id >= torch.cuda.device_count():
        raise ValueError(f"device: got {name}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(chosen.device_id)  # Triton launches on the current device
    return torch.device("cuda", chosen.device_id)


def survey(device: torch.device) -> Machine:
    info = native.describe(calls.native_device(device))
    versions = {"sennit": sennit.__version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions["driver"] = info.driver
    bandwidth = _copy_bandwidth(device)
    return Machine(
        device=str(device),
        name=info.name,
        target=info.target,
        processors=info.sm_count if device.type == "cuda" else torch.get_num_threads(),
        copy_bandwidth=bandwidth,
        floor_bandwidth=_FLOOR_BANDWIDTH.get(info.name, bandwidth),
        versions=versions,
    )


def _copy_bandwidth(device: torch.device) -> float:
    size = _GPU_COPY_BYTES if device.type == "cuda" else _CPU_COPY_BYTES
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    # A kernel, as the candidates are. In a graph, copy_ would become a node for the copy engine.
    return 2e6 * size / timer.measure([lambda: torch.neg(source, out=target)], device)
