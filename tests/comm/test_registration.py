"""Registered buffers, and what PyTorch's allocator may do to them."""

import itertools
import weakref

import numpy as np
import pytest
import torch

from sennit.comm import Communicator

from .groups import capture
from .processes import spawn
from .reference import FORMS, assert_errors, assert_same_bits, call, draw, expected

SHAPE = (600, 1002)  # large enough that peers read it where it lies


def check_forms(comm, x, seed=0):
    xs = draw(comm.world_size, x.shape, x.dtype, x.device, seed)
    x.copy_(xs[comm.rank])
    for name, dim in FORMS:
        assert_same_bits(call(comm, name, x, dim), expected(name, xs, dim)[comm.rank], name)


def test_ranks_need_not_register_alike(make_group, device):
    group = make_group(device, 3)
    xs = [x[rank:][:600] for rank, x in enumerate(draw(3, (602, 1002), device=device))]
    assert group.comms[1].register(xs[1])
    for name, dim in FORMS:
        outputs = group.run(lambda comm, name=name, dim=dim: call(comm, name, xs[comm.rank], dim))
        assert_same_bits(outputs, expected(name, xs, dim))


def test_a_storage_is_kept_until_it_is_unregistered(make_group, device):
    comm, x = make_group(device, 2).comms[0], torch.ones(100, device=device)
    storage = weakref.ref(x.untyped_storage())
    assert comm.register(x)
    assert comm.register(x[5:])
    del x
    assert storage() is not None
    comm.unregister(torch.empty(0, device=device).set_(storage()))
    assert storage() is None


def test_slots_run_out_gently_and_are_reused(make_group):
    comm, xs = make_group("cpu", 2).comms[0], [torch.ones(4) for _ in range(257)]
    assert [comm.register(x) for x in xs] == [True] * 256 + [False]
    comm.unregister(xs[7])
    assert comm.register(xs[-1])


def reuse_addresses(device):
    with Communicator(device=device, timeout=30) as comm:
        for seed, how in enumerate(("drop", "unregister", "resize", "resize", "drop")):
            x = torch.empty(SHAPE, device=device)
            check_forms(comm, x, seed)  # it may lie where a registered one did
            assert comm.register(x)
            check_forms(comm, x, seed + 10)
            if how == "unregister":
                comm.unregister(x)
            if how == "resize" and x.untyped_storage().resizable():  # frees it behind the communicator's back
                x.untyped_storage().resize_(0)
            del x
            if device == "cuda":
                torch.cuda.empty_cache()
        return True


def test_registration_survives_the_reuse_of_an_address(device):
    assert spawn(2, reuse_addresses, device) == [True] * 2


def held_elsewhere():
    """Each with a function that reads its first value through the other holder."""
    memory, array = bytearray(4000), np.zeros(1000, np.float32)
    yield torch.frombuffer(memory, dtype=torch.float32), lambda: np.frombuffer(memory, np.float32)[0]
    yield torch.from_numpy(array), lambda: array[0]
    for export in (torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack):
        for exported, registered in itertools.product((lambda x: x, lambda x: x[:500]), repeat=2):
            x = torch.zeros(1000)
            other = export(exported(x))
            yield registered(x), lambda other=other: other[0]


def register_what_others_hold():
    with Communicator(device="cpu", timeout=30) as comm:
        for x, read in held_elsewhere():
            address = x.data_ptr()
            assert not comm.register(x)
            assert (comm.all_reduce(x.fill_(3))[0], read(), x.data_ptr()) == (6, 3, address)
        shared = torch.zeros(8).share_memory_()
        return [comm.register(x) for x in (torch.zeros(8), torch.zeros(8)[2:], shared[:4], shared[4:])]


def test_no_tensor_is_parted_from_memory_that_another_holds():
    assert spawn(2, register_what_others_hold) == [[True] * 4] * 2


def expandable_in_one_process():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    return Communicator.local(["cuda"] * 2)[0].register(torch.ones(SHAPE, device="cuda"))


@pytest.mark.gpu
def test_a_local_group_does_not_register_expandable_segments():
    assert spawn(1, expandable_in_one_process) == [False]


@pytest.mark.gpu
def test_replaying_a_graph_after_its_input_was_unregistered(make_group):
    group = make_group("cuda", 2)
    xs = group.register(draw(2, SHAPE, device="cuda"))
    graphs, outputs = group.capture(lambda comm: comm.all_reduce(xs[comm.rank]))
    group.comms[0].unregister(xs[0])
    group.replay(graphs)
    assert_errors(group.attempt(lambda comm: None), "rank 0", "not registered")
    assert all(output.isnan().all() for output in outputs)


def eight_graphs(expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    with Communicator(device="cuda", timeout=30) as comm, torch.cuda.stream(torch.cuda.Stream()):
        x, registered = torch.empty(SHAPE, device="cuda"), []

        def body(rows):
            doubled = x[:rows] * 2  # in the graph's own memory
            registered.append(comm.register(doubled))
            return comm.all_reduce(doubled)

        graphs = {rows: capture(lambda rows=rows: body(rows)) for rows in range(5, 600, 80)}
        for rows, (graph, output) in [*graphs.items()] * 2:
            xs = draw(2, SHAPE, x.dtype, "cuda", rows)
            x.copy_(xs[comm.rank])
            graph.replay()
            assert_same_bits(output, expected("all_reduce", [2 * x[:rows] for x in xs])[0])
        comm.check()
        return registered


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True], ids=["plain", "expandable_segments"])
def test_eight_graphs_captured_in_a_row(expandable):
    assert spawn(2, eight_graphs, expandable) == [[not expandable] * 8] * 2
