"""Any strides and alignment give the right answer, and the usual ones need no copy."""

import pytest
import torch

from mhc.cases import bits, make_case
from mhc.gpu import launches_of
from sennit import fp8

from .cases import (
    E4M3,
    Case,
    assert_equal,
    assert_exact,
    each_recipe,
    exact_case,
    is_poisoned,
    l2_error,
    poisoned,
    random_case,
)

FIELDS = ("a", "b", "scale_a", "scale_b", "bias", "scale_result")


def with_strides(tensor, strides, offset=0):
    """The same values in a buffer whose gaps hold NaNs."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    view = poisoned(offset + span + 1, tensor.dtype, tensor.device).as_strided(tensor.shape, strides, offset)
    bits(view).copy_(bits(tensor))
    return view


def layouts_of(tensor):
    if tensor.dim() < 2:
        return [with_strides(tensor, [step] * tensor.dim(), offset) for step, offset in [(1, 1), (3, 0)]]
    rows, columns = tensor.shape
    padded = [((columns + gap, 1), (1, rows + gap)) for gap in (0, 1, 16)]
    return [
        *(with_strides(tensor, strides) for pair in padded for strides in pair),
        *(with_strides(tensor, strides, 1) for strides in padded[0]),
        with_strides(tensor, (2 * columns, 2)),
    ]


@each_recipe
@pytest.mark.parametrize("shape", [(1, 136, 272), (70, 136, 272), (5, 130, 133)], ids=str)
def test_each_input_in_any_layout(device, recipe, shape):
    case = exact_case(device, recipe, *shape, bias=torch.bfloat16, scale_result=True)
    values = case.values()
    for field in FIELDS:
        for tensor in layouts_of(getattr(case, field)):
            assert_exact(case.replace(**{field: tensor}), values=values)


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_expanded_inputs(device, recipe):
    case = exact_case(device, recipe, 9, 136, 272, bias=torch.float32)
    for field in FIELDS[:5]:
        tensor = getattr(case, field)
        for dim in range(tensor.dim()):
            assert_exact(case.replace(**{field: tensor.narrow(dim, 0, 1).expand(tensor.shape)}))


def test_a_bias_may_be_a_row(device):
    case = exact_case(device, "row", 9, 136, 32, bias=torch.float16)
    assert_exact(case.replace(bias=case.bias[None]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=["bf16", "e4m3"])
@pytest.mark.parametrize("shape", [(9, 136), (131, 136), (131, 133)], ids=str)
def test_out_in_any_layout_and_nothing_around_it_is_written(device, shape, dtype):
    (m, n), case = shape, exact_case(device, "block", *shape, 272)
    expected = case.run(dtype)
    for strides, offset in [((n, 1), 64), ((n, 1), 1), ((n + 8, 1), 0), ((1, m), 0)]:
        buffer = poisoned(4 * m * n, dtype, device)
        out = buffer.as_strided(shape, strides, offset)
        assert case.run(out=out) is out
        assert_equal(bits(out), bits(expected), strides)
        bits(out).fill_(-1)
        assert is_poisoned(buffer), strides


def after_the_boundary(device, tokens):
    boundary = make_case(device, tokens, 1024).run(quant="1x128")
    weights = random_case(device, "block", 1, 4096, 1024)
    return Case("block", boundary.y_fp8, weights.b, boundary.y_scale, weights.scale_b)


def copies_on_the_cpu(case):
    with torch.autograd.profiler.profile() as profile:
        case.run()
    return "aten::copy_" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("tokens", [1, 6, 65])
def test_the_boundarys_output_goes_in_with_no_copy(device, tokens):
    case = after_the_boundary(device, tokens)
    assert l2_error(case.run(), case.values()) <= 2.5e-3
    if device == "cuda":
        assert len(launches_of(case.run)) == 1
    else:
        assert not copies_on_the_cpu(case)
        assert copies_on_the_cpu(case.replace(b=case.b.contiguous()))


@pytest.mark.gpu
@each_recipe
def test_slices_of_aligned_operands_need_no_copy(recipe):
    whole = exact_case("cuda", "tensor", 40, 136, 512)
    case = exact_case("cuda", recipe, 33, 130, 272).replace(a=whole.a[7:, 16:288], b=whole.b[32:304, 6:])
    assert_exact(case)
    assert len(launches_of(case.run)) == 1


def test_out_is_marked_as_changed(device):
    case = exact_case(device, "row", 3, 16, 16)
    out, amax = case.run(), torch.zeros((), device=device)
    versions = (out._version, amax._version)
    fp8.scaled_mm(*case.arguments, out=out, amax_out=amax)
    assert out._version > versions[0]
    assert amax._version > versions[1]
