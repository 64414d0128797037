"""The `fnuz` kind of FP8 on the CPU, bit for bit against PyTorch's casts, and a GPU's refusal of a kind."""

import itertools

import pytest
import torch

from mhc.cases import BOUNDARY_OPS, make_case
from sennit import fp8

from .cases import (
    FNUZ_TYPES,
    OCP_TYPES,
    WIDE_TYPES,
    activations,
    assert_cast_is_right,
    assert_exact,
    assert_same_bits,
    cast,
    each_recipe,
    every_value,
    exact_case,
    l2_error,
    name_of,
    random_case,
    reference_cast,
)
from .test_product import BOUNDS
from .test_quantize import FORMATS, each_block

each_type = pytest.mark.parametrize("dtype", FNUZ_TYPES, ids=name_of)


@each_block
@each_type
def test_the_cast(block, dtype):
    for wide, scale_format in itertools.product(WIDE_TYPES, FORMATS):
        assert_cast_is_right(activations("cpu", 130, 331, wide), block, scale_format, dtype)


def test_the_largest_e4m3_is_240():
    q, scale = fp8.quantize(torch.tensor(-480.0), None, dtype=torch.float8_e4m3fnuz)
    assert (q.item(), scale.item()) == (-240, 2)


@each_type
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16], ids=name_of)
def test_every_result_is_cast_as_pytorch_casts_it_and_saturates(wide, dtype):
    """A negative value that rounds to zero must lose its sign, since that code is NaN."""
    bias = every_value(wide, "cpu")
    zeros = torch.zeros(len(bias), 0, dtype=dtype)
    assert_same_bits(fp8.scaled_mm(zeros[:1], zeros.t(), bias=bias, out_dtype=dtype)[0], cast(bias, dtype))


@each_type
@pytest.mark.parametrize("k", [16, 19])
def test_every_code_is_read_as_pytorch_reads_it(dtype, k):
    codes = torch.zeros(256, k, dtype=torch.uint8)
    codes[:, -1] = torch.arange(256)
    codes = codes.view(dtype)
    result = fp8.scaled_mm(codes, torch.ones(k, 1).to(dtype), out_dtype=torch.float32)
    torch.testing.assert_close(result.flatten(), codes[:, -1].float(), rtol=0, atol=0, equal_nan=True)


@each_recipe
def test_the_product(recipe):
    for types in itertools.product((*FNUZ_TYPES, OCP_TYPES[0]), FNUZ_TYPES):
        case = exact_case("cpu", recipe, 9, 136, 277, types, torch.bfloat16, scale_result=True)
        for out_dtype in (torch.float32, *FNUZ_TYPES):
            assert_exact(case, out_dtype, amax=True)
    case = random_case("cpu", recipe, 16, 256, 1536, FNUZ_TYPES)
    assert l2_error(case.run(), case.values()) <= BOUNDS[torch.bfloat16]


@pytest.mark.parametrize(("quant", "options"), [("1x128", ((1, 128), "f32")), ("1x32", ((1, 32), "ue8m0"))])
@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_a_boundary_casts_to_the_type_of_its_out(op, quant, options):
    case = make_case("cpu", 5, 1000)
    out = case.run(op, quant=quant).blank()
    result = case.run(op, quant=quant, out=out._replace(y_fp8=out.y_fp8.view(torch.float8_e4m3fnuz)))
    q, scale = reference_cast(result.y, *options, torch.float8_e4m3fnuz)
    assert_same_bits(result.y_fp8, q)
    assert_same_bits(result.y_scale, scale)


def test_the_default_is_the_devices_e4m3(device):
    x = activations(device, 3, 128)
    traced = torch.compile(
        lambda x: fp8.quantize(x)[0].dtype == fp8.e4m3(x.device), backend="eager", fullgraph=True
    )
    assert fp8.quantize(x)[0].dtype == fp8.e4m3(device)
    assert traced(x)
    assert fp8.e4m3("cpu") == OCP_TYPES[0]


@pytest.mark.gpu
def test_a_gpu_refuses_the_kind_that_it_lacks():
    own, other = (OCP_TYPES, FNUZ_TYPES) if fp8.e4m3("cuda") == OCP_TYPES[0] else (FNUZ_TYPES, OCP_TYPES)
    case = exact_case("cuda", "row", 5, 24, 32, own)
    boundary = make_case("cuda", 5, 1024)
    out = boundary.run(quant="1x128")
    calls = {
        "q": lambda: fp8.quantize(activations("cuda", 3, 128), dtype=other[0]),
        "a": case.replace(a=case.a.view(other[0])).run,
        "b": case.replace(b=case.b.view(other[0])).run,
        "out": lambda: case.run(other[0]),
        "y_fp8": lambda: boundary.run(quant="1x128", out=out._replace(y_fp8=out.y_fp8.view(other[0]))),
    }
    expected, got = (str(kind[0]).removeprefix("torch.") for kind in (own, other))
    for name, call in calls.items():
        with pytest.raises(
            TypeError, match=f"{name}: expected {expected}, the kind of FP8 that .* got {got}"
        ):
            call()
