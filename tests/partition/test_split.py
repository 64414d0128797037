"""Partitions: what a split grants, refuses and keeps alive."""

import gc
import os
import threading
import time
import types
from unittest import mock

import pytest
import torch

from mhc.cases import make_case
from mhc.checks import assert_same_bits
from mhc.gpu import capture, mark_sms
from sennit import partition
from sennit.partition import _split, _streams

from .support import sms_in


def sms_of(part):
    with torch.cuda.stream(part.stream):
        return sms_in(mark_sms())


def test_a_split_shares_out_the_device_and_a_release_gives_it_back(device):
    total = partition.available(device)
    with partition.split(device, [1])[0] as part:
        assert part.device.type == device
        assert partition.available(device) == total - part.sm_count
    part.release()
    with partition.split(device, [None])[0] as whole:
        assert whole.sm_count == total


def test_the_stream_alone_holds_the_partition(device):
    total = partition.available(device)
    stream = partition.split(device, [None])[0].stream
    gc.collect()
    assert partition.available(device) == 0
    del stream
    assert partition.available(device) == total


def test_a_dropped_model_does_not_keep_its_partition(device):
    partition.route_backward(torch.nn.Linear(2, 2, device=device), partition.split(device, [None])[0])
    with partition.split(device, [None])[0] as again:
        assert again.sm_count > 0


@pytest.mark.parametrize("made", [0, 1])
def test_an_interrupted_split_holds_nothing(made, device, parts):
    for part in parts:
        part.release()
    total, where = partition.available(device), parts[0].device
    with (
        mock.patch.object(_split, "torch_device", side_effect=[*[where] * made, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        partition.split(device, [1, None])
    assert partition.available(device) == total


def test_too_many_are_refused_by_naming_what_is_free(device):
    total = partition.available(device)
    with pytest.raises(ValueError, match=rf"sizes\[0\]: asked for {total + 1}, but {total} of the {total} "):
        partition.split(device, [total + 1])
    with pytest.raises(ValueError, match=r"sizes\[0\]: asked for the rest, but 0 of"):
        partition.split(device, [None, total])
    assert partition.available(device) == total


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        *((sizes, ValueError) for sizes in ([], [0], [-1], [2**40], [None, None])),
        *((sizes, TypeError) for sizes in (16, "16", None, [1.0], [True], ["1"])),
    ],
)
def test_wrong_sizes(sizes, error):
    with pytest.raises(error, match=r"^sizes"):
        partition.split("cpu", sizes)


@pytest.mark.parametrize("name", ["meta", "cuda:99"])
def test_wrong_devices(name):
    with pytest.raises(ValueError, match=r"^device"):
        partition.split(name, [1])


@pytest.mark.parametrize("device", ["cpu"])
def test_an_op_stays_on_a_cpu_partition_with_the_same_bits(parts):
    case = make_case("cpu", 256, 1024)
    expected, allowed, caller = case.run(), os.sched_getaffinity(0), threading.get_native_id()
    for part, cores in zip(parts, ({min(allowed)}, allowed - {min(allowed)}), strict=True):
        seen = threading.Event()

        def watch(cores=cores, seen=seen):
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline and os.sched_getaffinity(caller) != cores:
                time.sleep(1e-4)
            seen.pinned = time.monotonic() < deadline
            seen.set()

        threading.Thread(target=watch).start()
        with part.stream:
            result = case.run()
            while not seen.is_set():
                case.run()
        assert seen.pinned
        assert os.sched_getaffinity(0) == allowed
        assert_same_bits(result, expected)


def test_using_a_partition_of_another_gpu_leaves_the_current_device(monkeypatch):
    """PyTorch's side is imitated: setting a stream also sets its device."""
    state = types.SimpleNamespace(device=0, stream=0)

    def stream(number):
        return types.SimpleNamespace(
            stream_id=number, device_index=1, device_type=1, device=torch.device("cuda:1")
        )

    def set_stream(stream_id, device_index, device_type):
        state.stream, state.device = stream_id, device_index

    def exchange(device):
        before, state.device = state.device, device
        return before

    monkeypatch.setattr(torch._C, "_cuda_setStream", set_stream, raising=False)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(_streams, "current", lambda _: stream(state.stream))
    with _streams.using(stream(7)):
        assert state.stream == 7
    assert (state.device, state.stream) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[16, None], [20, None], [8, 12, None, 24], [None]], ids=str)
def test_partitions_use_disjoint_sms_and_as_many_as_they_say(sizes):
    parts = partition.split("cuda", sizes)
    used = [sms_of(part) for part in parts]
    assert [len(each) for each in used] == [part.sm_count for part in parts]
    assert all(part.sm_count >= (size or 1) for part, size in zip(parts, sizes, strict=True))
    assert len(set().union(*used)) == sum(map(len, used)) == len(sms_in(mark_sms()))


@pytest.mark.gpu
def test_requests_of_120_and_22_sms():
    if partition.available("cuda") != 132:
        pytest.skip("needs a card of 132 SMs")
    with pytest.raises(ValueError, match="asked for 120, but 108 of the 132 SMs of cuda:0 are free"):
        partition.split("cuda", [120, 22])
    with partition.split("cuda", [120])[0] as first:
        with pytest.raises(ValueError, match="asked for 22, but 12 of the 132 SMs of cuda:0 are free"):
            partition.split("cuda", [22])
        with partition.split("cuda", [12])[0] as second:
            assert (len(sms_of(first)), len(sms_of(second) - sms_of(first))) == (120, 12)


@pytest.mark.gpu
def test_later_splits_stay_disjoint_from_what_is_held():
    if partition.available("cuda") != 132:
        pytest.skip("needs a card of 132 SMs")
    with partition.split("cuda", [16])[0] as first:
        with pytest.raises(ValueError, match="two parts that the driver cannot join, of 104 and 12"):
            partition.split("cuda", [116])
        with partition.split("cuda", [None])[0] as second, partition.split("cuda", [None])[0] as third:
            used = [sms_of(part) for part in (first, second, third)]
    assert [len(each) for each in used] == [16, 104, 12]
    assert len(set().union(*used)) == 132


@pytest.mark.gpu
def test_work_and_graphs_outlive_the_partition():
    (part,) = partition.split("cuda", [16])
    expected = sms_of(part)
    graph, replayed = capture(mark_sms, part.stream)
    with torch.cuda.stream(part.stream):
        torch.cuda._sleep(50_000_000)
        queued = mark_sms()
    del part
    gc.collect()
    graph.replay()
    assert sms_in(queued) == sms_in(replayed) == expected
