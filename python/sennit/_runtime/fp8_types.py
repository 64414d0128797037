"""FP8's two kinds, and which of them a device has."""

import torch

from sennit._runtime import native, torch_private

WIDE = (torch.bfloat16, torch.float16, torch.float32)  # what FP8 is cast from
OCP = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


@torch_private.run_while_tracing
def _uses_fnuz(index: int | None) -> bool:
    index = torch.cuda.current_device() if index is None else index
    return native.uses_fnuz(native.Device(native.ROCM, index))


def own(device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The device's e4m3 and e5m2."""
    is_amd = torch.version.hip is not None and device.type == "cuda"
    return FNUZ if is_amd and _uses_fnuz(device.index) else OCP


def taken(device: torch.device) -> tuple[torch.dtype, ...]:
    """A GPU takes its own kind alone."""
    return own(device) if device.type == "cuda" else (*OCP, *FNUZ)
