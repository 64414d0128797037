"""One rank's native communicator, through ctypes. Handles are bytes."""

import ctypes
from collections.abc import Iterator, Sequence

from sennit._runtime import native

MOST_RANKS = 8

_HANDLE_BYTES = 256
_Interrupted = ctypes.CFUNCTYPE(ctypes.c_int32)  # it ignores its closure


class UnsupportedError(RuntimeError):
    """Memory cannot be shared, a peer's cannot be mapped, or it cannot be unmapped yet."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("device", native.Device),
        ("rank", ctypes.c_int32),
        ("world_size", ctypes.c_int32),
        ("max_bytes", ctypes.c_size_t),
        ("timeout_seconds", ctypes.c_double),
        ("interrupted", _Interrupted),
        ("closure", ctypes.c_void_p),
    )


def _run_signal_handlers(raised: list[BaseException]) -> Iterator[bool]:
    """Each step tells whether one has raised. A function could be interrupted before its `try`, and ctypes
    would then drop the exception. This resumes within it."""
    while True:
        try:
            while True:
                yield bool(raised)
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            raise
        except BaseException as error:
            raised.append(error)


class Peers:
    def __init__(
        self, device: native.Device, rank: int, world_size: int, max_bytes: int, timeout: float
    ) -> None:
        self._raised: list[BaseException] = []
        handlers = _run_signal_handlers(self._raised)
        next(handlers)
        self._interrupted = _Interrupted(handlers.__next__)
        config = _Config(
            ctypes.sizeof(_Config), device, rank, world_size, max_bytes, timeout, self._interrupted, None
        )
        made, handle = ctypes.c_uint64(), ctypes.create_string_buffer(_HANDLE_BYTES)
        native.check(native.library().sennit_comm_create(ctypes.byref(config), ctypes.byref(made), handle))
        self.id = made.value
        self.handle = handle.raw
        self.is_connected = False

    def connect(self, handles: Sequence[bytes]) -> None:
        self._call("connect", b"".join(handles))
        self.is_connected = True

    def disconnect(self) -> bool:
        """False while a call is running, or a graph holds one."""
        try:
            self._call("disconnect")
        except UnsupportedError:
            return False
        self.is_connected = False
        return True

    def destroy(self) -> None:
        self._call("destroy")

    def check(self) -> None:
        self._call("check")

    def report(self) -> None:
        self._call("report")

    def raise_interruption(self) -> None:
        """Raises what a signal handler raised, if that is why a call has failed."""
        if self._raised:
            raise self._raised.pop() from None

    def forget_interruption(self) -> None:
        """A compiled call has raised its RuntimeError instead."""
        self._raised.clear()

    def skip(self, stream: int | None) -> None:
        self._call("skip_on", ctypes.c_void_p(stream))

    def register(self, address: int, size: int, fd: int) -> bytes:
        handle = ctypes.create_string_buffer(_HANDLE_BYTES)
        self._call("register", ctypes.c_void_p(address), ctypes.c_size_t(size), fd, handle)
        return handle.raw

    def attach(self, handle: bytes) -> None:
        self._call("attach", handle)

    def release(self, handle: bytes) -> None:
        self._call("release", handle)

    def _call(self, name: str, *arguments: object) -> None:
        library = native.library()
        status = getattr(library, f"sennit_comm_{name}")(ctypes.c_uint64(self.id), *arguments)
        if status == native.UNSUPPORTED:
            raise UnsupportedError(library.sennit_last_error().decode(errors="replace"))
        native.check(status)
