"""The start-up check with small tensors and given times, since a busy machine's own would vary."""

import collections
import contextlib
import inspect
from unittest import mock

from sennit.comm import Communicator, _peers
from sennit.integrations import _trial

MOST_BYTES = 256 << 10


def quick(sennit_microseconds=lambda name: 1.0):
    """The engine takes 2 µs. A call's name is as in "all-reduce of 4 KiB"."""
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.multiple(_trial, _MOST_BYTES=MOST_BYTES, _FRACTIONS=(64, 4, 1)))
    times = mock.Mock(side_effect=lambda _comm, name, *_: (sennit_microseconds(name), 2.0))
    patches.enter_context(mock.patch.object(_trial._Trial, "_times", times))
    return patches


@contextlib.contextmanager
def counted():
    """Sennit's collectives, by name."""
    counts = collections.Counter()

    def counting(name, method):
        def call(*arguments, **options):
            counts[name] += 1
            return method(*arguments, **options)

        return call

    names = ("all_reduce", "all_gather", "reduce_scatter", "post_pre")
    with mock.patch.multiple(Communicator, **{n: counting(n, getattr(Communicator, n)) for n in names}):
        yield counts


def wrong_on(rank, own_rank, name):
    """That call of Sennit's is off by one on that rank."""
    method = getattr(Communicator, name)

    def call(*arguments, **options):
        result = method(*arguments, **options)
        (result.residual if name == "post_pre" else result).add_(int(rank == own_rank))
        return result

    return mock.patch.object(Communicator, name, call)


def obstacles(rank):
    """What makes the plugin stand aside in any engine, by a phrase of the reason that it logs."""
    no_route = _peers.UnsupportedError("a peer is on another machine")
    return {
        "differs": lambda: wrong_on(1, rank, "all_reduce"),
        "slower": lambda: quick(lambda _: 3.0),
        "another machine": lambda: mock.patch.object(_peers.Peers, "connect", side_effect=no_route),
    }


def assert_stood_aside(first, second, reason):
    """Given the two ranks' reports."""
    lines = [line for line in first.splitlines() if "tp group" in line]
    assert first == second
    assert lines
    assert all(line.startswith("Sennit leaves") and reason in line for line in lines)


def parameters(owner, name):
    return [(each.name, each.default) for each in inspect.signature(getattr(owner, name)).parameters.values()]
