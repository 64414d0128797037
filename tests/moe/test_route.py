"""`moe.route`."""

import re

import pytest
import torch

from fp8.cases import E4M3, assert_same_bits, is_poisoned, poisoned
from sennit import moe

from . import checks
from .cases import seeded


@pytest.mark.parametrize("check", checks.OF_ROUTE, ids=lambda check: check.__name__)
def test_on_each_device(device, check):
    check(device, E4M3)


def test_leading_dimensions_strides_and_outputs(device):
    logits = torch.randn(70, 300, 3, generator=seeded(0)).to(device).permute(2, 1, 0)
    bias = logits[0, 0]
    expected = moe.route(logits.reshape(900, 70), bias.contiguous(), top_k=4)
    for got, flat in zip(moe.route(logits, bias, top_k=4), expected, strict=True):
        assert_same_bits(got, flat.view(3, 300, 4))
    for got, flat in zip(moe.route(logits[2, 299], bias, top_k=4), expected, strict=True):
        assert_same_bits(got, flat[-1])
    out = poisoned((3, 300, 8), torch.int64, device)[..., ::2], poisoned((3, 300, 4), torch.float32, device)
    assert all(map(torch.Tensor.is_set_to, moe.route(logits, bias, top_k=4, out=out), out))
    assert all(torch.equal(got.flatten(0, 1), flat) for got, flat in zip(out, expected, strict=True))


def test_padding_may_be_strided_or_of_one_token(device):
    logits, padding = torch.ones(3, 8, device=device), (torch.arange(6, device=device) == 2)[::2]
    assert moe.route(logits, top_k=1, padding=padding)[0].tolist() == [[0], [-1], [0]]
    assert moe.route(logits[1], top_k=1, padding=padding[1])[0].tolist() == [-1]
    assert moe.route(logits[:0], top_k=1, padding=padding[:0])[0].shape == (0, 1)


def test_no_tokens(device):
    ids, shares = moe.route(torch.empty(0, 8, device=device), top_k=2)
    assert (ids.shape, ids.dtype, shares.shape, shares.dtype) == ((0, 2), torch.int32, (0, 2), torch.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.ones(())}, ValueError, "logits: expected shape [..., E], got []"),
        ({"logits": torch.ones(3, 1025)}, ValueError, "with E from 1 to 1024, got [3, 1025]"),
        ({"logits": torch.ones(3, 8).double()}, TypeError, "logits: expected bfloat16 or float16 or float32"),
        ({"bias": torch.ones(7)}, ValueError, "bias: expected shape [8], got [7]"),
        ({"top_k": 0}, ValueError, "top_k: expected 1 to 32, got 0"),
        ({"top_k": 9}, ValueError, "top_k: expected at most the 8 experts, got 9"),
        ({"top_k": 2.5}, TypeError, "top_k: expected an integer, got float"),
        ({"scoring": "tanh"}, ValueError, "scoring: expected 'sqrtsoftplus' or 'sigmoid' or 'softmax'"),
        ({"normalize": 1}, TypeError, "normalize: expected True or False, got int"),
        ({"scaling": torch.inf}, ValueError, "scaling: expected a finite number, got inf"),
        ({"scaling": None}, TypeError, "scaling: expected a number, got NoneType"),
        ({"ids": torch.ones(3, 2)}, TypeError, "ids: expected int32 or int64, got float32"),
        ({"ids": torch.ones(3, 3).int()}, ValueError, "ids: expected shape [3, 2], got [3, 3]"),
        ({"padding": torch.ones(3).byte()}, TypeError, "padding: expected bool, got uint8"),
        ({"padding": torch.ones(3, 1).bool()}, ValueError, "padding: expected shape [3], got [3, 1]"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, changes, error, message):
    arguments = {"logits": torch.ones(3, 8), "top_k": 2} | changes
    arguments = {
        name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()
    }
    out = poisoned((3, 2), torch.int32, device), poisoned((3, 2), torch.float32, device)
    for more in ({}, {"out": out}):
        with pytest.raises(error, match=re.escape(message)):
            moe.route(**arguments, **more)
    assert all(map(is_poisoned, out))


def test_a_wrong_output_is_named():
    logits, ids = torch.ones(3, 8), torch.ones(3, 2).int()
    with pytest.raises(TypeError, match=re.escape("out: expected a pair (ids, shares), got Tensor")):
        moe.route(logits, top_k=2, out=ids)
    with pytest.raises(ValueError, match=re.escape("out[1]: expected shape [3, 2], got [3, 8]")):
        moe.route(logits, top_k=2, out=(ids, logits.clone()))
