"""Empty calls, ranks that disagree, ranks that die, and streams that share a communicator."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mhc.gpu import launches_of
from sennit.comm import Communicator

from .groups import capture, gpu_streams
from .processes import KILLED, die, spawn
from .reference import FORMS, assert_errors, assert_same_bits, call, draw, each_collective, expected

each_size = pytest.mark.parametrize("count", [600, 150_000, 600_000], ids=["small", "medium", "large"])


def test_an_empty_call_needs_no_peer(make_group, device):
    comm = make_group(device, 3).comms[1]
    empty = torch.empty(0, 6, device=device)
    assert empty.data_ptr() == 0
    shapes = [tuple(call(comm, name, empty, dim).shape) for name, dim in FORMS]
    assert shapes == [(0, 6), (0, 6), (0, 18), (0, 6), (0, 2)]


@pytest.mark.gpu
@each_collective
def test_an_empty_call_only_counts_itself(make_group, name):
    comm, empty = make_group("cuda", 2).comms[0], torch.empty(0, 6, device="cuda")
    assert launches_of(lambda: call(comm, name, empty)) == ["comm_skip"]


@each_collective
def test_every_rank_empty_and_then_none(make_group, device, name):
    xs = draw(3, (3, 5), device=device)
    outputs = make_group(device, 3).run(lambda c: [call(c, name, x) for x in (xs[0][:0], xs[c.rank])][1])
    assert_same_bits(outputs, expected(name, xs))


@each_collective
@each_size
def test_a_rank_that_is_empty_alone_is_never_paired_with_another_call(make_group, device, name, count):
    x = torch.ones(count, device=device)
    outputs = []

    def body(comm):
        for given in (x[:0] if comm.rank == 2 else x, x):
            outputs.append(call(comm, name, given))

    assert_errors(make_group(device, 3).attempt(body), "ranks disagree", "after 1 empty")
    assert all(output.isnan().all() for output in outputs)


def test_a_refused_call_counts_like_an_empty_one(make_group, device):
    x = torch.ones(8, device=device)

    def body(comm):
        if comm.rank == 0:
            with pytest.raises(ValueError, match="dim"):
                comm.all_gather(x, 3)
        comm.all_gather(x)

    assert_errors(make_group(device, 2).attempt(body), "after 1 empty or refused")


DISAGREEMENTS = {
    "size": (lambda comm, x: comm.all_reduce(x[:-1]), "bytes"),
    "algorithm": (lambda comm, x: comm.all_reduce(x[:1, :1]), "of 2 bytes"),
    "type": (lambda comm, x: comm.all_reduce(x.view(torch.float16)), "of float16"),
    "operation": (lambda comm, x: comm.reduce_scatter(x), "reduce_scatter"),
}


@each_size
@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_ranks_that_disagree_all_get_an_error_and_no_sum(make_group, device, what, count):
    odd_call, phrase = DISAGREEMENTS[what]
    x, outputs = torch.ones(6, count // 6, dtype=torch.bfloat16, device=device), []
    group = make_group(device, 3)
    outcomes = group.attempt(lambda c: outputs.append(odd_call(c, x) if c.rank == 1 else c.all_reduce(x)))
    assert_errors(outcomes, "ranks disagree", "rank 1 called", phrase)
    assert all(output.isnan().all() for output in outputs)
    assert_errors(group.attempt(lambda comm: comm.all_reduce(x)), "refuses further calls")


def test_ranks_that_disagree_on_the_dimension(make_group, device):
    x = torch.ones(4, 4, device=device)
    assert_errors(
        make_group(device, 2).attempt(lambda comm: comm.all_gather(x, comm.rank)), "along dimension 1"
    )


LONG = (1,) * 20


@pytest.mark.parametrize(
    ("shapes", "phrases"),
    [
        ([(2, 3), (3, 2)], ["shape [2, 3]", "shape [3, 2]"]),
        ([(), (1,)], ["shape []", "shape [1]"]),
        ([(128, 1, 300), (128, 300, 1)], ["shape [128, 1, 300]", "shape [128, 300, 1]"]),
        ([(*LONG, 2, 3), (*LONG, 3, 2)], ["a long shape"]),
    ],
    ids=["transposed", "scalar", "three", "long"],
)
def test_ranks_that_disagree_on_the_shape(make_group, device, shapes, phrases):
    xs, group = [torch.ones(shape, device=device) for shape in shapes], make_group(device, 2)
    assert_same_bits(group.run(lambda comm: comm.all_reduce(xs[0])), [2 * xs[0]] * 2)
    assert_errors(group.attempt(lambda comm: comm.all_reduce(xs[comm.rank])), "ranks disagree", *phrases)


@pytest.mark.parametrize(
    ("names", "phrases"),
    [
        (("float8_e4m3fnuz", "float8_e8m0fnu"), ("e4m3fnuz", "e8m0")),
        (("uint16", "int16"), ("of uint16", "of int16")),
        (("complex64", "int64"), ("complex64", "int64")),
        (("float4_e2m1fn_x2", "bits8"), ()),
    ],
    ids=lambda pair: "-".join(pair),
)
def test_a_gather_of_types_that_differ_but_have_one_size(make_group, device, names, phrases):
    raw, group = torch.arange(64, dtype=torch.uint8, device=device), make_group(device, 2)
    xs = [raw.view(getattr(torch, name)) for name in names]
    for x in xs:
        assert_same_bits(group.run(lambda comm, x=x: comm.all_gather(x)), [raw.repeat(2).view(x.dtype)] * 2)
    assert_errors(group.attempt(lambda comm: comm.all_gather(xs[comm.rank])), "ranks disagree", *phrases)


@each_size
def test_a_rank_that_never_arrives_is_named(make_group, device, count):
    x, group = torch.ones(count, device=device), make_group(device, 4, timeout=0.3)
    outcomes = group.attempt(lambda comm: None if comm.rank == 2 else comm.all_reduce(x))
    assert_errors([outcomes[rank] for rank in (0, 1, 3)], "rank 2 did not arrive")
    # The late rank learns of it too, and does not wait in its turn.
    assert_errors(group.attempt(lambda comm: comm.all_reduce(x)), "rank 2 did", "refuses further calls")


@pytest.mark.gpu
@each_size
def test_under_replay_a_fault_gives_nans_and_check_raises(make_group, count):
    x, group = torch.ones(count, device="cuda"), make_group("cuda", 2, timeout=0.3)
    graphs, outputs = group.capture(lambda comm: comm.all_reduce(x))
    group.replay(graphs)
    assert outputs[0].eq(2).all()
    for _ in range(200):  # only the first waits
        outputs[0].zero_()
        graphs[0].replay()
    assert outputs[0].isnan().all()
    with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
        group.comms[0].check()


def outlive(device, victim, max_bytes):
    x = torch.ones(1000, device=device)
    timeout = 1.5 if device == "cpu" else 4
    dist.barrier()  # the timeout bounds set-up too, and starting CUDA can take longer
    comm = Communicator(device=device, max_bytes=max_bytes, timeout=timeout)
    comm.register(x)
    assert comm.all_reduce(x).eq(comm.world_size).all()
    dist.barrier()
    if comm.rank == victim:
        die()
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=f"rank {victim} did not arrive"):  # noqa: PT012
        comm.all_reduce(x).cpu()
        comm.check()
    waited = time.monotonic() - start
    with pytest.raises(RuntimeError, match="refuses further calls"):
        comm.all_gather(x)
    comm.close()
    return waited < 2 * timeout


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_process_is_named_and_leaves_nothing_behind(device, victim):
    before = set(Path("/dev/shm").iterdir())
    assert spawn(3, outlive, device, victim, 1 << 20) == [rank != victim or KILLED for rank in range(3)]
    left = set(Path("/dev/shm").iterdir()) - before
    assert not [path for path in left if path.name.startswith(("sennit", "torch_"))]


@pytest.mark.parametrize("max_bytes", [0, 16], ids=["no direct route", "past max_bytes"])
def test_a_killed_process_is_named_through_torch_distributed_too(max_bytes):
    assert spawn(2, outlive, "cpu", 1, max_bytes) == [True, KILLED]


def shared_files():
    with Communicator(device="cpu") as comm:
        comm.register(torch.ones(100))
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        ours = [
            link.stat() for link in links if str(link.readlink()).startswith(("/memfd:sennit", "/dev/shm"))
        ]
        return [(status.st_mode & 0o777, status.st_nlink, status.st_uid) for status in ours]


def test_shared_memory_has_no_name_and_only_its_owner_may_open_it():
    assert spawn(2, shared_files) == [[(0o600, 0, os.getuid())] * 2] * 2


@pytest.mark.gpu
def test_calls_from_two_partitions_at_once_are_ordered(make_group):
    group, others = make_group("cuda", 2), gpu_streams()[2:]
    inputs = [draw(2, count, device="cuda", seed=count) for count in (100, 600_000, 101, 600_001) * 5]
    torch.cuda._sleep(1)

    def body(comm):
        outputs = []
        for index, xs in enumerate(inputs):
            with torch.cuda.stream(others[comm.rank] if index % 2 else group.streams[comm.rank]):
                torch.cuda._sleep(200_000 * (index % 2 == comm.rank))
                outputs.append(comm.all_reduce(xs[comm.rank]))
        return outputs

    assert_same_bits(group.run(body), [[expected("all_reduce", xs)[0] for xs in inputs]] * 2)


@pytest.mark.gpu
def test_two_replays_at_once_are_refused(make_group):
    comm, x = make_group("cuda", 2).comms[0], torch.ones(5000, device="cuda")
    streams, captured = gpu_streams()[:2], []
    for stream in streams:
        with torch.cuda.stream(stream):
            captured.append(capture(lambda: comm.all_reduce(x)))
    torch.cuda.synchronize()
    for stream, (graph, _) in zip(streams, captured, strict=True):  # the first is still waiting for rank 1
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="rank 0 ran two calls at once"):
        comm.check()
    assert all(output.isnan().all() for _, output in captured)
