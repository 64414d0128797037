"""Tells PyTorch's GEMMs how many SMs they have.

cuBLAS and CUTLASS tile for the whole card whatever the stream. On 116 of an H100's 132 SMs that can leave a
last wave of a few tiles, and a GEMM then takes half as long again.
"""

import ctypes
import functools
import threading
from collections.abc import Callable

import torch

from sennit._runtime import torch_private
from sennit.partition._split import Partition


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handles: dict[torch.device, ctypes.c_void_p] = {}


class _Carveout:
    """PyTorch's count of SMs to leave out, for cuBLASLt and CUTLASS. All threads and devices share it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may pop while this thread pushes
        self._counts: list[int | None] = []  # the user's own, and then those in force

    def push(self, count: int) -> None:
        with self._lock:
            if len(self._counts) < 2:
                self._counts = [torch_private.sm_carveout()]
            self._counts.append(count)
            torch_private.set_sm_carveout(count)

    def pop(self, count: int) -> None:
        with self._lock:
            del self._counts[-1 - self._counts[::-1].index(count)]
            torch_private.set_sm_carveout(self._counts[-1])


_thread, _carveout = _Thread(), _Carveout()


def sms_to_tile_for(partition: Partition) -> int:
    """cuBLAS may choose clusters of four blocks, and those that do not fit would make a second wave."""
    device = partition.device
    if device.type != "cuda" or partition.sm_count == _sm_count(device) or not _has_clusters(device):
        return partition.sm_count
    return partition.cluster_sm_count or 2  # told of more scattered SMs, it fails to launch


def tile_for(device: torch.device, sm_count: int) -> Callable[[], None] | None:
    """Makes this thread's GEMMs tile for `sm_count` SMs. Any thread may call the result to undo it."""
    if device.type != "cuda" or torch.version.cuda is None or sm_count == _sm_count(device):
        return None
    library, handle, before = _library(), _handle(device), ctypes.c_int()
    left_out = _sm_count(device) - sm_count
    _carveout.push(left_out)
    if library is None or handle is None:
        return functools.partial(_carveout.pop, left_out)
    library.cublasGetSmCountTarget(handle, ctypes.byref(before))
    library.cublasSetSmCountTarget(handle, sm_count)

    def undo() -> None:
        library.cublasSetSmCountTarget(handle, before)
        _carveout.pop(left_out)

    return undo


@functools.cache
def _sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def _has_clusters(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The copy that PyTorch is linked to: a library's symbols include those of its dependencies."""
    library = ctypes.PyDLL(torch_private.extension_path())
    return library if hasattr(library, "cublasSetSmCountTarget") else None


def _handle(device: torch.device) -> ctypes.c_void_p | None:
    # Asking for it may create it, which a capture does not allow.
    if device not in _thread.handles and not torch.cuda.is_current_stream_capturing():
        with torch.cuda.device(device):
            _thread.handles[device] = ctypes.c_void_p(torch.cuda.current_blas_handle())
    return _thread.handles.get(device)
