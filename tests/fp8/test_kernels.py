"""Every kernel in the catalog, whether or not a rule or a tuned row would pick it for these shapes."""

import functools
import itertools

import pytest
import torch

from .cases import (
    ALL_RECIPES,
    E4M3,
    E5M2,
    WIDE_TYPES,
    activations,
    assert_cast_is_right,
    assert_exact,
    assert_same_bits,
    exact_case,
    extreme_cases,
    l2_error,
    random_case,
)
from .kernels import CAST, PRODUCT, check_with, each_kernel
from .test_product import (
    BOUNDS,
    EDGE_TOKENS,
    FAST_BOUND,
    TYPE_PAIRS,
    assert_accurate_on_one_sign,
    positive_cases,
)
from .test_quantize import BLOCKS

pytestmark = pytest.mark.gpu

SHAPES = [
    *((m, n, k) for m in EDGE_TOKENS for n, k in [(264, 400), (131, 16), (20, 8208)]),
    # More tiles than a GPU has room for, so that each block takes several and its ring wraps between them.
    (1100, 8200, 656),
    (4100, 1030, 144),
    (7, 70_000, 400),
    (60, 40_008, 272),
]


@functools.cache
def exact_cases():
    types = itertools.cycle([*TYPE_PAIRS, *TYPE_PAIRS[:1] * 3])  # its period is prime to the loops'
    cases = [
        exact_case("cuda", recipe, *shape, next(types), torch.bfloat16, scale_result=True)
        for shape in SHAPES
        for recipe in ALL_RECIPES
    ]
    bare = [case.replace(bias=None, scale_result=None) for case in cases]
    return [(full, full.values(), plain, plain.values()) for full, plain in zip(cases, bare, strict=True)]


def check_exact(full, full_values, plain, plain_values):
    assert_exact(plain, torch.bfloat16, values=plain_values)
    assert_exact(plain, torch.float16, values=plain_values, use_fast_accum=True)
    for dtype in (torch.bfloat16, torch.float32, E4M3):
        assert_exact(full, dtype, amax=True, values=full_values)


@each_kernel(PRODUCT)
def test_each_product_kernel_is_exact(kernel):
    check_with(PRODUCT, kernel, [functools.partial(check_exact, *entry) for entry in exact_cases()])


@functools.cache
def random_cases():
    shapes = [(8, 512, 16384), (64, 2112, 7168), (300, 1024, 16384)]
    cases = [random_case("cuda", recipe, *shape) for shape in shapes for recipe in ALL_RECIPES]
    return [(case, case.values()) for case in cases]


def check_accurate_and_repeatable(case, values):
    first, *repeats = (case.run(torch.float32) for _ in range(4))
    assert l2_error(first, values) <= BOUNDS[torch.float32], str(case)
    assert l2_error(case.run(use_fast_accum=True), values) <= FAST_BOUND, str(case)
    for repeat in repeats:
        assert_same_bits(repeat, first, case)


@each_kernel(PRODUCT)
def test_each_product_kernel_is_accurate_and_repeats_its_bits(kernel):
    checks = [functools.partial(check_accurate_and_repeatable, *entry) for entry in random_cases()]
    check_with(PRODUCT, kernel, checks)


@each_kernel(PRODUCT)
def test_each_product_kernel_on_one_sign_and_with_extreme_scales(kernel):
    cases = [case for recipe in ALL_RECIPES for case in positive_cases("cuda", recipe, 300, 8200, 16384)]
    checks = [functools.partial(assert_accurate_on_one_sign, case) for case in cases]
    for case, values in extreme_cases("cuda", 300, 264, 400):
        checks.append(functools.partial(assert_exact, case, torch.bfloat16, values=values))
    check_with(PRODUCT, kernel, checks)


@each_kernel(CAST)
def test_each_cast_kernel(kernel):
    shapes = [(1, 128), (261, 1152), (130, 328), (7, 131)]
    inputs = [activations("cuda", *shape, dtype) for shape in shapes for dtype in WIDE_TYPES]
    options = [(block, *rest) for block in BLOCKS for rest in [("f32", E4M3), ("ue8m0", E5M2)]]
    check_with(
        CAST, kernel, [functools.partial(assert_cast_is_right, x, *o) for x in inputs for o in options]
    )
