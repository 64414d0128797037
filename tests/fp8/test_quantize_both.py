"""The cast of a matrix and its transpose, bit for bit against PyTorch's; and the product that they feed."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import fp8

from .cases import (
    E4M3,
    E5M2,
    WIDE_TYPES,
    Case,
    activations,
    assert_all_same,
    assert_both_casts_are_right,
    assert_exact,
    assert_same_bits,
    exact_case,
    is_poisoned,
    name_of,
    poisoned,
    reference_cast,
)
from .kernels import PRODUCT, check_with, each_kernel
from .test_quantize import FORMATS

BLOCKS = ((1, 128), (128, 128))
E8M0 = torch.float8_e8m0fnu

each_block = pytest.mark.parametrize("block", BLOCKS, ids=name_of)


@each_block
def test_every_type_and_format(device, block):
    shapes = [(256, 384), (131, 384), (136, 328), (7, 131)]
    for wide, shape, scale_format in itertools.product(WIDE_TYPES, shapes, FORMATS):
        assert_both_casts_are_right(
            activations(device, *shape, wide), block, scale_format, scale_format == "f32"
        )


@settings(max_examples=60)
@given(st.integers(0, 270), st.integers(0, 35).map(lambda i: 8 * i) | st.integers(0, 270), st.data())
def test_any_size(device, rows, columns, data):
    wide, *options = (
        data.draw(st.sampled_from(each)) for each in (WIDE_TYPES, BLOCKS, FORMATS, (False, True))
    )
    assert_both_casts_are_right(activations(device, rows, columns, wide), *options)


def test_more_tiles_than_one_band(device):
    assert_both_casts_are_right(activations(device, 11 * 128 + 8, 3 * 128), (1, 128))


@pytest.mark.parametrize("given", [((1, 128), "f32"), ((1, 128), "ue8m0"), ((1, 32), "ue8m0")], ids=name_of)
def test_an_x_that_comes_cast(device, given):
    for shape, scale_format in itertools.product([(256, 256), (133, 300)], FORMATS):
        pair = fp8.quantize(activations(device, *shape), given[0], scale_format=given[1])
        assert_both_casts_are_right(pair, (1, 128), scale_format, pad=True)


def assert_reads_every_e4m3(device, e4m3):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(e4m3)
    q, scale = codes.expand(128, 256).contiguous(), torch.ones(128, 2, device=device)
    q_t, scale_t = fp8.quantize_transposed((q, scale), scale_format="ue8m0")
    values = q_t.float() * scale_t.float()
    torch.testing.assert_close(values, q.float().t(), rtol=0, atol=0, equal_nan=True)


def test_every_e4m3_value_is_read(device):
    assert_reads_every_e4m3(device, E4M3)


@each_block
def test_extreme_sizes_and_nans(device, block):
    x = activations(device, 136, 256, torch.float32)
    for size in (0, 1e-40, 1e-30, 1e30):
        assert_both_casts_are_right(x * size, block)
    x[1, 0] = x[130, 77] = torch.nan
    expected = (*reference_cast(x, block), *reference_cast(x.t(), block))
    for got, wanted in zip(fp8.quantize_both(x, block), expected, strict=True):
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def test_leading_dimensions_and_strides(device):
    x = activations(device, 6, 200)
    flat, nested = fp8.quantize_both(x), fp8.quantize_both(x.view(2, 3, 200))
    assert [each.shape for each in nested] == [(2, 3, 200), (2, 3, 2), (200, 6), (200, 1)]
    for one, other in zip(flat, nested, strict=True):
        assert_same_bits(one, other.reshape(one.shape))
    for view in (x[:, 1:], x.t(), x.flatten()[1:513].view(2, 256), x[:1].expand(5, -1)):
        assert_both_casts_are_right(view, (1, 128))


@pytest.mark.parametrize("scale_format", FORMATS)
def test_out_is_filled(device, scale_format):
    x, options = activations(device, 130, 264), {"scale_format": scale_format, "pad": True}
    expected = fp8.quantize_both(x, **options)
    out = tuple(poisoned(each.shape, each.dtype, device) for each in (*expected, *expected[2:]))
    got = (*fp8.quantize_both(x, out=out[:4], **options), *fp8.quantize_transposed(x, out=out[4:], **options))
    for returned, filled, wanted in zip(got, out, (*expected, *expected[2:]), strict=True):
        assert returned is filled
        assert_same_bits(filled, wanted)


def test_bad_input_is_refused_with_nothing_written(device):
    x = activations(device, 5, 256)
    good = [poisoned(each.shape, each.dtype, device) for each in fp8.quantize_both(x)]
    q, scale = fp8.quantize(x)
    for error, message, changes in [
        (ValueError, r"block: expected \(1, 128\) or", {"block": (1, 32)}),
        (ValueError, "scale_format: expected", {"scale_format": "e8m0"}),
        (TypeError, "pad: expected True or False", {"pad": 16}),
        (TypeError, "x: expected", {"x": x.double()}),
        (TypeError, "x: expected FP8 with its scale", {"x": q}),
        (TypeError, "x: expected FP8 with its scale", {"x": (x, scale)}),
        (ValueError, r"x_scale: expected shape \[5, 2\] or \[5, 8\]", {"x": (q, scale[:, :1])}),
        (ValueError, r"x: expected shape \[M, K\] for blocks", {"x": x[None], "block": (128, 128)}),
        (ValueError, r"q_t: expected shape \[256, 16\]", {"pad": True}),
        (TypeError, r"out\[1\]: expected torch.float8_e8m0fnu", {"scale_format": "ue8m0"}),
        (ValueError, "out: expected 4 tensors", {"out": good[:2]}),
        (ValueError, "scale_t: expected shape", {"out": [*good[:3], good[3][1:]]}),
        (ValueError, "overlap", {"out": [*good[:2], good[0].view(256, 5), good[3]]}),
    ]:
        with pytest.raises(error, match=message):
            fp8.quantize_both(**{"x": x, "out": good} | changes)
    assert all(map(is_poisoned, good))


def weight_gradients(device):
    """With the scales of b in each type and layout."""
    for shape in ((137, 200, 400), (300, 392, 1168), (5, 9, 131)):
        case = exact_case(device, "1x128", *shape)
        powers = case.scale_b.log2().round().exp2()
        by_columns = powers.t().contiguous().t()
        for scale_b in (case.scale_b, by_columns, powers.to(E8M0), by_columns.to(E8M0)):
            yield case.replace(scale_b=scale_b)
        yield case.replace(scale_b=powers.to(E8M0), a=case.a.float().to(E5M2))
        yield case.replace(scale_a=case.scale_a.t().contiguous().t())
        yield case.replace(scale_a=case.scale_a[0, 0])
    codes = torch.arange(255, dtype=torch.uint8, device=device).view(E8M0)  # all but NaN
    lone = torch.zeros(255, 144, device=device)
    lone[:, 0] = 1
    yield Case("1x128", lone[:3].to(E4M3), lone.to(E4M3).t(), lone[:3, :1].expand(3, 2), codes.expand(2, -1))


def test_a_product_with_1x128_scales_on_both_sides(device):
    for case in weight_gradients(device):
        assert_exact(case)
    case = exact_case(device, "1x128", 70, 136, 400)
    finer = case.replace(scale_a=case.scale_a.repeat_interleave(4, 1)[:, :13])
    assert_exact(finer, values=case.values())


@pytest.mark.gpu
@each_kernel(PRODUCT)
def test_each_product_kernel_reads_such_scales_in_any_layout(kernel):
    if not kernel.endswith("_columns") and "general" not in kernel:
        pytest.skip("it serves other recipes")
    checks = [lambda case=case: assert_exact(case, torch.bfloat16) for case in weight_gradients("cuda")]
    check_with(PRODUCT, kernel, checks)


@pytest.mark.gpu
@each_kernel(PRODUCT)
def test_each_replay_of_the_casts_and_their_product_is_a_fresh_run(kernel):
    if not kernel.endswith("_columns") and "general" not in kernel:
        pytest.skip("it serves other recipes")

    def check(wide, scale_format):
        upstream, x = (activations("cuda", 1100, columns, wide) for columns in (392, 520))
        options = {"scale_format": scale_format, "pad": True}

        def run():
            both = fp8.quantize_both(upstream, **options)
            x_t, x_scale_t = fp8.quantize_transposed(fp8.quantize(x), **options)
            return *both, x_t, x_scale_t, fp8.scaled_mm(both[2], x_t.t(), both[3], x_scale_t.t())

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = run()
        for _ in range(20):
            upstream.normal_()
            x.normal_()
            graph.replay()
            assert_all_same(replayed, run())

    cases = itertools.product(WIDE_TYPES, FORMATS)
    check_with(PRODUCT, kernel, [functools.partial(check, *case) for case in cases])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    part = activations("cuda", 128, 8192)
    repeats = (1 << 31) // part.numel() + 1
    q, scale, q_t, scale_t = fp8.quantize_both(part.repeat(repeats, 1))
    expected = fp8.quantize_both(part)
    for got, wanted in zip((q[-128:], scale[-128:], q_t[:, -128:], scale_t[:, -1:]), expected, strict=True):
        assert_same_bits(got, wanted)
