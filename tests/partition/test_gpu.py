"""What only a GPU shows: the SMs that kernels ran on, graphs, and that every wait is needed."""

import contextlib
import ctypes
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from mhc.gpu import capture, mark_sms, needs_cuda
from mhc.gradients import NoGradient
from sennit import partition
from sennit._runtime import torch_private
from sennit.partition import _cublas, _streams

from .support import (
    Call,
    assert_same,
    batch,
    gradients,
    late,
    sms_in,
    trace_kernels,
    transformer,
    without_wait,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")]


class Probe(nn.Module):
    def forward(self, x):
        self.forward_marks = mark_sms()
        return Call.apply(x, lambda: setattr(self, "backward_marks", mark_sms()))


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graph"])
def test_backward_runs_on_its_partition_only_and_forward_anywhere(graphed, gpu_parts):
    probes, x = [Probe() for _ in range(3)], batch("cuda")
    model = nn.Sequential(
        *(module for pair in zip(transformer("cuda"), probes, strict=False) for module in pair)
    )
    for probe, part in zip(probes, gpu_parts, strict=False):
        partition.route_backward(probe, part)
    model(x).sum().backward()
    if graphed:
        capture(lambda: model(x).sum().backward())[0].replay()
    small, rest, unrouted = (sms_in(probe.backward_marks) for probe in probes)
    card = sms_in(mark_sms())
    assert [len(small), len(rest)] == [part.sm_count for part in gpu_parts]
    assert small.isdisjoint(rest)
    assert small | rest == unrouted == card
    assert all(sms_in(probe.forward_marks) == card for probe in probes)


def test_every_kernel_of_a_routed_backward_is_on_the_partitions_stream(gpu_parts):
    model, x = transformer("cuda"), batch("cuda")
    partition.route_backward(model, gpu_parts[1])
    y = model(x)
    assert {inside for _, inside in trace_kernels(lambda: model(x), gpu_parts[1])} == {False}
    assert {inside for _, inside in trace_kernels(lambda: y.backward(x), gpu_parts[1])} == {True}


@pytest.mark.parametrize("retile", [True, False])
def test_products_tile_for_the_innermost_partition_until_backward_leaves(retile, gpu_parts):
    needs_cuda()
    seen = []

    def note(fails):
        target, handle = ctypes.c_int(-1), ctypes.c_void_p(torch.cuda.current_blas_handle())
        _cublas._library().cublasGetSmCountTarget(handle, ctypes.byref(target))
        seen.append((target.value, torch._C._get_sm_carveout_experimental()))
        if fails:
            raise KeyError

    def probe(x, fails=False):
        return Call.apply(x, lambda: note(fails))

    x = batch("cuda").requires_grad_()
    with partition.tag(gpu_parts[0], retile=retile):
        failing = probe(x, fails=True)
    with pytest.raises(KeyError):
        failing.sum().backward()
    y = probe(x)
    with partition.tag(gpu_parts[1], retile=retile):
        y = probe(y)
        with partition.tag(gpu_parts[0], retile=retile):
            y = probe(y)
    probe(y).sum().backward()
    card, whole = sum(part.sm_count for part in gpu_parts), (0, None)
    small, rest = ((sms, card - sms) for sms in map(_cublas.sms_to_tile_for, gpu_parts))
    assert seen == ([small, whole, small, rest, whole] if retile else [whole] * 5)


@pytest.mark.parametrize("which", [0, 1], ids=["small", "rest"])
def test_large_products_keep_their_bits_unless_retiled(which, gpu_parts):
    layer = nn.Linear(2048, 2048, bias=False, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(4096, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def differentiate():
        return torch.autograd.grad(layer(x), [x, layer.weight], x.detach())

    expected = differentiate()
    with partition.route_backward(layer, gpu_parts[which], retile=False):
        assert_same(differentiate(), expected)
    with partition.route_backward(layer, gpu_parts[which]):
        for found, right in zip(differentiate(), expected, strict=True):
            assert (found.float() - right).norm() <= 2**-8 * right.float().norm()  # a rounding to bf16


@pytest.mark.parametrize("retile", [False, True])
def test_a_captured_step_replays_with_the_eager_gradients(retile, gpu_parts):
    model, plain, x = transformer("cuda"), transformer("cuda"), batch("cuda")
    for module, part in ((model, gpu_parts[1]), (model[2].mlp, gpu_parts[0])):
        partition.route_backward(module, part, retile=retile)
    if retile:  # the same kernels as in the graph
        partition.route_backward(plain, gpu_parts[1])
        partition.route_backward(plain[2].mlp, gpu_parts[0])
    model(x).square().sum().backward()
    model.zero_grad()
    graph, _ = capture(lambda: model(x).square().sum().backward())
    for seed in range(1, 4):
        x.copy_(batch("cuda", seed))
        graph.replay()
        plain.zero_grad()
        plain(x).square().sum().backward()
        assert_same(gradients(model), gradients(plain))


@contextlib.contextmanager
def on(stream):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def a_late_gradient_enters(x, w, tag, side):
    with tag:
        y = x.sin()
    return torch.autograd.grad(late(y), x, w.detach())


def a_late_gradient_leaves(x, w, tag, side):
    y = x.sin()
    with tag:
        y = late(y)
    return torch.autograd.grad(y, x, w.detach())


def a_second_output_is_used_on_another_stream(x, w, tag, side):
    with tag:
        hidden = w.sin()
        first, second = x.sin(), hidden.cos()
        del hidden
    with on(side):
        first = late(first)
    return torch.autograd.grad([first, second], [x, w], [w.detach(), x.detach()])


def a_weight_is_shared_with_another_stream(x, w, tag, side):
    with tag:
        y = x.sin() * w
    with on(side):
        z = late(w)
    return torch.autograd.grad([y, z], [x, w], [w.detach(), x.detach()])


def an_accumulator_belongs_to_another_stream(x, w, tag, side):
    with on(side):
        accumulator = get_gradient_edge(w)
    w.grad = torch.ones_like(w)
    with tag:
        y = x.sin() * late(w)
    y.backward(x.detach())
    del accumulator
    return w.grad.clone()


def no_leaf_belongs_to_the_regions_home(x, w, tag, side):
    accumulators = [get_gradient_edge(leaf) for leaf in (x, w)]
    with on(side), tag:
        y = NoGradient.apply(x) * late(w)
    return torch.autograd.grad(y, accumulators, x.detach(), allow_unused=True)[1].clone()


def overwrite_if_free(address, like):
    """What another thread that allocates at home might do in the middle of a region's backward."""
    taken = []
    with torch.cuda.stream(torch.cuda.default_stream()):
        for _ in range(2048):
            taken.append(torch.empty_like(like))
            if abs(taken[-1].data_ptr() - address) < like.nbytes:
                taken[-1].fill_(torch.nan)


def a_saved_tensors_memory_is_wanted(x, w, tag, side):
    with tag:
        y = Call.apply(x, lambda: overwrite_if_free(address, x))
        address = y.data_ptr()
        y = late(y.sin())
    return torch.autograd.grad(y, x, w.detach())


def a_gradients_memory_is_wanted(x, w, tag, side):
    addresses = []
    with tag:
        y = late(Call.apply(x, lambda: overwrite_if_free(addresses[0], x)))
    y.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    return torch.autograd.grad(y * 2, x, w.detach())


def nothing(*_):
    """Unlike a mock, it does not keep its arguments alive."""
    return []


@pytest.mark.parametrize(
    ("scenario", "removal"),
    [
        (a_late_gradient_enters, without_wait("wait_for_home", "to_partition")),
        (a_late_gradient_leaves, without_wait("to_home")),
        (a_second_output_is_used_on_another_stream, without_wait("wait_for_home", "_enter")),
        (a_weight_is_shared_with_another_stream, without_wait("__torch_dispatch__")),
        (an_accumulator_belongs_to_another_stream, without_wait("_enter_accumulator")),
        (no_leaf_belongs_to_the_regions_home, without_wait("finish")),
        (a_saved_tensors_memory_is_wanted, mock.patch.object(torch_private, "saved_tensors", nothing)),
        (a_gradients_memory_is_wanted, mock.patch.object(_streams, "reserve", nothing)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wait_is_enough_and_is_needed(scenario, removal, gpu_parts):
    def is_right(seed):
        side, results = torch.cuda.Stream(), []
        for tag in (partition.tag(gpu_parts[0]), contextlib.nullcontext()):
            x, w = (batch("cuda", 2 * seed + i).requires_grad_() for i in range(2))
            results.append(scenario(x, w, tag, side))
            torch.cuda.synchronize()
        return all(map(torch.equal, *results))

    torch.cuda.empty_cache()  # leaves few free blocks to search
    assert all(map(is_right, range(3)))
    if torch.version.hip:
        return  # its partitions wait for the default stream anyway
    with removal:
        assert not all(map(is_right, range(3, 8)))
