"""A model of an all-reduce on H100s with NVLink. docs/comm.md fits it to other libraries' published times."""

from collections.abc import Callable
from typing import NamedTuple

BASE = 3.8  # microseconds for the launch and the work on the card
LATENCY = 1.0  # microseconds one way
BANDWIDTH = 240e9  # bytes a second each way


class Kernel(NamedTuple):
    crossings: int  # a remote read is two
    traffic: Callable[[int], float]  # on a rank's link for each byte of x, by ranks. A packet is half data.


KERNELS = {
    "push_one_shot": Kernel(1, lambda world: 2 * (world - 1)),
    "push_two_shot": Kernel(2, lambda world: 4 * (world - 1) / world),
    "pull_one_shot": Kernel(4, lambda world: world - 1),
    "pull_two_shot": Kernel(7, lambda world: 2 * (world - 1) / world),
}


def microseconds(kernel: str, world: int, size: int) -> float:
    crossings, traffic = KERNELS[kernel]
    return BASE + crossings * LATENCY + 1e6 * traffic(world) * size / BANDWIDTH
