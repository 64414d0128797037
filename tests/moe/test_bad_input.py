"""A wrong argument of `prepare` or `experts` is named, and nothing is written."""

import re

import pytest
import torch

from fp8.cases import E4M3, E5M2, is_poisoned, poisoned
from sennit import moe

from .cases import random_case, random_layers

NAMES = ("gate_up", "gate_up_scale", "down", "down_scale")


@pytest.mark.parametrize(
    ("name", "argument", "change", "error", "message"),
    [
        ("mxfp4", "gate_up", lambda t: None, TypeError, "gate_up: expected a tensor, got NoneType"),
        ("mxfp4", "gate_up", lambda t: t[None], ValueError, "gate_up: expected shape [E, 2W, H], got [1, 3,"),
        ("mxfp4", "gate_up", lambda t: t[:, 1:], ValueError, "gate_up: expected shape [E, 2W, H] with E at"),
        ("mxfp4", "gate_up", lambda t: t.bfloat16(), TypeError, "gate_up: expected float8_e4m3fn or"),
        ("mxfp4", "down", lambda t: t[0, 0, 0], ValueError, "down: expected shape [E, H, W], got []"),
        (
            "mxfp4",
            "down",
            lambda t: t[1:],
            ValueError,
            "down: expected shape [3, 160, 96 / 2] to match gate_up",
        ),
        ("mxfp4", "down_scale", lambda t: t.float(), TypeError, "down_scale: expected float8_e8m0fnu, got"),
        ("mxfp4", "down_scale", lambda t: t.mT, ValueError, "down_scale: expected shape [3, 160, 3], got"),
        ("32x32-fp32", "down", lambda t: t.mT, ValueError, "down: expected shape [3, 160, 96] to match"),
        ("32x32-fp32", "down", lambda t: t.view(E5M2), TypeError, "down: expected float8_e4m3fn or"),
        ("32x32-fp32", "down_scale", lambda t: t.half(), TypeError, "down_scale: expected float32 or"),
        (
            *("32x32-fp32", "gate_up_scale", lambda t: t.mT, ValueError),
            "gate_up_scale: for a weight of [3, 192, 160], expected [3], one value, [3, 192, 1], [3, 2, 2], "
            "[3, 6, 5] or [3, 192, 5], got shape [3, 5, 6]",
        ),
    ],
)
def test_of_prepare(device, name, argument, change, error, message):
    tensors = (tensor.to(device) for weight in random_layers(name, 3, 160, 96) for tensor in weight[:2])
    arguments = dict(zip(NAMES, tensors, strict=True))
    with pytest.raises(error, match=re.escape(message)):
        moe.prepare(**arguments | {argument: change(arguments[argument])})


@pytest.mark.parametrize(
    ("name", "hidden", "width", "message"),
    [
        ("row-fp32", 40, 32, "gate_up: expected H to be a multiple of 16, from 16 to 1048576, got 40"),
        ("mxfp4", 64, 48, "down: expected W to be a multiple of 32, from 32 to 1048576, got 48"),
    ],
)
def test_sizes_that_no_kernel_takes(device, name, hidden, width, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        random_layers(name, 2, hidden, width).prepare(device)


@pytest.mark.parametrize(
    ("argument", "change", "error", "message"),
    [
        (
            "x",
            lambda t: t[:, :128],
            ValueError,
            "x: expected shape [..., 160] to match the weights, got [4, 128]",
        ),
        ("x", lambda t: t[0, 0], ValueError, "x: expected shape [..., H], got []"),
        ("x", lambda t: t.double(), TypeError, "x: expected bfloat16 or float16 or float32 or float8_e4m3fn"),
        ("x", lambda t: t.to(E4M3), TypeError, "x: expected FP8 with its scale, or a wider type with none"),
        (
            "x",
            lambda t: (t.to(E4M3), t[:, :3].float()),
            ValueError,
            "x_scale: for an x of [4, 160], expected",
        ),
        ("weights", lambda t: (), TypeError, "weights: expected what moe.prepare returns, got tuple"),
        (
            "ids",
            lambda t: t[1:],
            ValueError,
            "ids: expected shape [4, k] with k at most 32, to match x [4, 160]",
        ),
        ("ids", lambda t: t.repeat(1, 17), ValueError, "with k at most 32, to match x [4, 160], got [4, 34]"),
        ("ids", lambda t: t.float(), TypeError, "ids: expected int32 or int64, got float32"),
        ("shares", lambda t: t.bfloat16(), TypeError, "shares: expected float32, got bfloat16"),
        ("shares", lambda t: t[:, :1], ValueError, "shares: expected shape [4, 2], got [4, 1]"),
        ("first_expert", lambda _: -1, ValueError, "first_expert: expected 0 to 2147483647, got -1"),
        ("swiglu_limit", lambda _: 0, ValueError, "swiglu_limit: expected more than 0, got 0"),
        ("swiglu_limit", lambda _: torch.nan, ValueError, "swiglu_limit: expected more than 0, got nan"),
        ("swiglu_limit", lambda _: "10", TypeError, "swiglu_limit: expected a number, got str"),
        ("scale_format", lambda _: "e8m0", ValueError, "scale_format: expected 'f32', 'ue8m0' or None"),
        ("batch_invariant", lambda _: 1, TypeError, "batch_invariant: expected True or False, got int"),
        ("out_dtype", lambda _: E4M3, TypeError, "out_dtype: expected torch.bfloat16 or"),
    ],
)
def test_of_experts(device, argument, change, error, message):
    arguments = random_case("mxfp4", 4).arguments(device)
    arguments[argument] = change(arguments.get(argument))
    out = poisoned((4, 160), torch.bfloat16, device)
    for more in ({}, {"out": out}):
        with pytest.raises(error, match=re.escape(message)):
            moe.experts(**arguments, **more)
    assert is_poisoned(out)


def test_a_shared_expert_or_an_output_that_does_not_fit(device):
    arguments = random_case("mxfp4", 4).arguments(device)
    with pytest.raises(
        ValueError, match="shared: expected 1 expert with an H of 160, got 3 with an H of 160"
    ):
        moe.experts(**arguments | {"shared": arguments["weights"]})
    with pytest.raises(ValueError, match="out: overlaps x"):
        moe.experts(**arguments, out=arguments["x"])
