"""The product's answers: exact ones for every option and size, and the promised accuracy on random data."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import fp8

from .cases import (
    E4M3,
    E4M3_MAX,
    E5M2,
    FP8_TYPES,
    OUT_TYPES,
    RECIPES,
    WIDE_TYPES,
    Case,
    assert_equal,
    assert_exact,
    assert_same_bits,
    cast,
    each_recipe,
    every_value,
    exact_case,
    extreme_cases,
    l2_error,
    name_of,
    random_case,
)

TYPE_PAIRS = list(itertools.product(FP8_TYPES, repeat=2))
EDGE_TOKENS = (1, 7, 8, 9, 16, 17, 33, 64, 65, 129, 257)
BOUNDS = {torch.bfloat16: 2.5e-3, torch.float16: 5e-4, torch.float32: 3e-4, E4M3: 4e-2}
FAST_BOUND = 5e-3
ONE_SIGN_BOUNDS = BOUNDS | {torch.float16: 1e-3, torch.float32: 1e-3}
BOTH = (False, True)


def assert_accurate(case, bounds=BOUNDS):
    values = case.values()
    for dtype, bound in bounds.items():
        scale = (E4M3_MAX / values.abs().max()).float() if dtype == E4M3 else None
        scaled = case.replace(scale_result=scale)
        assert l2_error(scaled.run(dtype), scaled.scaled(values)) <= bound, f"{case} to {dtype}"
    assert l2_error(case.run(use_fast_accum=True), values) <= FAST_BOUND, str(case)


def positive_cases(device, recipe, *shape):
    draws = (torch.rand, lambda *size, **where: torch.randn(*size, **where).abs())
    return [random_case(device, recipe, *shape, draw=draw) for draw in draws]


def assert_accurate_on_one_sign(case):
    assert_accurate(case, ONE_SIGN_BOUNDS)


@each_recipe
def test_accuracy_on_data_of_one_sign(device, recipe):
    for case in positive_cases(device, recipe, 32, 128, 16384):
        assert_accurate_on_one_sign(case)


@pytest.mark.parametrize("exponent", [127, -127])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=name_of)
def test_scales_that_cancel_in_either_order(device, dtype, exponent):
    ones = torch.ones(128, 128, device=device).to(E4M3)
    scales = (torch.tensor(2.0**power).to(dtype).to(device) for power in (exponent, -exponent))
    assert fp8.scaled_mm(ones, ones.t(), *scales, out_dtype=torch.float32).eq(128).all()


@pytest.mark.parametrize(("exponents", "value"), [((-65, -85), 224), ((66, 66), 2**-9)])
def test_scales_whose_product_only_the_sum_brings_into_range(device, exponents, value):
    a = torch.full((16, 4096), value, device=device).to(E4M3)
    scales = [torch.tensor(1.3 * 2.0**exponent, device=device) for exponent in exponents]
    right = 4096 * value**2 * scales[0].item() * scales[1].item()
    assert fp8.scaled_mm(a, a.t(), *scales, out_dtype=torch.float32)[0, 0].item() == pytest.approx(
        right, rel=1e-6, abs=0
    )


def test_extreme_scales_in_each_recipe(device):
    for case, values in extreme_cases(device, 19, 140, 272):
        assert_exact(case, amax=True, values=values)


def test_a_row_with_an_extreme_scale_changes_no_other_rows_bits(device):
    case = random_case(device, "row", 40, 136, 256)
    scale_a = case.scale_a.clone()
    scale_a[0] = 1e-35
    assert_same_bits(case.replace(scale_a=scale_a).run(torch.float32)[1:], case.run(torch.float32)[1:])


@each_recipe
@pytest.mark.parametrize("k", [16, 100, 1536, 16384])
def test_accuracy(device, recipe, k):
    for m, n in [(16, 256), (130, 72)]:
        assert_accurate(random_case(device, recipe, m, n, k))


@each_recipe
@pytest.mark.parametrize("types", TYPE_PAIRS[1:], ids=name_of)
def test_accuracy_with_e5m2(device, recipe, types):
    assert_accurate(random_case(device, recipe, 72, 136, 4096, types))


@pytest.mark.gpu
@each_recipe
def test_accuracy_at_a_models_shapes(recipe):
    for shape in [(1, 4096, 7168), (128, 2112, 7168), (512, 7168, 2048), (2048, 4096, 16384)]:
        assert_accurate(random_case("cuda", recipe, *shape))


@each_recipe
@pytest.mark.parametrize("types", TYPE_PAIRS, ids=name_of)
def test_every_option(device, recipe, types):
    """The shapes are for few tokens, for many, and for a K that only the portable kernel takes."""
    shapes = [(9, 136, 272), (131, 136, 272), (5, 70, 133)]
    for shape, bias in itertools.product(shapes, (None, *WIDE_TYPES)):
        case = exact_case(device, recipe, *shape, types, bias, scale_result=True)
        values = case.values()
        for out_dtype, scaled, amax, fast in itertools.product(OUT_TYPES, BOTH, BOTH, BOTH):
            chosen = case if scaled else case.replace(scale_result=None)
            assert_exact(chosen, out_dtype, amax, values, use_fast_accum=fast)


@each_recipe
@pytest.mark.parametrize(
    ("n", "k"), [(1, 16), (129, 144), (132, 400), (250, 128), (264, 1040), (24, 8208)], ids=name_of
)
def test_the_edges_of_tiles(device, recipe, n, k):
    for m in EDGE_TOKENS:
        case = exact_case(device, recipe, m, n, k, bias=torch.bfloat16)
        assert_exact(case.replace(bias=None), torch.bfloat16)
        assert_exact(case, torch.float32, amax=True)


@settings(max_examples=200)
@given(
    st.sampled_from(list(RECIPES)),
    st.tuples(
        st.integers(0, 20) | st.integers(0, 300),
        st.integers(0, 400),
        st.integers(0, 70).map(lambda i: 16 * i) | st.integers(0, 600),
    ),
    st.tuples(st.sampled_from(TYPE_PAIRS), st.sampled_from((None, *WIDE_TYPES)), st.booleans()),
    st.tuples(st.sampled_from(OUT_TYPES), st.booleans()),
    st.booleans(),
)
def test_any_size(device, recipe, shape, inputs, outputs, fast):
    assert_exact(exact_case(device, recipe, *shape, *inputs), *outputs, use_fast_accum=fast)


@each_recipe
def test_sizes_of_zero(device, recipe):
    """With no K the result is the bias, and with no result amax is 0."""
    for shape in itertools.product((0, 3), (0, 200), (0, 256)):
        case = exact_case(device, recipe, *shape, bias=torch.float16, scale_result=True)
        assert_exact(case, amax=True)
        assert_exact(case.replace(bias=None), torch.bfloat16)
        assert case.run().shape == shape[:2]


@each_recipe
def test_shapes_that_fit_several_recipes(device, recipe):
    for shape in itertools.product((1, 2), (1, 2, 128, 129, 256), (16, 128, 129, 256)):
        assert_exact(exact_case(device, recipe, *shape, seed=sum(shape)))


@each_recipe
@pytest.mark.parametrize("k", [64, 272])
def test_one_value_or_none_may_stand_for_either_scale(device, recipe, k):
    case = exact_case(device, recipe, 5, 200, k)
    for shape in [None, (), (1,), (1, 1)]:
        scale = None if shape is None else torch.full(shape, 0.75, device=device)
        assert_exact(case.replace(scale_a=scale))
        assert_exact(case.replace(scale_b=scale))
        assert_exact(case.replace(scale_a=scale, scale_b=scale))


@each_recipe
@pytest.mark.parametrize("m", [3, 130])
def test_scales_are_not_rounded(device, recipe, m):
    case = exact_case(device, recipe, m, 136, 256)
    a = torch.zeros(m, 256, device=device)
    a[:, 200] = 1
    case = case.replace(a=a.to(E4M3), b=torch.ones(136, 256, device=device).to(E4M3).t())
    ones = {name: torch.ones_like(getattr(case, name)) for name in ("scale_a", "scale_b")}
    for name, one in ones.items():
        result = case.replace(**{**ones, name: one + 2**-23}).run(torch.float32)
        assert bool((result == 1 + 2**-23).all()), name


def test_power_of_two_scales_go_in_as_quantize_gives_them(device):
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randn(rows, 384, device=device, generator=generator) for rows in (70, 136))
    for recipe, (block_a, block_b) in RECIPES.items():
        a, scale_a = fp8.quantize(x, block_a, scale_format="ue8m0")
        b, scale_b = fp8.quantize(weight, block_b, scale_format="ue8m0")
        wide = [(scale.view(torch.uint8).int() << 23).view(torch.float32) for scale in (scale_a, scale_b.t())]
        assert_same_bits(fp8.scaled_mm(a, b.t(), scale_a, scale_b.t()), Case(recipe, a, b.t(), *wide).run())


@pytest.mark.parametrize("k", [16, 19])
@pytest.mark.parametrize("dtype", FP8_TYPES, ids=name_of)
def test_every_fp8_value_is_read_as_pytorch_reads_it(device, dtype, k):
    codes = torch.zeros(256, k, dtype=torch.uint8, device=device)
    codes[:, -1] = torch.arange(256, device=device)
    codes, ones = codes.view(dtype), torch.ones(1, k, device=device).to(E4M3)
    for result in (
        fp8.scaled_mm(codes, ones.t(), out_dtype=torch.float32),
        fp8.scaled_mm(ones, codes.t(), out_dtype=torch.float32),
    ):
        torch.testing.assert_close(result.flatten(), codes[:, -1].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [16, 3])
@pytest.mark.parametrize("dtype", OUT_TYPES, ids=name_of)
def test_every_bf16_result_is_cast_as_pytorch_casts_it(device, dtype, k):
    """And past FP8's range it saturates, where PyTorch gives NaN or infinity."""
    bias = every_value(torch.bfloat16, device)
    zeros = torch.zeros(len(bias), k, device=device).to(E4M3)
    result = fp8.scaled_mm(zeros[:1], zeros.t(), bias=bias, out_dtype=dtype)[0].float()
    expected = cast(bias, dtype).float()
    assert_equal(result.isnan(), expected.isnan())
    assert_equal(result[~bias.isnan()], expected[~bias.isnan()])


@each_recipe
@pytest.mark.parametrize("m", [5, 200])
def test_a_nan_reaches_its_row_and_amax(device, recipe, m):
    case = exact_case(device, recipe, m, 136, 272, (E5M2, E4M3))
    case.a.view(torch.uint8)[3, 140] = torch.tensor(torch.nan).to(E5M2).view(torch.uint8)
    amax = torch.zeros(1, device=device)
    result = case.run(amax_out=amax)
    assert_equal(result.isnan(), (torch.arange(m, device=device) == 3)[:, None].expand(m, 136))
    assert amax.isnan().item()


@each_recipe
def test_amax_forgets_what_it_held_and_what_lies_past_the_edges(device, recipe):
    """Past the last row a tile holds the bias alone, which here is larger than any true value."""
    ones = torch.ones(136, 16, device=device).to(E4M3)
    for m in (3, 131):
        case = exact_case(device, recipe, m, 136, 16)
        scales = {name: torch.ones_like(getattr(case, name)) for name in ("scale_a", "scale_b")}
        case = case.replace(a=ones[:m], b=ones.t(), bias=torch.full((136,), -18.0, device=device), **scales)
        amax = torch.full((1,), 1e9, device=device)
        case.run(amax_out=amax)
        assert amax.item() == 2


def test_the_defaults(device):
    case = exact_case(device, "tensor", 5, 24, 32).replace(scale_a=None, scale_b=None)
    result = fp8.scaled_mm(case.a, case.b)
    assert (result.dtype, result.is_contiguous()) == (torch.bfloat16, True)
    assert_equal(result, case.values().bfloat16())


def test_the_cpus_bits_depend_on_neither_threads_nor_the_batch():
    case = random_case("cpu", "block", 150, 300, 1100)
    expected = case.run(torch.float32)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(case.run(torch.float32), expected)
    finally:
        torch.set_num_threads(threads)
    row = case.replace(a=case.a[77:78], scale_a=case.scale_a[77:78])
    assert_same_bits(row.run(torch.float32), expected[77:78])
