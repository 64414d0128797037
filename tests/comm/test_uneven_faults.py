"""Late, dead, idle and disagreeing ranks, and replays, for each way in which a call with sizes can run."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from mhc.cases import Result
from mhc.gpu import has_hopper_kernels
from sennit.comm import Communicator

from .groups import capture, gpu_streams
from .processes import KILLED, die, spawn
from .reference import assert_errors, assert_same_bits
from .shards import SPLITS, Uneven, forms_on, make_shards

GPU_FORMS = [pytest.param(form, marks=pytest.mark.gpu) for form in forms_on("cuda")]
each_form = pytest.mark.parametrize("form", [*forms_on("cpu"), *GPU_FORMS], ids=str)
each_gpu_form = pytest.mark.parametrize("form", GPU_FORMS, ids=str)

BUSY, IDLE = 0, 1  # ranks, in every form's sizes
each_kind_of_rank = pytest.mark.parametrize("odd", [BUSY, IDLE], ids=["busy", "idle"])


def is_spoilt(output):
    return bool((output.y if isinstance(output, Result) else output).isnan().all())


def expected_of(calls):
    return list(zip(*(call.expected() for call in calls), strict=True))


def pause(device):
    time.sleep(0.003) if device == "cpu" else torch.cuda._sleep(500_000)


@each_form
@each_kind_of_rank
def test_a_rank_that_never_arrives_is_named(make_group, form, odd):
    group, call, outputs = make_group(form.device, form.world, timeout=0.2), form.make(), []
    with form.forced():
        outcomes = group.attempt(lambda comm: None if comm.rank == odd else outputs.append(call.run(comm)))
        assert_errors(outcomes[:odd] + outcomes[odd + 1 :], f"rank {odd} did not arrive")
        assert all(map(is_spoilt, outputs))
        assert_errors(group.attempt(call.run), f"rank {odd} did", "refuses further calls")


@each_form
@each_kind_of_rank
def test_no_rank_runs_ahead_of_a_slow_one(make_group, form, odd):
    """Each call has new values, and who is idle changes, so a buffer that was reused too soon would show."""
    turned = form.sizes[1:] + form.sizes[:1]
    calls = [form.make(turned if seed in (4, 6) else None, seed) for seed in range(8)]
    right = expected_of(calls)
    pause(form.device)  # loads its kernel

    def body(comm):
        outputs = []
        for call in calls:
            if comm.rank == odd:
                pause(form.device)
            outputs.append(call.run(comm))
        return outputs

    group = make_group(form.device, form.world)
    with form.forced():
        assert_same_bits(group.run(body), right, "[rank][step]")


@each_form
@each_kind_of_rank
def test_ranks_whose_sizes_differ_all_get_an_error(make_group, form, odd):
    """The sum is the same. Among three ranks, so is the share of the idle one."""
    other = [form.sizes[0] - 1, *form.sizes[1:-1], form.sizes[-1] + 1]
    group, calls, outputs = make_group(form.device, form.world), (form.make(), form.make(other)), []
    with form.forced():
        outcomes = group.attempt(lambda comm: outputs.append(calls[comm.rank == odd].run(comm)))
        assert_errors(outcomes, "ranks disagree", f"with sizes {form.sizes}", f"with sizes {other}")
        assert all(map(is_spoilt, outputs))
        assert_errors(group.attempt(calls[0].run), "refuses further calls")


@each_form
def test_a_rank_that_makes_another_call(make_group, form):
    group, call, outputs = make_group(form.device, form.world), form.make(), []
    x = call.xs[BUSY]
    with form.forced():
        outcomes = group.attempt(lambda c: outputs.append(c.all_reduce(x) if c.rank == IDLE else call.run(c)))
    assert_errors(outcomes, "ranks disagree", "all_reduce", form.name)
    assert all(map(is_spoilt, outputs))


@each_form
def test_an_idle_rank_that_takes_its_call_for_an_empty_one(make_group, form):
    group, call, empty = make_group(form.device, form.world), form.make(), form.make([0] * form.world)

    def body(comm):
        if comm.rank == IDLE:
            empty.run(comm)
        return call.run(comm)

    with form.forced():
        assert_errors(group.attempt(body), "ranks disagree", "after 1 empty")


@pytest.mark.parametrize("world", [2, 4])
def test_mixed_calls_with_random_sizes_and_delays(make_group, device, world):
    """They share their buffers, and lay them out differently."""
    group, chance, calls = make_group(device, world), random.Random(world), []
    for seed in range(30):
        sizes = [chance.choice((0, 0, 1, 3, 8, 40)) for _ in range(world)]
        if seed % 2:
            calls.append(
                make_shards(device, sizes, chance.choice((4096, 1008, 1000)[device == "cpu" :]), seed=seed)
            )
        else:
            calls.append(
                Uneven(device, chance.choice(SPLITS), sizes, (None, chance.choice((7, 7168))), seed=seed)
            )
    ones, is_late = (
        torch.ones(5000, device=device),
        [[chance.random() < 0.3 for _ in calls] for _ in range(world)],
    )
    pause(device)

    def body(comm):
        outputs = []
        for index, call in enumerate(calls):
            if is_late[comm.rank][index]:
                pause(device)
            if index % 5 == 0:
                comm.all_reduce(ones)
            outputs.append(call.run(comm))
        return outputs

    assert_same_bits(group.run(body), expected_of(calls), "[rank][step]")
    if device == "cuda":
        check_replays(group, calls, *group.capture(body))


def check_replays(group, calls, graphs, outputs):
    for replays in (1, 1, 2, 1, 50):
        for x in (x for call in calls for x in call.xs):
            x.normal_()
        for _ in range(replays):
            group.replay(graphs)
        group.run(lambda comm: None)
        assert_same_bits(outputs, expected_of(calls), "[rank][step]")


@each_gpu_form
def test_replays_with_new_inputs(make_group, form):
    group, calls = make_group("cuda", form.world), [form.make(), form.make(form.sizes[1:] + form.sizes[:1])]
    with form.forced():
        graphs, outputs = group.capture(lambda comm: [call.run(comm) for call in calls])
    check_replays(group, calls, graphs, outputs)


@each_gpu_form
def test_under_replay_a_fault_gives_nans_and_check_raises(make_group, form):
    group, call = make_group("cuda", form.world, timeout=0.3), form.make()
    with form.forced():
        graphs, outputs = group.capture(call.run)
    group.replay(graphs)
    torch.cuda.synchronize()
    assert_same_bits(outputs, call.expected())

    # Only the first waits. The ranks take turns, since the driver queues few replays before it blocks.
    for _ in range(50):
        for rank in set(range(form.world)) - {IDLE}:
            with torch.cuda.stream(group.streams[rank]):
                graphs[rank].replay()
    assert_errors([group.attempt(lambda comm: None)[BUSY]], f"rank {IDLE} did not arrive")
    assert is_spoilt(outputs[BUSY])


@each_gpu_form
def test_replays_of_different_sizes_disagree(make_group, form):
    group, calls = make_group("cuda", form.world), [form.make(), form.make(form.sizes[::-1])]
    with form.forced():
        graphs, outputs = group.capture(lambda comm: calls[comm.rank == IDLE].run(comm))
    assert_errors(group.attempt(lambda comm: graphs[comm.rank].replay()), "ranks disagree", "with sizes")
    assert all(map(is_spoilt, outputs))


@each_gpu_form
def test_two_replays_at_once_are_refused(make_group, form):
    comm, call = make_group("cuda", form.world, timeout=2).comms[BUSY], form.make()
    streams, captured = gpu_streams()[:2], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream), form.forced():
            captured.append(capture(lambda: call.run(comm)))
    for stream, (graph, _) in zip(streams, captured, strict=True):  # the first is still waiting for its peers
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="rank 0 ran two calls at once"):
        comm.check()
    assert all(is_spoilt(output) for _, output in captured)


def outlive(device):
    """Each form has a communicator of its own, and the idle rank of all of them dies."""
    forms = [form for form in forms_on(device) if not form.way.startswith("sm90") or has_hopper_kernels()]
    forms.sort(key=lambda form: -form.world)  # or rank 2 would start its next wait before rank 0
    groups = {2: dist.new_group([0, 1]), 3: None}
    Communicator.local([device])[0].close()  # the timeout bounds set-up too, and loading can take longer
    made = []
    for form in forms:
        call = form.make()
        right = call.expected()
        dist.barrier()
        if dist.get_rank() < form.world:
            comm = Communicator(
                groups[form.world], device, max_bytes=4 << 20, timeout=1.5 if device == "cpu" else 2
            )
            with form.forced():
                assert_same_bits(call.run(comm), right[comm.rank], str(form))
            made.append((form, comm, call))
    dist.barrier()
    if dist.get_rank() == IDLE:
        die()
    for form, comm, call in made:
        with form.forced(), pytest.raises(RuntimeError, match=f"rank {IDLE} did not arrive"):  # noqa: PT012
            assert is_spoilt(call.run(comm))
            comm.check()
    for _, comm, _ in made:
        comm.close()
    return bool(made)


def test_a_killed_process_is_named(device):
    assert spawn(3, outlive, device) == [True, KILLED, True]
