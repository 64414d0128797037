"""Runs launches on the emulated machine, one at a time or for several ranks at once."""

import ctypes
import queue
import threading
from ctypes import c_char, c_uint32, c_void_p

from . import build

ARGUMENT_BYTES = 1024


class EmulatorError(Exception):
    """A kernel did what no GPU could survive."""


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("argument", c_char * ARGUMENT_BYTES),
        *((name, c_uint32) for name in ("blocks", "threads", "shared_bytes", "lanes", "resident")),
    )

    @classmethod
    def of(cls, kernel, argument, **geometry):
        assert 16 < len(argument) <= ARGUMENT_BYTES
        launch = cls(ctypes.cast(kernel, c_void_p), **geometry)
        ctypes.memmove(ctypes.addressof(launch) + cls.argument.offset, argument, len(argument))
        return launch


def seed(number):
    build.machine().emulator_seed(ctypes.c_uint64(number))


def _run_until_one_ends():
    error = ctypes.create_string_buffer(256)
    run = build.machine().emulator_run
    run.restype = c_void_p
    address = run(error, ctypes.c_size_t(len(error)))
    if address is None:
        raise EmulatorError(error.value.decode())
    return address


def run(launch):
    """Returns when it has ended."""
    if isinstance(rank := threading.current_thread(), _Rank):
        rank.run_launch(launch)
    else:
        build.machine().emulator_start(ctypes.byref(launch))
        _run_until_one_ends()


class _Rank(threading.Thread):
    def __init__(self, body):
        super().__init__(daemon=True)
        self.body, self.outcome = body, None
        self.launches, self.errors = queue.SimpleQueue(), queue.SimpleQueue()

    def run(self):
        try:
            self.outcome = self.body()
        except Exception as error:
            self.outcome = error
        finally:
            self.launches.put(None)

    def run_launch(self, launch):
        self.launches.put(launch)
        if error := self.errors.get():
            raise error


def together(bodies):
    """What each body returned or raised. Their launches overlap, and each goes on when its own has ended.

    Only one thread runs at a time, so the seed still decides everything.
    """
    ranks = [_Rank(body) for body in bodies]
    waiting = {}

    def take_next_launch(rank):
        if (launch := rank.launches.get()) is not None:
            build.machine().emulator_start(ctypes.byref(launch))
            waiting[ctypes.addressof(launch)] = rank

    for rank in ranks:
        rank.start()
        take_next_launch(rank)
    while waiting:
        try:
            ended, error = [_run_until_one_ends()], None
        except EmulatorError as raised:
            ended, error = list(waiting), raised
        for rank in [waiting.pop(address) for address in ended]:
            rank.errors.put(error)
            take_next_launch(rank)
    return [rank.outcome for rank in ranks]
