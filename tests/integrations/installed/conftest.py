"""Fixtures for the tests of an installed engine."""

import multiprocessing

import pytest

_SECONDS = 120


@pytest.fixture(scope="session")
def on_two_ranks():
    """Calls a function, with the rank first, in two processes that are kept: engines import slowly."""
    context = multiprocessing.get_context("spawn")
    pools = [context.Pool(1) for _ in range(2)]

    def call(function, *arguments):
        calls = [pool.apply_async(function, (rank, *arguments)) for rank, pool in enumerate(pools)]
        return [each.get(_SECONDS) for each in calls]

    yield call
    for pool in pools:
        pool.terminate()
