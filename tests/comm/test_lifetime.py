"""How a communicator ends: its failure is not lost, and its memory outlasts all that use it."""

import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import sennit
from sennit.comm import Communicator

from .groups import Group, capture
from .processes import spawn
from .reference import assert_same_bits, draw, expected


def fail_under_replay(comm):
    x = torch.ones(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph, _ = capture(lambda: comm.all_reduce(x))
    graph.replay()


def lone_rank():
    return Communicator.local(["cuda"] * 2, timeout=0.2)[0]


def end_a_with_block():
    with lone_rank() as comm:
        fail_under_replay(comm)


def close():
    comm = lone_rank()
    fail_under_replay(comm)
    comm.close()


def check_the_device():
    with lone_rank() as comm:
        fail_under_replay(comm)
        torch.cuda.synchronize()
        sennit.check()


def check_after_it_has_gone():
    fail_under_replay(lone_rank())
    torch.cuda.synchronize()
    time.sleep(0.1)
    lone_rank().close()  # which frees the first
    sennit.check()


def check_after_another_error():
    with pytest.raises(KeyError), lone_rank() as comm:  # noqa: PT012
        fail_under_replay(comm)
        raise KeyError
    torch.cuda.synchronize()
    sennit.check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "end", [end_a_with_block, close, check_the_device, check_after_it_has_gone, check_after_another_error]
)
def test_a_failed_replay_is_raised_once(end):
    with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
        end()
    sennit.check()


def test_a_failure_that_a_call_has_raised_is_not_raised_again():
    with (
        Communicator.local(["cpu"] * 2, timeout=0.01)[0] as comm,
        pytest.raises(RuntimeError, match="did not arrive"),
    ):
        comm.all_reduce(torch.ones(8))
    sennit.check("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("closes", [False, True], ids=["dropped", "closed"])
def test_a_graph_keeps_its_communicators_memory_and_no_longer(closes):
    group, xs = Group("cuda", 2), draw(2, (600, 1002), device="cuda")
    lent = group.register([torch.empty_like(x) for x in xs])
    graphs, outputs = group.capture(
        lambda comm, lent=lent: comm.all_reduce(torch.mul(xs[comm.rank], 1, out=lent[comm.rank]))
    )
    storage = weakref.ref(lent[0].untyped_storage())
    if closes:
        group.__exit__()
    del lent
    group.comms.clear()
    gc.collect()
    torch.cuda.empty_cache()
    with Group("cuda", 2) as other:  # it would get the same addresses, and its own epochs
        for _ in range(3):
            other.run(lambda comm: comm.all_reduce(xs[0]))
            for x in xs:
                x.normal_()
            group.replay(graphs)
            assert_same_bits(outputs, expected("all_reduce", xs))
    assert storage() is not None
    sennit.check()
    del graphs
    time.sleep(0.1)  # the driver lets go from a thread of its own
    Communicator.local(["cuda"])[0].close()
    assert storage() is None


def close_in_turn(device):
    """Rank 0 leaves by an exception, and so waits for nobody."""
    comm, x = Communicator(device=device, timeout=30), torch.ones(1000, device=device)
    comm._resources._on_gpu = True  # the CPU needs none of this, but can show it
    assert comm.register(x)
    comm.all_reduce(x).cpu()
    storage, held = weakref.ref(x.untyped_storage()), []
    del x
    if comm.rank == 0:
        comm.__exit__(KeyError, KeyError(), None)
    for step in (comm.close, lambda: Communicator.local([device])[0].close()):
        dist.barrier()
        held.append(storage() is not None)
        dist.barrier()
        step()
    return [*held, storage() is not None]


def test_no_rank_frees_memory_that_a_peer_still_maps(device):
    assert spawn(2, close_in_turn, device) == [[True, True, False], [True, False, False]]


def close_last():
    """Rank 0 could take the store along as soon as its `close` returns."""
    comm = Communicator(device="cpu", timeout=30)
    time.sleep(0.5 * (comm.rank == 0))
    comm.close()
    return comm.rank != 0 or not any(
        "sennit" in key for key in dist.group.WORLD.get_group_store().list_keys()
    )


def test_rank_0_is_the_last_to_need_the_store():
    assert spawn(3, close_last) == [True] * 3


def close_alone():
    with Communicator(device="cpu", max_bytes=0, timeout=100) as comm:
        if comm.rank == 1:
            with pytest.raises(RuntimeError, match="rank 0 has closed its communicator"):
                comm.all_reduce(torch.ones(1))
    return True


def test_a_rank_that_has_closed_is_not_waited_for():
    assert spawn(2, close_alone) == [True] * 2


def fork(max_bytes):
    x = torch.ones(1000)
    with Communicator(device="cpu", max_bytes=max_bytes, timeout=30) as comm:
        comm.register(x)
        native = comm._peers and comm._peers.id
        if (child := os.fork()) == 0:
            try:
                x.fill_(100)
                for attempt in (comm.all_reduce, comm.register, comm.unregister):
                    with pytest.raises(ValueError, match="forked from"):
                        attempt(x)
                if native:
                    with pytest.raises(RuntimeError, match="forked from"):
                        torch.ops.sennit.sennit_comm_all_reduce(x, native)
                comm.close()
                with Communicator.local(["cpu"])[0] as own:
                    assert own.all_reduce(x).eq(100).all()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], [comm.all_reduce(x)[0].item() for _ in range(3)]


@pytest.mark.parametrize("max_bytes", [1 << 20, 0], ids=["direct", "distributed"])
def test_a_forked_child_cannot_touch_its_parents_calls(max_bytes):
    assert spawn(2, fork, max_bytes) == [(0, [2, 2, 2])] * 2
