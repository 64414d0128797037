"""With `scale_format="ue8m0"`, the FP8 output is what `fp8.quantize` makes of y."""

import pytest
import torch

from fp8.layers import E8M0, random_layer
from sennit import fp8

from . import abi
from .cases import (
    BOUNDARY_OPS,
    UE8M0_1X128,
    Result,
    bits,
    cast_of,
    each_dtype,
    each_form,
    each_tier,
    make_case,
    sm_count,
)
from .checks import assert_fp8_is_cast_of_y, assert_same_bits

each_quant = pytest.mark.parametrize("quant", ["1x128", "1x32"])


def assert_as_quantize(result, quant="1x128", scale_format="ue8m0"):
    q, scale = fp8.quantize(result.y, (1, int(quant[2:])), scale_format=scale_format)
    assert_same_bits(result, result._replace(y_fp8=q, y_scale=scale))
    assert (result.y_fp8.stride(), result.y_scale.stride()) == (q.stride(), scale.stride())


def check(case, op="post_pre"):
    result = case.run(op, **UE8M0_1X128)
    assert_as_quantize(result)
    assert_fp8_is_cast_of_y(result, **UE8M0_1X128)
    return result


@each_form
@pytest.mark.parametrize("norm", [False, True, torch.float32], ids=["no-norm", "norm", "fp32-norm"])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 4096), (65, 7168), (1025, 2048), (3, 17408), (30, 1152)])
def test_bytes_and_scales(device, tokens, hidden, norm, shifted):
    case = make_case(device, tokens, hidden, shifted=shifted, norm=norm)
    for op in BOUNDARY_OPS:
        result = check(case, op)
        assert_same_bits(result._replace(y_fp8=None, y_scale=None), case.run(op))
        assert_same_bits(case.run(op, **UE8M0_1X128, return_y=False), result._replace(y=None))


@each_tier
@pytest.mark.parametrize(("quant", "scale_format"), [("1x128", "f32"), ("1x32", "ue8m0")])
def test_naming_the_default_format_changes_nothing(device, hidden, quant, scale_format):
    case = make_case(device, 5, hidden)
    result = case.run(quant=quant, scale_format=scale_format)
    assert_same_bits(result, case.run(quant=quant))
    assert_as_quantize(result, quant, scale_format)


@each_dtype
@pytest.mark.parametrize("hidden", [1, 32, 33, 127, 129, 2051])
def test_a_short_last_group(device, hidden, dtype):
    """Up to 32 columns, the scales of the two group sizes have one shape."""
    for tokens in (3, 4 * sm_count(device) + 1):
        check(make_case(device, tokens, hidden, 3, dtype))


@each_tier
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)], ids=str)
def test_any_leading_dimensions(device, leading, hidden):
    case = make_case(device, torch.Size(leading).numel(), hidden)
    x = case.x.view(*leading, hidden)
    result = case.run("expand_pre", x=x, **UE8M0_1X128)
    assert_as_quantize(result)
    assert_same_bits(case.run("expand_pre", x=x, **UE8M0_1X128, out=Result()), result)


@pytest.mark.parametrize("hidden", [1024, 128], ids=["tuned", "portable"])
def test_every_largest_magnitude(device, hidden):
    last_finite = 0x7F7F
    largest = torch.arange(1 << 15, device=device).clamp_max(last_finite).short().view(torch.bfloat16)
    fractions = torch.linspace(-1, 1, 128, device=device).roll(5)
    result = cast_of((largest[:, None] * fractions).bfloat16().view(-1, hidden), **UE8M0_1X128)
    assert_as_quantize(result)
    assert_fp8_is_cast_of_y(result, **UE8M0_1X128)


@each_quant
@each_tier
def test_nans_and_infinities(device, hidden, quant):
    values = make_case(device, 3, hidden).x
    values[0, 70], values[1, 200], values[2, 128:256] = float("nan"), float("-inf"), float("nan")
    result = cast_of(values, quant, scale_format="ue8m0")
    q, scale = fp8.quantize(result.y, (1, int(quant[2:])), scale_format="ue8m0")
    assert torch.equal(bits(result.y_scale), bits(scale))
    torch.testing.assert_close(result.y_fp8.float(), q.float(), rtol=0, atol=0, equal_nan=True)


@each_tier
@pytest.mark.parametrize("order", ["rows", "columns"])
@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_padded_scales_keep_their_padding(device, op, order, hidden):
    case = make_case(device, 13, hidden)
    expected = check(case, op)
    tokens, groups = expected.y_scale.shape
    storage = Result(y_scale=expected.y_scale.new_empty(37, 37)).poison().y_scale
    view = (storage if order == "rows" else storage.T)[:tokens, :groups]
    assert_same_bits(case.run(op, **UE8M0_1X128, out=expected.blank()._replace(y_scale=view)), expected)
    bits(view).fill_(-1)
    assert (bits(storage) == -1).all()


@each_tier
def test_c_can_store_the_powers_of_two_in_fp32(device, hidden):
    case = make_case(device, 13, hidden)
    expected = check(case)
    out = case.run(quant="1x128").poison()
    size = abi.workspace_size(case.x.device, case.x.dtype, *case.residual.shape)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    assert abi.post_pre(case, out, workspace, scale_format=E8M0) == (abi.OK, "")
    widened = (expected.y_scale.view(torch.uint8).int() << 23).view(torch.float32)
    assert_same_bits(out, expected._replace(y_scale=widened))


@pytest.mark.parametrize("hidden", [2048, 1152], ids=["tuned", "portable"])
@pytest.mark.parametrize("tokens", [1, 5, 130])
@pytest.mark.parametrize(("quant", "block"), [("1x128", (128, 128)), ("1x32", (32, 32)), ("1x32", (1, 32))])
def test_a_layer_gives_the_same_bits_for_the_pair_as_for_y(device, quant, block, tokens, hidden):
    _, layer = random_layer(device, (tokens, hidden), 256, block, E8M0)
    b = make_case(device, tokens, hidden).run(quant=quant, scale_format="ue8m0")
    assert torch.equal(bits(layer.run((b.y_fp8, b.y_scale))), bits(layer.run(b.y)))
