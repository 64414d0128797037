"""The start-up check with small tensors and given times, since a busy machine's own would vary."""

import collections
import contextlib
import inspect
from unittest import mock

from sennit.comm import Communicator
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


def parameters(owner, name):
    return [(each.name, each.default) for each in inspect.signature(getattr(owner, name)).parameters.values()]
