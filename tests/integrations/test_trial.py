"""The start-up check and the choice of calls, on two processes, with Gloo for an engine's collectives."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sennit
from comm.processes import spawn
from sennit.comm import Communicator, _peers
from sennit.integrations import _stream_order, _trial
from sennit.integrations._collectives import KINDS

from . import trials

HIDDEN = 256
ASIDE = "Sennit leaves the tp group's collectives to Gloo, because "


def gloo_sum(x):
    total = x.cpu().clone()
    dist.all_reduce(total)
    return total.to(x.device)


def gloo_gather(x):
    parts = [torch.empty_like(x, device="cpu") for _ in range(2)]
    dist.all_gather(parts, x.cpu())
    return torch.cat(parts).to(x.device)


def run(device="cpu", own_seconds=0):
    def slowed(call):
        return lambda x: time.sleep(own_seconds) or call(x)

    calls = (gloo_sum, gloo_gather, lambda x: gloo_sum(x).chunk(2)[dist.get_rank()])
    own, where = dict(zip(KINDS, map(slowed, calls), strict=True)), torch.empty(0, device=device).device
    group = _trial.Group("tp", dist.group.WORLD, dist.group.WORLD, where, own, HIDDEN, torch.bfloat16)
    return _trial.run("Gloo", group, fused=True)


def stands_aside():
    """Returns the reason, once it has seen that the engine goes on."""
    collectives, (line,) = run()
    assert collectives is None
    sennit.check("cpu")
    assert gloo_sum(torch.ones(1)).item() == 2
    return line.removeprefix(ASIDE)


def alike(results):
    assert results[0] == results[1]
    return results[0]


def each_difference():
    reasons = []
    for name in ("all_reduce", "all_gather", "reduce_scatter", "post_pre"):
        with trials.quick(), trials.wrong_on(1, dist.get_rank(), name):
            reasons.append(stands_aside())
    return reasons


def test_a_difference_on_one_rank_makes_all_stand_aside():
    calls = ("all-reduce of 4 KiB", "uneven all-gather", "uneven reduce-scatter", "fused boundary")
    assert alike(spawn(2, each_difference)) == [
        f"its {each} differs from Gloo's on rank 1." for each in calls
    ]


def each_failure():
    def on_rank_1(owner, name, **behaviour):
        return mock.patch.object(owner, name, **behaviour) if dist.get_rank() else contextlib.nullcontext()

    failures = (
        on_rank_1(
            _peers.Peers, "connect", side_effect=_peers.UnsupportedError("a peer is on another machine")
        ),
        on_rank_1(_peers.Peers, "__init__", side_effect=RuntimeError("out of memory")),
        on_rank_1(Communicator, "all_reduce", side_effect=lambda x: x),  # so that rank 0 waits in vain
    )
    reasons = []
    for failure in failures:
        with trials.quick(), mock.patch.object(_trial, "_TIMEOUT", 2.0), failure:
            reasons.append(stands_aside())
    return reasons


def test_no_direct_route_a_failed_set_up_and_a_timeout_leave_the_engine_working():
    no_route, set_up, timeout = alike(spawn(2, each_failure))
    assert no_route == "rank 1 found that a peer is on another machine."
    assert set_up.startswith("its set-up failed on rank 0")
    assert "out of memory" in set_up
    assert timeout.startswith("its all-reduce of 4 KiB failed on rank 0")
    assert "rank 1 did not arrive within the timeout of 2 s" in timeout


def slower():
    with trials.quick(lambda _: 3.0):
        assert run().collectives is None
    with trials.quick(lambda name: 3.0 if name in ("all-reduce of 256 KiB", "all-gather of 4 KiB") else 1.0):
        ours, lines = run()
    x = torch.ones(65, 2 * HIDDEN, dtype=torch.bfloat16)
    assert torch.equal(ours.all_reduce(x[:64]), 2 * x[:64])
    assert ours.all_reduce(x) is ours.all_gather(x[:1]) is None
    return lines


def test_each_kind_is_served_up_to_the_size_at_which_it_is_still_faster():
    assert alike(spawn(2, slower)) == [
        "Sennit serves the tp group's all-reduce up to 64 KiB, and is slower beyond: "
        "at 256 KiB it takes 3.0 us, and Gloo 2.0.",
        "Sennit leaves the tp group's all-gather to Gloo, because it is slower: "
        "at 4 KiB it takes 3.0 us, and Gloo 2.0.",
        "Sennit serves the tp group's reduce-scatter up to 256 KiB: "
        "at 256 KiB it takes 1.0 us, and Gloo 2.0.",
    ]


def timed():
    """One rank's pause makes Sennit's gather slower for both."""
    gather, state = Communicator.all_gather, torch.get_rng_state()

    def slow_gather(*arguments, **options):
        result = gather(*arguments, **options)
        time.sleep(0.08 * dist.get_rank())
        return result

    with (
        mock.patch.multiple(_trial, _MOST_BYTES=4096, _FRACTIONS=(1,), _CALLS=1),
        mock.patch.object(Communicator, "all_gather", slow_gather),
    ):
        ours, lines = run(own_seconds=0.04)
    assert torch.equal(state, torch.get_rng_state())
    return ours.limits, lines


def test_the_times_are_the_slowest_ranks_and_the_engines_seed_is_left_alone():
    limits, _ = alike(spawn(2, timed))
    assert limits == {"all-reduce": 4096, "reduce-scatter": 4096}


def choices(device):
    with trials.quick():
        ours = run(device).collectives
    rank, rows = dist.get_rank(), trials.MOST_BYTES // (4 * HIDDEN)
    x = torch.arange((rows + 1) * HIDDEN, dtype=torch.float32, device=device).view(-1, HIDDEN)

    # What an idle rank holds does not tell it how large the call is.
    assert torch.equal(ours.all_gather(x[: rank * rows], sizes=[0, rows]), x[:rows])
    assert ours.all_gather(x[: rank * (rows + 1)], sizes=[0, rows + 1]) is None
    assert torch.equal(ours.reduce_scatter(x[:3], sizes=[0, 3]), 2 * x[: 3 * rank])
    assert torch.equal(ours.all_gather(x[:2].long(), -1), x[:2].long().repeat(1, 2))
    strided = x[:4, ::2] if rank else x[:4, ::2].contiguous()
    assert torch.equal(ours.all_reduce(strided), 2 * strided)

    whole = x[:4].clone()
    own = whole.chunk(2)[rank]
    assert ours.reduce_scatter(whole, out=own) is own
    assert torch.equal(ours.all_gather(own, out=whole), 2 * x[:4])

    for other in (x, x[:0], x[:2].int(), x[:2].double(), x[:2].to("meta")):
        assert ours.all_reduce(other) is ours.reduce_scatter(other) is None
    assert torch.compile(lambda x: ours.all_reduce(x) is None, backend="eager", fullgraph=True)(x[:2])
    ours.comm.check()
    dist.barrier()
    ours.release()
    assert ours.all_reduce(x[:2]) is None


def test_every_rank_makes_the_same_choice(device):
    spawn(2, choices, device)


def on_side_streams():
    with trials.quick():
        ours = run("cuda").collectives
    x, side, graph = torch.ones(4, HIDDEN, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        first = ours.all_reduce(x)
        with torch.cuda.stream(side):
            second = ours.all_reduce(x)
        torch.cuda.current_stream().wait_stream(side)
    torch.cuda.synchronize()
    for _ in range(10):
        _stream_order.step(graph.replay)
        with torch.cuda.stream(side):
            third = ours.all_reduce(x)
    torch.cuda.synchronize()
    ours.comm.check()
    return torch.stack([first, second, third]).unique().tolist()


@pytest.mark.gpu
def test_a_graphs_branches_and_a_side_stream_take_turns():
    assert spawn(2, on_side_streams) == [[2], [2]]
