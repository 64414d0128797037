"""These tests need a process of their own, in which the torch binding calls routing.cpp."""

import ctypes
import os
import sys
import zlib

import pytest

from sennit._runtime import native

from . import build, runner
from .card import Card

pytest.register_assert_rewrite(
    "mhc.checks", "mhc.gradients", "fp8.cases", "fp8.groups", "moe.checks", "comm.reference"
)


def pytest_configure():
    if "sennit._runtime.calls" in sys.modules:
        raise pytest.UsageError("tests/emulator must run in a process of its own")
    os.environ["HIP_DOUBLE_CARDS"] = ",".join(build.TARGETS)
    if build.CLANG is not None:
        build.routing().routing_begin(ctypes.c_void_p(native.library()._handle))


@pytest.fixture(autouse=True)
def _seeded(request):
    runner.seed(zlib.crc32(request.node.nodeid.encode()) + int(os.environ.get("EMULATOR_SEED", "0")))


@pytest.fixture(params=build.TARGETS)
def card(request):
    """For the length of the test, ops on the CPU's tensors run on it."""
    card = Card(request.param)
    if not card.kernels:
        pytest.skip(f"no pack has {card.target}")
    with card.current():
        yield card
    assert card.launched
    native.check(native.library().sennit_device_check(card.device))
