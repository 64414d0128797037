"""Calls that go through torch.distributed."""

import itertools
import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import sennit
from mhc.cases import make_case
from sennit import mhc
from sennit.comm import Communicator

from .groups import capture
from .processes import spawn
from .reference import DTYPES, FORMS, assert_same_bits, call, draw, expected, total

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def integers(world, shape, dtype, device, seed=0):
    """Their sums are exact in any order."""
    return [x.mul(4).round().add(0.0) for x in draw(world, shape, dtype, device, seed)]


def check_every_call(comm):
    """Returns the routes that it took."""
    world, device, routes = comm.world_size, comm.device.type, set()
    for dtype, rows in itertools.product(DTYPES, (0, 1, 20)):
        xs = integers(world, (rows * world, 5 * world), dtype, device)
        routes.add(comm.route(xs[0]))
        for name, dim in FORMS:
            right = expected(name, xs, dim)[comm.rank]
            assert_same_bits(call(comm, name, xs[comm.rank], dim), right, name)
            strided = right.new_empty(right.shape[::-1]).T
            assert_same_bits(call(comm, name, xs[comm.rank], dim, out=strided), right, name)
    own = xs[comm.rank].clone()
    assert_same_bits(comm.all_reduce(own, out=own), total(xs))
    assert_same_bits(comm.all_gather(xs[comm.rank].cfloat(), 1), torch.cat(xs, 1).cfloat())
    case, xs = make_case(device, 4, 1024), integers(world, (4, 1024), torch.bfloat16, device)
    for cast in ({"quant": "1x128"}, {"quant": "1x128", "scale_format": "ue8m0"}):
        fused = comm.post_pre(**case.but(x=xs[comm.rank]).arguments("post_pre"), **cast)
        assert_same_bits(fused, case.but(x=total(xs)).run(**cast))
    return sorted(routes)


def both_routes(device):
    seen = []
    for max_bytes in (0, 256):
        with Communicator(device=device, max_bytes=max_bytes, timeout=30) as comm:
            seen.append((comm.fallback_reason, check_every_call(comm)))
            if device == "cuda":
                check_replay(comm)
    return seen


def check_replay(comm):
    x = torch.empty(40, 40, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph, outputs = capture(lambda: [call(comm, name, x, dim) for name, dim in FORMS])
    for seed in range(3):
        xs = integers(2, x.shape, x.dtype, "cuda", seed)
        x.copy_(xs[comm.rank])
        graph.replay()
        assert_same_bits(outputs, [expected(name, xs, dim)[comm.rank] for name, dim in FORMS])


def test_with_no_direct_route_and_past_max_bytes(device):
    seen = [("max_bytes is 0", ["distributed"]), (None, ["direct", "distributed"])]
    assert spawn(2, both_routes, device, backend=BACKENDS[device]) == [seen] * 2


def disagree(device):
    rank, x, messages = dist.get_rank(), torch.ones(400, device=device), []
    for max_bytes, sizes in (
        (256, [(64, 65)]),  # on either side of it
        (256, [(300, 400)]),
        (256, [(0, 400), (400, 400)]),
        (0, [(300, 400)]),
        (0, [(0, 400), (400, 400)]),
    ):
        with Communicator(device=device, max_bytes=max_bytes, timeout=30) as comm:
            with pytest.raises(RuntimeError, match="ranks disagree") as caught:  # noqa: PT012
                for size in sizes:
                    comm.all_reduce(x[: size[rank]]).cpu()
                comm.check()
            with pytest.raises(RuntimeError, match="refuses further calls"):
                comm.all_reduce(x)
        messages.append(str(caught.value))
    return messages


def test_ranks_that_disagree_get_an_error_whatever_their_routes(device):
    phrases = ["260 bytes", "1200 bytes", "after 1 empty", "1200 bytes", "after 1 empty"]
    for messages in spawn(2, disagree, device, backend=BACKENDS[device]):
        assert all(phrase in message for phrase, message in zip(phrases, messages, strict=True)), messages


def disagree_in_shape(device):
    x, messages = torch.ones((20, 30) if dist.get_rank() == 0 else (30, 20), device=device), []
    for max_bytes in (0, 256):
        comm = Communicator(device=device, max_bytes=max_bytes, timeout=30)
        with comm, pytest.raises(RuntimeError, match="ranks disagree") as caught:
            comm.all_reduce(x)
        messages.append(str(caught.value))
    return messages


def test_ranks_that_disagree_in_shape_whatever_their_routes(device):
    for messages in spawn(2, disagree_in_shape, device, backend=BACKENDS[device]):
        assert all("[20, 30]" in message and "[30, 20]" in message for message in messages), messages


def differentiate():
    with Communicator(device="cpu", max_bytes=0, timeout=30) as comm:
        x, case = torch.ones(4, requires_grad=True), make_case("cpu", 2, 128)
        out = mhc.Boundary(None, None, None, None)
        own = case.rows(slice(1)).but(x=case.x.requires_grad_())
        for refusing in (
            comm.all_reduce(x, out=torch.empty(4)),
            comm.all_gather(x.double()),
            *comm.post_pre_sharded(**own.arguments("post_pre"), out=out)[:5],
        ):
            with pytest.raises(NotImplementedError, match="no backward pass"):
                refusing.sum().backward()
        for options in ({}, {"out": torch.empty(4)}):
            with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
                comm.all_reduce(forward_ad.make_dual(torch.ones(4), torch.ones(4)), **options)
        return comm.all_reduce(torch._neg_view(torch.ones(2))).tolist()


def test_no_derivative_is_dropped_on_this_route():
    assert spawn(2, differentiate) == [[-2, -2]] * 2


def replay_after_an_empty_call(max_bytes):
    x = torch.ones(400, device="cuda")
    with Communicator(device="cuda", max_bytes=max_bytes, timeout=30) as comm:
        comm.all_reduce(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph, total = capture(lambda: comm.all_reduce(x))
        comm.all_reduce(x[:0])
        graph.replay()
        assert total.eq(2).all()
        assert comm.all_reduce(x).eq(2).all()
        if comm.rank == 0:
            comm.all_reduce(x[:0])
        graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            sennit.check()
        with pytest.raises(RuntimeError, match="refuses further calls"):
            comm.all_reduce(x)
    return bool(total.isnan().all())


@pytest.mark.gpu
@pytest.mark.parametrize("max_bytes", [0, 256], ids=["no direct route", "past max_bytes"])
def test_a_replay_through_nccl_is_not_paired_with_another_step(max_bytes):
    assert spawn(2, replay_after_an_empty_call, max_bytes, backend="nccl") == [True] * 2


def without_peer_access(variable, value):
    if dist.get_rank() == 1:
        os.environ[variable] = value
    with Communicator(device="cuda", timeout=30) as comm:
        return comm.fallback_reason, comm.all_reduce(torch.ones(1, device="cuda")).item()


@pytest.mark.gpu
@pytest.mark.parametrize(("variable", "value"), [("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC")])
def test_one_ranks_nccl_setting_turns_peer_access_off_for_all(variable, value):
    reason = f"rank 1 found that {variable}={value} turns peer access off"
    assert spawn(2, without_peer_access, variable, value) == [(reason, 2)] * 2


def nine_ranks_and_a_subgroup():
    x, members = torch.tensor([float(dist.get_rank())]), [1, 4, 8]
    group = dist.new_group(members)
    with Communicator(device="cpu") as comm:
        seen = [comm.fallback_reason, comm.register(x), comm.all_reduce(x).item()]
    if dist.get_rank() in members:
        with Communicator(group, "cpu") as comm:
            assert (comm.route(x), comm.all_gather(x).tolist()) == ("direct", members)
    return seen


def test_more_than_eight_ranks_fall_back_and_a_subgroup_does_not():
    assert spawn(9, nine_ranks_and_a_subgroup) == [["there are more than 8 ranks", False, 36]] * 9


def unequal_settings():
    with pytest.raises(ValueError, match="max_bytes") as caught:
        Communicator(device="cpu", max_bytes=1024 << dist.get_rank())
    return str(caught.value)


def test_ranks_must_give_the_same_max_bytes():
    first, second = spawn(2, unequal_settings)
    assert first == second


def on_a_host_of_its_own():
    """two_hosts.sh runs it."""
    dist.init_process_group("gloo")
    with Communicator(device="cpu", timeout=30) as comm:
        assert comm.fallback_reason == "rank 0 found that rank 1 is on another machine", comm
        assert check_every_call(comm) == ["distributed"]
        print(f"{socket.gethostname()}: right results from {comm}")
    dist.destroy_process_group()
