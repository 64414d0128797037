"""`linear` in every layout, and the same blocks in `scaled_mm`."""

import functools
import itertools

import pytest
import torch

from mhc.cases import bits, make_case
from sennit import fp8

from .cases import (
    E5M2,
    WIDE_TYPES,
    assert_equal,
    assert_same_bits,
    is_poisoned,
    l2_error,
    name_of,
    poisoned,
)
from .layers import (
    E8M0,
    WEIGHT_BLOCKS,
    assert_layer_is_exact,
    each_form,
    each_scale_type,
    each_weight_block,
    exact_layer,
    layers_of,
    random_layer,
)
from .test_bad_input import ones, raises
from .test_product import BOUNDS


@each_weight_block
@each_form
def test_every_layout_exactly(device, block, batched):
    dtypes = itertools.cycle(WIDE_TYPES)
    for layer in layers_of(device, block, [(1, 136, 656), (67, 131, 547), (2, 33, 20), (3, 1, 1)], batched):
        assert_layer_is_exact(layer, next(dtypes))


@each_weight_block
@each_scale_type
@each_form
def test_x_is_cast_as_quantize_casts_it(device, block, scale_type, batched):
    for dtype, k in zip(WIDE_TYPES, (2048, 400, 131), strict=True):
        x, layer = random_layer(device, (2, 7, 3, k), 136, block, scale_type, batched, dtype)
        result = layer.run(x)
        assert (result.shape, result.dtype) == ((2, 7, 3, 136), dtype)
        assert l2_error(result, layer.values()) <= BOUNDS[dtype]
        pair = fp8.quantize(x, layer.x_block, scale_format="ue8m0" if scale_type == E8M0 else "f32")
        assert_same_bits(result, layer.run(pair, out_dtype=dtype), layer)
        assert layer.run(pair).dtype == torch.bfloat16


@each_weight_block
@each_scale_type
@pytest.mark.parametrize("scale_format", ["f32", "ue8m0"])
def test_scale_format_decides_the_cast_and_leaves_a_pair_alone(device, block, scale_type, scale_format):
    for tokens in (3, 70):  # Hopper casts a few inside the product
        x, layer = random_layer(device, (tokens, 1024), 136, block, scale_type)
        pair = fp8.quantize(x, layer.x_block, scale_format=scale_format)
        expected = layer.run(pair)
        assert_same_bits(layer.run(x, scale_format=scale_format), expected, layer)
        assert_same_bits(layer.run(x, scale_format=scale_format, out=torch.empty_like(expected)), expected)
        assert_same_bits(layer.run(pair, scale_format="ue8m0"), expected)


@pytest.mark.parametrize("wrong", ["e8m0", 2, []])
def test_a_wrong_scale_format_is_named(wrong):
    x, layer = random_layer("cpu", (3, 128), 8, (128, 128), torch.float32)
    with raises(ValueError, f"scale_format: expected 'f32', 'ue8m0' or None, got {wrong!r}"):
        layer.run(x, scale_format=wrong)


def test_the_op_refuses_a_number_that_names_no_scale_format():
    x, layer = random_layer("cpu", (3, 128), 8, (128, 128), torch.float32)
    for code in (-1, 3):
        with pytest.raises((ValueError, RuntimeError), match="scale_format: expected 0 for the weights'"):
            torch.ops.sennit.sennit_fp8_linear(x, None, layer.weight, layer.scale, None, None, False, code)


@pytest.mark.parametrize(
    ("quant", "block", "scale_type"), [("1x128", (128, 128), torch.float32), ("1x32", (32, 32), E8M0)]
)
def test_a_boundarys_cast_gives_the_bits_of_its_y(device, quant, block, scale_type):
    boundary = make_case(device, 5, 1024).run(quant=quant)
    _, layer = random_layer(device, (5, 1024), 136, block, scale_type)
    assert_same_bits(layer.run((boundary.y_fp8, boundary.y_scale)), layer.run(boundary.y))


@pytest.mark.parametrize("block", WEIGHT_BLOCKS[2:], ids=name_of)
def test_scaled_mm_takes_the_same_blocks(device, block):
    for layer in layers_of(device, block, [(5, 136, 272), (130, 35, 131)], batched=False):
        if layer.x_block == (1, None):
            continue
        a = layer.q.float().to(E5M2)
        amax = torch.zeros((), device=device)
        got = fp8.scaled_mm(
            a,
            layer.weight.t(),
            layer.x_scale,
            layer.scale.t(),
            layer.bias,
            None,
            torch.float32,
            amax_out=amax,
        )
        assert_equal(got.double(), layer.values(), layer)
        assert amax == got.abs().max()


def test_an_absent_scale_is_one_beside_blocks_of_32(device):
    layer = exact_layer(device, (5, 272), 136, (32, 32), (1, 32)).replace(bias=None)
    product = functools.partial(fp8.scaled_mm, layer.q, layer.weight.t(), out_dtype=torch.float32)
    unscaled_x = layer.replace(x_scale=torch.ones_like(layer.x_scale))
    unscaled_weight = layer.replace(scale=torch.ones_like(layer.scale))
    assert_equal(product(scale_b=layer.scale.t()).double(), unscaled_x.values())
    assert_equal(product(scale_a=layer.x_scale).double(), unscaled_weight.values())


def assert_reads_every_e8m0(device, e4m3):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(256, 1).expand(256, 2).view(E8M0)
    weight = torch.zeros(256, 64, device=device).index_fill(1, torch.tensor(40, device=device), 1).to(e4m3)
    x = torch.ones(1, 64, device=device).to(e4m3), torch.ones((), device=device)
    got = fp8.linear(x, weight, codes, out_dtype=torch.float32)[0]
    assert got[:255].tolist() == [2.0 ** (code - 127) for code in range(255)]
    assert got[255].isnan()


def test_every_e8m0_value(device):
    assert_reads_every_e8m0(device, fp8.e4m3(device))


def test_scales_that_cancel(device):
    layer = exact_layer(device, (5, 2, 144), 40, (32, 32), (1, 32), batched=True)
    for factor in (2.0**126, 2.0**-126):
        far = layer.replace(x_scale=layer.x_scale * factor, scale=layer.scale / factor)
        assert_equal(far.run(out_dtype=torch.float32).double(), layer.values())


def assert_the_sum_brings_scales_into_range(device, e4m3):
    for exponents, value in [((-65, -85), 224), ((66, 66), 2**-9)]:
        q = torch.full((2, 2, 4096), value, device=device).to(e4m3)
        x_scale, scale = (torch.tensor(1.3 * 2.0**exponent, device=device) for exponent in exponents)
        right = 4096 * value**2 * x_scale.item() * scale.item()
        got = fp8.linear((q, x_scale), q, scale, out_dtype=torch.float32)
        assert got.flatten().tolist() == pytest.approx([right] * 8, rel=1e-6, abs=0)


def test_a_batch_with_scales_whose_product_only_the_sum_brings_into_range(device):
    assert_the_sum_brings_scales_into_range(device, fp8.e4m3(device))


def test_row_scales_that_lack_their_batches_are_not_taken_for_one_scale_a_batch(device):
    layer = exact_layer(device, (5, 4, 48), 4, (1, None), (1, None), batched=True)
    with raises(ValueError, "scale: for a weight of [4, 4, 48], expected [4], one value, [4, 4, 1]"):
        layer.replace(scale=layer.scale[0]).run()


def test_a_nan_spoils_its_own_row_alone(device):
    x, layer = random_layer(device, (4, 3, 144), 40, (32, 32), E8M0, batched=True)
    x[2, 1, 143] = torch.nan
    spoilt = layer.run(x).isnan()
    assert spoilt[2, 1].all()
    assert spoilt.sum() == 40


@each_weight_block
@each_form
def test_a_row_has_the_same_bits_in_any_batch(device, block, batched):
    x, layer = random_layer(device, (1100 if device == "cuda" else 70, 2, 1296), 520, block, E8M0, batched)
    run = functools.partial(layer.run, out_dtype=torch.float32, batch_invariant=True)
    whole = run(x)
    for rows in (slice(0, 1), slice(65, 68)):
        assert_same_bits(run(x[rows]), whole[rows])


@pytest.mark.parametrize("shape", [(2,), (2, 1, 1), ()], ids=name_of)
def test_one_scale_for_each_batch_or_for_all(device, shape):
    layer = exact_layer(device, (5, 2, 48), 24, (None, None), (1, None), batched=True)
    layer = layer.replace(scale=torch.tensor([0.5, 3 if shape else 0.5], device=device).view(2, 1, 1))
    given = layer.replace(scale=layer.scale.view(shape) if shape else layer.scale[0, 0, 0])
    assert_equal(given.run(out_dtype=torch.float32).double(), layer.values())


def test_a_lone_row(device):
    x, layer = random_layer(device, (1, 272), 40, (128, 128), torch.float32)
    assert_same_bits(layer.run(x[0]), layer.run(x)[0])
    assert_same_bits(layer.rows(0).run(), layer.run()[0])


def spread(tensor, dim):
    """The same values, at every other place along `dim` and off any alignment."""
    doubled = bits(tensor).repeat_interleave(2, dim).contiguous()
    return doubled.movedim(dim, 0)[1::2].movedim(0, dim).view(tensor.dtype)


def reversed_strides(tensor):
    order = list(range(tensor.dim()))[::-1]
    return bits(tensor).permute(order).contiguous().permute(order).view(tensor.dtype)


@each_form
@each_scale_type
@pytest.mark.parametrize("field", ["q", "x_scale", "weight", "scale", "bias"])
def test_any_strides(device, batched, scale_type, field):
    layer = exact_layer(device, (5, 3, 272), 136, (32, 32), (1, 128), (scale_type,) * 2, batched)
    tensor = getattr(layer, field)
    views = [reversed_strides(tensor), *(spread(tensor, dim) for dim in range(tensor.dim()))]
    views += [tensor.narrow(dim, 0, 1).expand_as(tensor) for dim in range(tensor.dim())]
    for view in views:
        assert_layer_is_exact(layer.replace(**{field: view}))


def test_a_strided_x_and_out(device):
    x, layer = random_layer(device, (5, 3, 272), 136, (128, 128), E8M0, batched=True)
    expected = layer.run(x)
    out = reversed_strides(poisoned(expected.shape, expected.dtype, device))
    assert_same_bits(layer.run(reversed_strides(x), out=out), expected)


@each_weight_block
@pytest.mark.parametrize("sizes", [(0, 2, 8, 48), (5, 0, 8, 48), (5, 2, 0, 48), (5, 2, 8, 0)], ids=name_of)
@each_form
def test_empty_sizes(device, block, sizes, batched):
    m, g, n, k = sizes
    layer = exact_layer(device, (m, g, k), n, block, (1, block[1]), batched=batched)
    assert_layer_is_exact(layer)
    assert_equal(layer.run(torch.zeros(m, g, k, device=device)), layer.bias.float().expand(m, g, n))


WEIGHT_SCALES = "scale: for a weight of [136, 272], expected one value, [136, 1], [2, 3], [5, 9] or [136, 9]"
X_SCALES = "x_scale: for an x of [5, 272], expected one value, [5, 1], [5, 3] or [5, 9]"


def pair(q, scale):
    return lambda device: (q(device).to(fp8.e4m3(device)), scale(device))


def e4m3(*shape):
    return lambda device: torch.ones(shape, device=device).to(fp8.e4m3(device))


@pytest.mark.parametrize(
    ("name", "make", "kind", "message"),
    [
        ("scale", ones(3, 2), ValueError, f"{WEIGHT_SCALES}, got shape [3, 2]"),
        ("scale", ones(136), ValueError, f"{WEIGHT_SCALES}, got shape [136]"),
        ("scale", ones(1, 2, 3), ValueError, f"{WEIGHT_SCALES}, got shape [1, 2, 3]"),
        (
            "scale",
            ones(2, 3, dtype=torch.uint8),
            TypeError,
            "scale: expected float32 or float8_e8m0fnu, got u",
        ),
        ("scale", lambda _: None, TypeError, "scale: expected a tensor"),
        (
            "x",
            ones(5, 271),
            ValueError,
            "x: expected shape [..., 272] to match weight [136, 272], got [5, 271]",
        ),
        ("x", ones(), ValueError, "x: expected shape [..., 272] to match weight [136, 272], got []"),
        ("x", ones(5, 272, dtype=torch.float64), TypeError, "x: expected bfloat16 or float16 or float32"),
        (
            "x",
            e4m3(5, 272),
            TypeError,
            "x: expected FP8 with its scale, or a wider type with none, got float8",
        ),
        ("x", lambda d: (ones(5, 272)(d), ones(5, 3)(d)), TypeError, "got float32 with a scale"),
        ("x", lambda d: (ones(5, 272)(d), None), TypeError, "x[1]: expected a tensor, got None"),
        ("x", lambda _: (1, 2, 3), ValueError, "x: expected a tensor or a pair (q, scale), got 3 entries"),
        ("x", lambda _: None, TypeError, "x: expected a tensor"),
        ("x", pair(ones(5, 272), ones(3, 5)), ValueError, f"{X_SCALES}, got shape [3, 5]"),
        ("x", pair(ones(5, 272), ones(1, 3)), ValueError, f"{X_SCALES}, got shape [1, 3]"),
        ("x", pair(ones(5, 272), ones(5, 3, dtype=torch.int32)), TypeError, "x_scale: expected float32 or"),
        ("weight", e4m3(272), ValueError, "weight: expected shape [N, K] or [G, N, K], got [272]"),
        ("weight", e4m3(272, 136), ValueError, "x: expected shape [..., 136] to match weight [272, 136]"),
        ("weight", e4m3(4, 136, 272), ValueError, "x: expected shape [..., 4, 272] to match weight [4, 136"),
        (
            "weight",
            e4m3(5, 136, 272),
            ValueError,
            "expected [5], one value, [5, 136, 1], [5, 2, 3], [5, 5, 9]",
        ),
        (
            "weight",
            ones(136, 272),
            TypeError,
            "weight: expected float8_e4m3fn or float8_e4m3fnuz, got float32",
        ),
        ("bias", ones(5, 136), ValueError, "bias: expected shape [136], got [5, 136]"),
        ("bias", e4m3(136), TypeError, "bias: expected bfloat16 or float16 or float32"),
        ("out_dtype", lambda _: E5M2, TypeError, "out_dtype: expected torch.bfloat16 or"),
        ("batch_invariant", lambda _: 1, TypeError, "batch_invariant: expected True or False, got int"),
        ("out", ones(136, 5), ValueError, "out: expected shape [5, 136], got [136, 5]"),
        ("out", e4m3(5, 136), TypeError, "out: expected bfloat16 or float16 or float32"),
    ],
)
def test_a_wrong_argument(device, name, make, kind, message):
    x, layer = random_layer(device, (5, 272), 136, (128, 128), torch.float32)
    inputs = {"x": x, "weight": layer.weight, "scale": layer.scale}
    out = poisoned((5, 136), torch.bfloat16, device)
    for given in (inputs, inputs | {"out": out}):
        with raises(kind, message):
            fp8.linear(**given | {name: make(device)})
    assert is_poisoned(out)


def test_out_may_not_be_x(device):
    x, layer = random_layer(device, (5, 32), 32, (32, 32), E8M0)
    with raises(ValueError, "out: overlaps x"):
        layer.run(x, out=x)


def test_sizes_past_the_limit_allocate_nothing():
    _, layer = random_layer("cpu", (1, 32), 32, (32, 32), E8M0)
    with raises(ValueError, "x: expected at most 1073741824 rows"):
        layer.run(torch.zeros(()).expand(1 << 20, 1 << 20, 32))
