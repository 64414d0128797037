"""libsennit through ctypes, for the calls that take no tensors."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

# The package is an installation prefix, with lib/, include/ and share/ inside it.
PREFIX = Path(__file__).parents[1]

# DLDeviceType
CPU = 1
CUDA = 2
ROCM = 10

# DLDataTypeCode
_E4M3_FNUZ = 11

# sennit_status
INVALID_VALUE = 1
INVALID_TYPE = 2
UNSUPPORTED = 3
OUT_OF_MEMORY = 7


class Device(ctypes.Structure):
    """DLDevice."""

    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class _DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char * 128),
        ("target", ctypes.c_char * 64),
        ("sm_count", ctypes.c_int32),
        ("driver_version", ctypes.c_int32),
    )


class DeviceInfo(NamedTuple):
    name: str
    target: str
    sm_count: int
    driver_version: int

    @property
    def driver(self) -> str:
        name = "HIP" if self.target.startswith("gfx") else "CUDA"
        return f"{name} {self.driver_version // 1000}.{self.driver_version % 1000 // 10}"


def library_path(name: str) -> Path:
    path = PREFIX / "lib" / f"lib{name}.so"
    if not path.is_file():
        raise ImportError(
            f"{path} is missing: this is Sennit's source, or a broken install. "
            "Run `pip install .` in the checkout, and keep its python/ folder off the path."
        )
    return path


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path("sennit")))
    loaded.sennit_last_error.restype = ctypes.c_char_p
    loaded.sennit_version.restype = ctypes.c_char_p
    return loaded


def error(status: int, message: str) -> Exception:
    """The exception that stands for a failed status."""
    return {INVALID_VALUE: ValueError, INVALID_TYPE: TypeError}.get(status, RuntimeError)(message)


def check(status: int) -> None:
    """Raises this thread's last error unless `status` is a success."""
    if status != 0:
        raise error(status, library().sennit_last_error().decode(errors="replace"))


def version() -> str:
    return str(library().sennit_version().decode())


def gpu_type() -> int:
    """What "cuda" means to the installed PyTorch, whose ROCm builds give AMD's cards that name."""
    if "torch" not in sys.modules:
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_hip.so").exists():
            importlib.import_module("torch")  # so that Sennit finds its HIP loaded, and opens no other
    torch = sys.modules.get("torch")
    return ROCM if torch and torch.version.hip else CUDA


def device_count(device_type: int) -> int:
    count = ctypes.c_int32()
    check(library().sennit_device_count(device_type, ctypes.byref(count)))
    return count.value


def uses_fnuz(device: Device) -> bool:
    """Whether the device's own FP8 is of the `fnuz` kind."""
    dtype = (ctypes.c_uint8 * 4)()  # a DLDataType
    check(library().sennit_fp8_e4m3_type(device, dtype))
    return dtype[0] == _E4M3_FNUZ


def describe(device: Device) -> DeviceInfo:
    info = _DeviceInfo(struct_size=ctypes.sizeof(_DeviceInfo))
    check(library().sennit_device_describe(device, ctypes.byref(info)))
    return DeviceInfo(info.name.decode(), info.target.decode(), info.sm_count, info.driver_version)
