"""The cast, bit for bit against PyTorch's."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc.cases import make_case
from sennit import fp8

from .cases import (
    E4M3,
    E4M3_MAX,
    FP8_TYPES,
    WIDE_TYPES,
    activations,
    assert_cast_is_right,
    assert_same_bits,
    every_value,
    name_of,
    reference_cast,
)

BLOCKS = (None, (1, None), (1, 32), (1, 128), (128, 128))
FORMATS = ("f32", "ue8m0")

each_block = pytest.mark.parametrize("block", BLOCKS, ids=name_of)


@each_block
def test_every_type_and_format(device, block):
    for wide, shape in itertools.product(WIDE_TYPES, [(131, 384), (130, 328), (7, 131)]):
        x = activations(device, *shape, wide)
        for scale_format, dtype in itertools.product(FORMATS, FP8_TYPES):
            assert_cast_is_right(x, block, scale_format, dtype)


@each_block
@pytest.mark.parametrize("shape", [(1, 7168), (1025, 1536), (3, 70_000), (2, 40_001), (5000, 8)], ids=name_of)
def test_long_rows_and_many_rows(device, block, shape):
    assert_cast_is_right(activations(device, *shape), block)


@each_block
def test_nothing_to_cast(device, block):
    for shape in [(0, 0), (0, 256), (3, 0)]:
        assert_cast_is_right(torch.empty(shape, device=device), block)


@settings(max_examples=120)
@given(
    st.integers(0, 260),
    st.integers(0, 40).map(lambda i: 16 * i) | st.integers(0, 400),
    st.sampled_from(WIDE_TYPES),
    st.tuples(st.sampled_from(BLOCKS), st.sampled_from(FORMATS), st.sampled_from(FP8_TYPES)),
)
def test_any_size(device, rows, columns, wide, options):
    assert_cast_is_right(activations(device, rows, columns, wide), *options)


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=name_of)
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16], ids=name_of)
def test_every_value_in_range_is_cast_as_pytorch_casts_it(device, wide, dtype):
    largest = torch.finfo(dtype).max
    values = every_value(wide, device)
    values = values[values.abs() <= largest]
    # With the largest value in each 32, every scale is 1.
    groups = torch.nn.functional.pad(values, (0, -len(values) % (31 * 4))).view(-1, 31)
    x = torch.nn.functional.pad(groups, (1, 0), value=largest).view(-1, 128)
    for block in BLOCKS:
        q, scale = fp8.quantize(x, block, dtype=dtype)
        assert bool((scale == 1).all())
        assert_same_bits(q, x.to(dtype), block)


@each_block
def test_zeros_tiny_values_and_huge_ones(device, block):
    x = activations(device, 3, 256, torch.float32)
    for size, scale_format in itertools.product([0, 1e-7, 1e-40, 1e30], FORMATS):
        assert_cast_is_right(x * size, block, scale_format)


@each_block
@pytest.mark.parametrize(("dtype", "bound"), list(zip(FP8_TYPES, (0.04, 0.08), strict=True)), ids=name_of)
def test_small_values_keep_their_relative_accuracy(device, block, dtype, bound):
    normal = torch.randn(128, 128, device=device, generator=torch.Generator(device).manual_seed(0))
    for size, scale_format in itertools.product([1e-10, 1e-30], FORMATS):
        x = normal * size
        q, scale = fp8.quantize(x, block, scale_format=scale_format, dtype=dtype)
        scales = scale.double().repeat_interleave(32, 1) if block == (1, 32) else scale.double()
        assert (q.double() * scales - x.double()).norm() <= bound * x.double().norm()


@each_block
@pytest.mark.parametrize("dtype", FP8_TYPES, ids=name_of)
def test_a_nan_stays_one_and_spares_its_block(device, block, dtype):
    for columns in (256, 131):
        x = activations(device, 3, columns)
        x[1, 0] = x[1, 77] = x[2, -1] = torch.nan
        q, scale = fp8.quantize(x, block, dtype=dtype)
        expected_q, expected_scale = reference_cast(x, block, dtype=dtype)
        assert_same_bits(scale, expected_scale)
        torch.testing.assert_close(q.float(), expected_q.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", BLOCKS[:-1], ids=name_of)
def test_leading_dimensions(device, block):
    x = activations(device, 6, 200)
    q, scale = fp8.quantize(x, block)
    for leading, rows in [((2, 3), slice(None)), ((), 0)]:
        if block is None and not leading:
            continue  # one row has another largest value
        got_q, got_scale = fp8.quantize(x[rows].view(*leading, 200), block)
        assert_same_bits(got_q, q[rows].view(*leading, 200))
        assert_same_bits(got_scale, scale if block is None else scale[rows].reshape(*leading, -1))


def test_one_value(device):
    q, scale = fp8.quantize(torch.tensor(-2 * E4M3_MAX, device=device), None, dtype=E4M3)
    assert (q.shape, q.item(), scale.shape, scale.item()) == ((), -E4M3_MAX, (), 2)


@each_block
def test_strided_and_misaligned_input(device, block):
    x = activations(device, 130, 257)
    for view in (x[:, 1:], x[::2, :256], x.t(), x.flatten()[1:513].view(2, 256), x[:1].expand(5, -1)):
        assert_cast_is_right(view, block)


@pytest.mark.parametrize("tokens", [1, 6, 64])
@pytest.mark.parametrize(
    ("quant", "block", "scale_format"), [("1x128", (1, 128), "f32"), ("1x32", (1, 32), "ue8m0")]
)
def test_it_gives_what_the_boundary_gives(device, tokens, quant, block, scale_format):
    boundary = make_case(device, tokens, 1024).run(quant=quant)
    q, scale = fp8.quantize(boundary.y, block, scale_format=scale_format)
    assert_same_bits(q, boundary.y_fp8)
    assert_same_bits(scale, boundary.y_scale)
    assert scale.stride() == boundary.y_scale.stride()


def test_the_defaults(device):
    x = activations(device, 5, 300)
    q, scale = fp8.quantize(x)
    assert (q.dtype, scale.dtype, scale.shape, scale.stride()) == (
        fp8.e4m3(device),
        torch.float32,
        (5, 3),
        (1, 8),
    )


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    part = activations("cuda", 128, 8192)
    repeats = (1 << 31) // part.numel() + 1
    x = part.repeat(repeats, 1)
    for block in BLOCKS:
        q, scale = fp8.quantize(x, block)
        expected_q, expected_scale = reference_cast(part, block)
        assert torch.equal(
            *torch.broadcast_tensors(*(t.view(torch.int64) for t in (q.view(repeats, 128, -1), expected_q)))
        )
        assert_same_bits(scale if block is None else scale[-len(expected_scale) :], expected_scale, block)
