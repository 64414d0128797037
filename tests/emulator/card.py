"""An emulated AMD card. Calls on the CPU's tensors reach it through the C ABI, the pack and the driver."""

import contextlib
import ctypes
import functools
import math
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

import torch

from hip.double import library_path
from pack.manifests import packed_kernels
from sennit import pack
from sennit._runtime import native

from . import build, runner


class _HipLaunch(ctypes.Structure):
    """The start of tests/hip/double.h's HipDoubleLaunch."""

    _fields_ = (
        ("kernel", c_char_p),
        ("target", c_char_p),
        ("lanes", c_int),
        *((name, c_uint) for name in ("blocks", "threads", "shared_bytes")),
        ("params", c_void_p),
        ("params_bytes", c_size_t),
    )


@functools.cache
def _hip():
    return ctypes.CDLL(library_path())


@functools.cache
def _stream(index, rank, cus):
    hip, stream = _hip(), c_void_p()
    assert hip.hipSetDevice(index) == 0
    if cus is None:
        assert hip.hipStreamCreateWithFlags(ctypes.byref(stream), 1) == 0
    else:
        words = 10 if list(build.TARGETS)[index] == "gfx942" else 8  # 304 CUs, or 256
        assert (
            hip.hipExtStreamCreateWithCUMask(ctypes.byref(stream), words, (c_uint * words)((1 << cus) - 1))
            == 0
        )
    return stream


class Card:
    def __init__(self, target):
        self.target = target
        self.device = native.Device(native.ROCM, list(build.TARGETS).index(target))
        self.kernels = packed_kernels(target)
        self.sources = build.ROOT / "src"
        self.resident = 3  # blocks of each launch
        self.launched = []
        self._runner = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_HipLaunch))(self._run)
        suffixes = ("e4m3fnuz", "e5m2fnuz") if target == "gfx942" else ("e4m3fn", "e5m2")
        self.fp8_types = tuple(getattr(torch, f"float8_{suffix}") for suffix in suffixes)

    @contextlib.contextmanager
    def current(self, rank=0, cus=None):
        """Inside, this thread's ops run here, on the rank's stream, which may have only a few CUs."""
        _hip().hip_double_set_runner(self._runner)
        build.routing().routing_choose(self.device.device_id, _stream(self.device.device_id, rank, cus))
        try:
            yield
        finally:
            build.routing().routing_choose(-1, None)

    def empty(self, *shape):
        """An fp32 tensor in the card's own memory, which is never freed."""
        memory, size = c_void_p(), 4 * math.prod(shape)
        assert _hip().hipExtMallocWithFlags(ctypes.byref(memory), c_size_t(size), 0) == 0
        return torch.frombuffer((ctypes.c_char * size).from_address(memory.value), dtype=torch.float32).view(
            shape
        )

    def kernels_of(self, op):
        (spec,) = (spec for spec in pack.describe()["ops"] if spec["name"] == op)
        return [name for name in spec["kernels"] if name in self.kernels]

    def _run(self, pointer):
        given = pointer.contents
        name = given.kernel.decode()
        self.launched.append(name)
        try:
            kernel = getattr(build.kernels(self.target, *self.kernels[name], self.sources), name)
            geometry = {key: getattr(given, key) for key in ("blocks", "threads", "shared_bytes", "lanes")}
            argument = ctypes.string_at(given.params, given.params_bytes)
            runner.run(runner.Launch.of(kernel, argument, resident=self.resident, **geometry))
        except Exception:  # the op's caller learns only that the launch failed
            traceback.print_exc()
            return 1
        return 0

    def check_each_kernel(self, op, checks):
        """Makes each of `checks` with each of the op's kernels that can serve it. All must serve some."""
        assert self.kernels_of(op)
        for kernel in self.kernels_of(op):
            self.launched.clear()
            with pack.force(op, kernel):
                for check in checks:
                    try:
                        check()
                    except RuntimeError as error:
                        if not str(error).startswith("the forced kernel"):
                            raise
            assert kernel in self.launched
