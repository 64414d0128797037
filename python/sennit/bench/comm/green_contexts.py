"""Streams on disjoint SMs, so that several ranks can share one GPU.

On NVIDIA's cards `sennit.partition` deals in groups that can run a cluster, which need not divide one evenly.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_uint, c_void_p

import torch

from sennit import partition

_SM_RESOURCE = _IGNORE_CO_SCHEDULING = _DEFAULT_STREAM = _NON_BLOCKING = 1


class _Resource(ctypes.Structure):
    _fields_ = (("head", ctypes.c_uint64 * 12), ("sm_count", c_uint), ("tail", c_uint * 11))


def _cu(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUresult {status}")


def _masked_streams(device: torch.device, count: int) -> tuple[torch.cuda.Stream, ...]:
    with partition.split(device, [1])[0] as smallest:
        group = smallest.sm_count
    parts = partition.split(device, [partition.available(device) // count // group * group or 1] * count)
    for part in parts:
        part.release()
    return tuple(part.stream for part in parts)


@functools.cache
def disjoint_streams(device: torch.device, count: int) -> tuple[torch.cuda.Stream, ...]:
    """Each has an equal share of the card. They last, since PyTorch's allocator remembers streams."""
    torch.cuda.synchronize(device)
    if torch.version.hip:
        return _masked_streams(device, count)
    handle, card, parts, granted = c_int(), _Resource(), (_Resource * count)(), c_uint(count)
    _cu("cuDeviceGet", byref(handle), device.index)
    _cu("cuDeviceGetDevResource", handle, byref(card), _SM_RESOURCE)
    share = card.sm_count // count // 2 * 2
    _cu("cuDevSmResourceSplitByCount", parts, byref(granted), byref(card), None, _IGNORE_CO_SCHEDULING, share)
    if granted.value != count:
        raise RuntimeError(f"{device} has room for {granted.value} parts of {share} SMs, not {count}")
    streams = []
    for part in parts:
        description, context, stream = c_void_p(), c_void_p(), c_void_p()
        _cu("cuDevResourceGenerateDesc", byref(description), byref(part), 1)
        _cu("cuGreenCtxCreate", byref(context), description, handle, _DEFAULT_STREAM)
        _cu("cuGreenCtxStreamCreate", byref(stream), context, _NON_BLOCKING, 0)
        streams.append(torch.cuda.ExternalStream(stream.value, device))
    return tuple(streams)
