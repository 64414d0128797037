"""Eager calls, empty calls and replays, in any order, never sum two different steps."""

import ctypes
import itertools

import pytest
import torch

from mhc.cases import make_case
from sennit._runtime import native

from .reference import assert_errors, assert_same_bits

pytestmark = pytest.mark.gpu

SKIPS = ("empty", "refused", "replayed empty")


class Steps:
    """Two ranks that have captured a call, and an empty one."""

    def __init__(self, group, form):
        self.group = group
        hidden = 1000 if form == "fused portable" else 1024
        self.x = torch.ones(1000 if form == "pull" else 4, hidden, dtype=torch.bfloat16, device="cuda")
        self.case = make_case("cuda", 4, hidden) if form.startswith("fused") else None
        self.right = self.case.but(x=2 * self.x).run().y if self.case else 2 * self.x
        self.graphs, self.outputs = group.capture(self.call)
        self.empty_graphs, _ = group.capture(lambda comm: self.call(comm, slice(0)))

    def call(self, comm, rows=slice(None)):
        if self.case is None:
            return comm.all_reduce(self.x[rows])
        return comm.post_pre(**self.case.but(x=self.x).rows(rows).arguments("post_pre")).y

    def take(self, comm, how):
        if how == "refused":
            with pytest.raises(ValueError, match="dim"):
                comm.all_gather(self.x, 5)
        if how.startswith("replayed"):
            (self.graphs if how == "replayed" else self.empty_graphs)[comm.rank].replay()
        if how == "empty":
            self.call(comm, slice(0))
        return self.call(comm) if how == "eager" else self.outputs[comm.rank]


each_form = pytest.mark.parametrize("form", ["push", "pull", "fused", "fused portable"])


@each_form
@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("then", ["replayed", "eager"])
def test_a_rank_that_skips_a_step_alone_is_an_error_on_both(make_group, form, skip, then):
    steps, outputs = Steps(make_group("cuda", 2), form), []

    def body(comm):
        for how in (skip, then) if comm.rank == 0 else ("replayed",):
            output = steps.take(comm, how)
        outputs.append(output)

    assert_errors(steps.group.attempt(body), "ranks disagree", "after 1 empty")
    assert [bool(output.isnan().all()) for output in outputs] == [True] * 2


@each_form
def test_ranks_may_take_one_step_in_different_ways(make_group, form):
    steps = Steps(make_group("cuda", 2), form)
    for skips, calls in itertools.product(
        itertools.product(SKIPS, repeat=2), (("replayed",) * 2, ("eager", "replayed"))
    ):
        ways = list(zip(skips, calls, strict=True))
        outputs = steps.group.run(
            lambda comm, ways=ways: [steps.take(comm, how) for how in ways[comm.rank]][-1]
        )
        assert_same_bits(outputs, [steps.right] * 2)


def skip_with_no_stream(comm):
    native.check(native.library().sennit_comm_skip(ctypes.c_uint64(comm._peers.id)))


def test_a_skip_with_no_stream_counts_before_the_next_call(make_group):
    group, x = make_group("cuda", 2), torch.ones(8, device="cuda")
    skip_with_no_stream(group.comms[0])
    assert_same_bits(
        group.run(lambda c: [c.all_reduce(given) for given in [x[:0]] * c.rank + [x]][-1]), [2 * x] * 2
    )


def test_a_skip_with_no_stream_is_refused_where_a_replay_could_miss_it(make_group):
    steps = Steps(make_group("cuda", 2, timeout=0.3), "push")
    with pytest.raises(RuntimeError, match="use sennit_comm_skip_on"):
        skip_with_no_stream(steps.group.comms[0])
    assert_errors(steps.group.attempt(lambda comm: steps.take(comm, "replayed")), "rank 0")
    assert [bool(output.isnan().all()) for output in steps.outputs] == [True] * 2
