"""The FP8 output equals an independent cast of y, byte for byte."""

import pytest
import torch

from sennit import fp8

from .cases import BOUNDARY_OPS, Result, bits, cast_of, each_dtype, each_form, each_tier, make_case, sm_count
from .checks import assert_fp8_is_cast_of_y, assert_same_bits

each_quant = pytest.mark.parametrize("quant", ["1x128", "1x32"])


@each_quant
@each_form
@pytest.mark.parametrize("norm", [False, True], ids=["no-norm", "norm"])
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 4096), (65, 7168), (1025, 5120), (9, 9216), (3, 17408), (30, 1152)]
)
def test_bytes_and_scales(device, tokens, hidden, norm, shifted, quant):
    case = make_case(device, tokens, hidden, shifted=shifted, norm=norm)
    for op in BOUNDARY_OPS:
        result = case.run(op, quant=quant)
        assert_fp8_is_cast_of_y(result, quant)
        assert_same_bits(result._replace(y_fp8=None, y_scale=None), case.run(op))
        assert_same_bits(case.run(op, quant=quant, return_y=False), result._replace(y=None))


@each_quant
def test_every_largest_magnitude(device, quant):
    """The tuned kernel works out its scales without a general division."""
    last_finite = 0x7F7F
    largest = torch.arange(1 << 15, device=device).clamp_max(last_finite).short().view(torch.bfloat16)
    fractions = torch.linspace(-1, 1, int(quant[2:]), device=device).roll(5)
    result = cast_of((largest[:, None] * fractions).bfloat16().view(-1, 1024), quant)
    assert_fp8_is_cast_of_y(result, quant)


@each_quant
@each_tier
@pytest.mark.parametrize("size", [1e-10, 1e-30])
def test_small_values_keep_their_relative_accuracy(device, size, hidden, quant):
    values = make_case(device, 5, hidden).x * size
    result = cast_of(values, quant)
    restored = (
        result.y_fp8.double() * result.y_scale.double().repeat_interleave(int(quant[2:]), 1)[:, :hidden]
    )
    assert (restored - values.double()).norm() <= 0.04 * values.double().norm()


@each_quant
@each_dtype
@pytest.mark.parametrize("hidden", [1, 31, 33, 127, 129, 1000, 2051])
def test_a_short_last_group(device, hidden, dtype, quant):
    for tokens in (3, 4 * sm_count(device) + 1):
        assert_fp8_is_cast_of_y(make_case(device, tokens, hidden, 3, dtype).run(quant=quant), quant)


@each_tier
@pytest.mark.parametrize("tokens", [2, 4, 5, 67])
def test_layouts_of_the_scales(device, tokens, hidden):
    case = make_case(device, tokens, hidden)
    hopper = case.run(quant="1x128").y_scale
    assert (hopper.dtype, hopper.shape) == (torch.float32, (tokens, -(-hidden // 128)))
    assert hopper.stride() == (1, -(-tokens // 4) * 4)
    blackwell = case.run(quant="1x32").y_scale
    assert (blackwell.dtype, blackwell.shape) == (torch.float8_e8m0fnu, (tokens, -(-hidden // 32)))


@each_quant
@each_tier
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_padded_scales_keep_their_padding(device, order, hidden, quant):
    case = make_case(device, 13, hidden)
    expected = case.run(quant=quant)
    tokens, groups = expected.y_scale.shape
    storage = Result(y_scale=expected.y_scale.new_empty(128, 128)).poison().y_scale
    view = (storage if order == "rows" else storage.T)[:tokens, :groups]
    assert_same_bits(case.run(quant=quant, out=expected.blank()._replace(y_scale=view)), expected)
    bits(view).fill_(-1)
    assert (bits(storage) == -1).all()


@each_quant
@each_tier
def test_every_finite_bf16_value(device, hidden, quant):
    """In order, so that groups span every scale; and shuffled, so that most values underflow."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.isfinite()]
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    values = torch.cat([values, shuffled, values.new_zeros(-2 * len(values) % hidden)]).view(-1, hidden)
    assert_fp8_is_cast_of_y(cast_of(values.to(device), quant), quant)


@each_quant
@each_tier
def test_ties_and_subnormals_at_a_scale_of_one(device, hidden, quant):
    values = torch.arange(0x3A00, 0x43E1).short().view(torch.bfloat16)  # 2^-11 to 448
    values = torch.cat([values, -values, values.new_zeros(-2 * len(values) % hidden)]).view(-1, hidden)
    dtype = fp8.e4m3(device)
    largest = torch.finfo(dtype).max
    values.clamp_(-largest, largest)[:, ::32] = largest
    result = cast_of(values.to(device), quant)
    assert torch.equal(result.y_fp8.cpu().float(), values.to(dtype).float())
    assert_fp8_is_cast_of_y(result, quant)


@each_quant
@each_tier
def test_a_nan_becomes_a_nan_byte_and_spares_its_group(device, hidden, quant):
    values = make_case(device, 3, hidden).x
    values[1, 70] = 0
    expected = cast_of(values, quant)
    values[1, 70] = float("nan")
    result = cast_of(values, quant)
    assert result.y_fp8[1, 70].float().isnan()
    bits(result.y_fp8)[1, 70] = bits(expected.y_fp8)[1, 70]
    assert_same_bits(Result(*result[5:]), Result(*expected[5:]))
