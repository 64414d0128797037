"""Bad input gets an error that names the argument, with nothing written."""

import itertools
import re

import pytest
import torch

from sennit import mhc

from .cases import BOUNDARY_OPS, OPS, PER_TOKEN, TUNED, UE8M0_1X128, WEIGHTS, Result, make_case
from .checks import assert_same_bits, assert_untouched

EPSILONS = ("rms_eps", "pre_eps", "sinkhorn_eps", "norm_eps")


@pytest.fixture
def case(device):
    return make_case(device, 6, TUNED, shifted=True)


def tensors_of(case, op):
    return {name: value for name, value in case.arguments(op).items() if name in PER_TOKEN + WEIGHTS}


def assert_refused(case, op, error, name, **changes):
    """Tries the call with and without `out`. A good call must work afterwards."""
    expected = case.run(op)
    blank = expected.blank()
    out = mhc.Boundary(*blank) if op in BOUNDARY_OPS else blank.residual if op == "post" else blank.y
    for given in (None, out):
        with pytest.raises(error, match=rf"\b{name}\b"):
            getattr(mhc, op)(**case.arguments(op) | changes, out=given)
    assert_untouched(blank)
    assert_same_bits(case.run(op), expected)


@pytest.mark.parametrize("op", OPS)
def test_wrong_shapes(case, op):
    tensors = tensors_of(case, op)
    for name, tensor in tensors.items():
        wrong = [
            tensor.flatten()[0],
            torch.cat([tensor, tensor], -1),
            torch.cat([tensor, tensor]),
            tensor[None],
        ]
        # The rows set T and H for the rest, so a mismatch is blamed on the others.
        sets_sizes = name == ("residual" if "residual" in tensors else "x")
        for value in wrong[:1] if sets_sizes else wrong:
            assert_refused(case, op, ValueError, name, **{name: value})


@pytest.mark.parametrize("op", OPS)
def test_wrong_types(case, op):
    for name, tensor in tensors_of(case, op).items():
        for value in (tensor.double(), tensor.int(), tensor.to(torch.float8_e4m3fn), [1.0]):
            assert_refused(case, op, TypeError, name, **{name: value})
        if name not in ("norm_weight", "pre_mix"):
            assert_refused(case, op, TypeError, name, **{name: None})


@pytest.mark.parametrize("name", [*PER_TOKEN[1:], *WEIGHTS])
def test_a_type_that_does_not_go_with_x(case, name):
    assert_refused(case, "post_pre", TypeError, name, **{name: getattr(case, name).half()})


@pytest.mark.parametrize("op", OPS)
def test_wrong_devices(case, op):
    for name, tensor in tensors_of(case, op).items():
        assert_refused(case, op, ValueError, name, **{name: tensor.to("cpu" if tensor.is_cuda else "meta")})


@pytest.mark.parametrize("op", BOUNDARY_OPS)
@pytest.mark.parametrize(
    ("name", "values", "error"),
    [
        *((name, [-1e-6, float("nan"), float("inf")], ValueError) for name in EPSILONS),
        *((name, [float("nan"), float("-inf"), 1e39], ValueError) for name in ("post_scale", "norm_scale")),
        ("sinkhorn_iters", [0, -1, 10_001, 2**32 + 20, 2**70], ValueError),
        ("sinkhorn_iters", [2.5, None], TypeError),
        ("norm_eps", ["1e-6", None], TypeError),
        ("eps_outside_sqrt", [2, 0.5, None, "True"], TypeError),
        ("quant", ["128x128", "", 1], ValueError),
        ("return_y", [False], ValueError),
    ],
)
def test_wrong_numbers(case, name, values, error, op):
    for value in values:
        assert_refused(case, op, error, name, **{name: value})


@pytest.mark.parametrize("name", ["rms_eps", "pre_eps", "norm_eps"])
def test_a_negative_epsilon_for_head(case, name):
    assert_refused(case, "head", ValueError, name, **{name: -1.0})


def test_floats_are_keyword_only(case):
    with pytest.raises(TypeError, match="positional"):
        mhc.pre(case.residual, case.fn, case.scale, case.base, case.norm_weight, 1e-6)


@pytest.mark.parametrize(("streams", "hidden"), [(0, 8), (9, 8), (1, 0), (1, (1 << 20) + 1)])
def test_sizes_past_the_limits(device, streams, hidden):
    x, residual = torch.zeros(1, hidden, device=device), torch.zeros(1, streams, hidden, device=device)
    with pytest.raises(ValueError, match=r"^residual: "):
        mhc.post(x, residual, x.new_zeros(1, streams), x.new_zeros(1, streams, streams))


def test_an_empty_batch_is_checked_too(device):
    case = make_case(device, 0, 64)
    assert_refused(case, "post_pre", ValueError, "fn", fn=case.fn[1:])
    assert_refused(case, "post_pre", ValueError, "rms_eps", rms_eps=-1.0)


@pytest.mark.parametrize("field", Result._fields)
def test_wrong_outputs(case, field):
    blank = case.run(quant="1x128").poison()
    good = getattr(blank, field)
    elsewhere = "cpu" if good.is_cuda else "meta"
    for value, error in (
        (good[:-1], ValueError),
        (good.new_empty(*good.shape[:-1], good.shape[-1] + 1), ValueError),
        (good[:1].expand_as(good), ValueError),
        (torch.empty_like(good, device=elsewhere), ValueError),
        (torch.empty_like(good, dtype=torch.float64), TypeError),
        ("tensor", TypeError),
    ):
        with pytest.raises(error, match=re.escape(f"out.{field}")):
            case.run(quant="1x128", out=blank._replace(**{field: value}))
    assert_untouched(blank)


@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_wrong_scale_formats(case, op):
    for value in ("e8m0", "", 1, torch.float8_e8m0fnu):
        assert_refused(case, op, ValueError, "scale_format", quant="1x128", scale_format=value)
    for quant, value in ((None, "ue8m0"), (None, "f32"), ("1x32", "f32")):
        assert_refused(case, op, ValueError, "scale_format", quant=quant, scale_format=value)


@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_scales_of_another_cast(case, op):
    for made, asked in itertools.permutations([{"quant": "1x128"}, {"quant": "1x32"}, UE8M0_1X128], 2):
        blank = case.run(op, **made).blank()
        error = TypeError if {"quant": "1x128"} in (made, asked) else ValueError
        with pytest.raises(error, match=r"^out\.y_scale: expected"):
            case.run(op, **asked, out=blank)
        assert_untouched(blank)


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("post_mix",) * 2,
        ("comb_mix",) * 2,
        ("pre_mix",) * 2,
        ("y", "x"),
        ("pre_mix", "post_mix"),
    ],
)
def test_an_output_on_top_of_an_input(case, field, name):
    blank, tensor = case.run().poison(), getattr(case, name)
    before = tensor.clone()
    with pytest.raises(ValueError, match=rf"out\.{field}: overlaps {name}"):
        case.run(out=blank._replace(**{field: tensor}))
    assert torch.equal(tensor, before)
    assert_untouched(blank)


def test_outputs_on_top_of_each_other(case):
    blank = case.run().poison()
    inside = blank.residual.flatten()[-blank.y.numel() :].view_as(blank.y)
    for field, tensor in (("post_mix", blank.pre_mix), ("y", inside), ("y", blank.residual[:, 0])):
        with pytest.raises(ValueError, match=rf"out\.{field}: overlaps"):
            case.run(out=blank._replace(**{field: tensor}))
    assert_untouched(blank)


def test_an_output_on_top_of_an_input_that_needs_a_copy(case):
    """Whether a call is refused must not depend on its strides."""
    blank = case.run().poison()
    with pytest.raises(ValueError, match=r"out\.residual: overlaps x"):
        case.but(x=blank.residual[:, 0]).run(out=blank)
    assert_untouched(blank)
