"""Partitions, over the C functions that grant them."""

import ctypes
import gc
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from sennit._runtime import calls, native
from sennit.partition._streams import CpuStream

DeviceLike = torch.device | str | int | None

_REST = -1  # SENNIT_PARTITION_REST
_MOST_SMS = 2**31 - 1


class Partition:
    """Some of a GPU's SMs, or of the CPU's cores. `split` makes them.

    It holds them until `release()`, the end of a `with` block, or the last reference to it and its stream.
    """

    device: torch.device
    sm_count: int
    cluster_sm_count: int  # those that are not too scattered for a cluster of more than two blocks
    _stream: Any

    def __init__(self, device: torch.device, handle: ctypes.c_void_p) -> None:
        library = native.library()
        sm_count, cluster_sm_count, stream = ctypes.c_int32(), ctypes.c_int32(), ctypes.c_void_p()
        native.check(library.sennit_partition_sm_count(handle, ctypes.byref(sm_count)))
        native.check(library.sennit_partition_cluster_sm_count(handle, ctypes.byref(cluster_sm_count)))
        native.check(library.sennit_partition_stream(handle, ctypes.byref(stream)))
        pointer = stream.value or 0
        self.device = device
        self.sm_count, self.cluster_sm_count = sm_count.value, cluster_sm_count.value
        self._was_used = False
        self._stream = (
            CpuStream(pointer) if device.type == "cpu" else torch.cuda.ExternalStream(pointer, device)
        )
        # Tied to the stream, which is all that some callers keep. PyTorch's streams take no weak reference.
        self._stream._sennit_lease = lease = _Lease()
        self._release = weakref.finalize(lease, library.sennit_partition_release, handle)

    @property
    def stream(self) -> Any:
        """A `torch.cuda.Stream`, or a `CpuStream`."""
        # All work comes this way, the user's own too, so `search` can tell that there was none.
        self._was_used = True
        return self._stream

    def release(self) -> None:
        """Lets later splits have the SMs. Work that is queued, and graphs that were captured, stay valid."""
        self._release()

    def __enter__(self) -> "Partition":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Partition of {self}>"

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.sm_count} SMs of {self.device}"
        return "1 core" if self.sm_count == 1 else f"{self.sm_count} cores"


class _Lease:
    pass


def expect_partition(value: object) -> Partition:
    if not isinstance(value, Partition):
        raise TypeError(f"partition: expected one that split() made, got {type(value).__name__}")
    if not value._release.alive:
        raise ValueError(f"partition: expected one that holds its SMs, got {value}, which was released")
    return value


def split(device: DeviceLike, sizes: Sequence[int | None]) -> list[Partition]:
    """Disjoint partitions of at least `sizes` SMs each, where one None takes all that are left.

    Sizes are rounded up to what the device grants, so read each partition's `sm_count`. They are disjoint
    from those of earlier splits too, but an NVIDIA card is best shared out in one call: see
    docs/partition.md. On the CPU they count cores.
    """
    where = calls.native_device(device)
    if not isinstance(sizes, Sequence) or isinstance(sizes, str):
        raise TypeError(f"sizes: expected a list such as [16, None], got {type(sizes).__name__}")
    if not sizes:
        raise ValueError("sizes: expected at least one, got none")
    counts = (ctypes.c_int32 * len(sizes))(*(_count(i, size) for i, size in enumerate(sizes)))
    handles = (ctypes.c_void_p * len(sizes))()

    def attempt() -> int:
        return int(native.library().sennit_partition_split(where, counts, len(sizes), handles))

    made: list[Partition] = []
    try:
        if attempt() != 0:
            gc.collect()  # a routed model that was dropped holds its partition until then
            native.check(attempt())
        for handle in handles:
            made.append(Partition(torch_device(device), ctypes.c_void_p(handle)))
    except BaseException:  # an interrupt that comes while the driver works is raised after the grant
        for part in made:
            part.release()
        for handle in handles[len(made) :]:
            native.library().sennit_partition_release(ctypes.c_void_p(handle))
        raise
    return made


def available(device: DeviceLike = None) -> int:
    """How many of the device's SMs, or cores, no partition holds."""
    count = ctypes.c_int32()
    native.check(
        native.library().sennit_partition_available(calls.native_device(device), ctypes.byref(count))
    )
    return count.value


def torch_device(device: DeviceLike) -> torch.device:
    where = calls.native_device(device)
    return torch.device("cpu") if where.device_type == native.CPU else torch.device("cuda", where.device_id)


def _count(index: int, size: Any) -> int:
    if size is None:
        return _REST
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"sizes[{index}]: expected an integer or None, got {type(size).__name__}")
    if not 1 <= size <= _MOST_SMS:
        raise ValueError(f"sizes[{index}]: expected a count of SMs, at least 1, or None, got {size}")
    return operator.index(size)
