"""`moe.logits`."""

import re

import pytest
import torch

from fp8.cases import E4M3, assert_same_bits, is_poisoned, poisoned
from mhc.gpu import capture, copy_late
from sennit import moe

from . import checks


@pytest.mark.parametrize("check", checks.OF_LOGITS, ids=lambda check: check.__name__)
def test_on_each_device(device, check):
    check(device, E4M3)


def test_leading_dimensions_strides_and_outputs(device):
    x, weight = checks.router_inputs(device, 12, 40, 72)
    expected = moe.logits(x, weight)
    assert_same_bits(moe.logits(x.view(3, 4, 72), weight.T.contiguous().T), expected.view(3, 4, 40))
    assert_same_bits(moe.logits(x[5], weight), moe.logits(x[5:6], weight)[0])
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    out = poisoned((12, 80), torch.float32, device)[:, ::2]
    assert moe.logits(shifted, weight, out=out) is out
    assert torch.equal(out, expected)
    assert moe.logits(x[:0], weight).shape == (0, 40)


@pytest.mark.parametrize(
    ("x", "weight", "error", "message"),
    [
        ((), (4, 8), ValueError, "x: expected shape [..., H], got []"),
        ((3, 12), (4, 12), ValueError, "x: expected shape [..., H] with H a multiple of 8"),
        ((3, 8), (4, 16), ValueError, "weight: expected shape [4, 8], got [4, 16]"),
        ((3, 8), (8,), ValueError, "weight: expected shape [E, H] with E from 1 to 2048, got [8]"),
        ((3, 8), torch.float32, TypeError, "weight: expected bfloat16, got float32"),
        (torch.float16, (4, 8), TypeError, "x: expected bfloat16, got float16"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, x, weight, error, message):
    x, weight = (
        torch.ones(usual, dtype=given) if isinstance(given, torch.dtype) else torch.ones(given).bfloat16()
        for given, usual in ((x, (3, 8)), (weight, (4, 8)))
    )
    out = poisoned((3, 4), torch.float32, device)
    for more in ({}, {"out": out}):
        with pytest.raises(error, match=re.escape(message)):
            moe.logits(x.to(device), weight.to(device), **more)
    assert is_poisoned(out)


def test_a_gradient_is_refused():
    x, weight = checks.router_inputs("cpu", 2, 4, 8)
    with pytest.raises(NotImplementedError):
        moe.logits(x.requires_grad_(), weight).sum().backward()


@pytest.mark.gpu
def test_a_replay_sees_inputs_that_the_kernel_just_before_wrote():
    inputs = checks.router_inputs("cuda", 16, 256, 4096)
    sources = [each.clone() for each in inputs]
    for target, source in zip(inputs, sources, strict=True):
        copy_late(target, source)
        graph, replayed = capture(lambda: (copy_late(target, source), moe.logits(*inputs))[1])  # noqa: B023
        for _ in range(5):
            source.normal_()
            graph.replay()
            assert_same_bits(replayed, moe.logits(*sources))
