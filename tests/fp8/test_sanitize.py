"""Calls that reach every kernel, for compute-sanitizer.

Inputs and the reference stay on the CPU, so that Sennit's are nearly the only kernels to instrument. Turn
PyTorch's caching allocator off (PYTORCH_NO_CUDA_MEMORY_CACHING=1), or it hides reads past a tensor.
"""

import functools

import pytest
import torch

from sennit import fp8

from .cases import (
    E4M3,
    RECIPES,
    WIDE_TYPES,
    activations,
    assert_cast_is_right,
    assert_equal,
    assert_exact,
    exact_case,
)
from .kernels import CAST, PRODUCT, check_with, each_kernel
from .test_quantize import BLOCKS

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


def test_row_scales_whose_last_tile_is_short():
    m, n, k = 8352, 1536, 4096
    a, b = (torch.ones(rows, k).to(E4M3) for rows in (m, n))
    scales = exact_case("cpu", "row", m, n, 0)
    result = fp8.scaled_mm(a.cuda(), b.cuda().t(), scales.scale_a.cuda(), scales.scale_b.cuda())
    assert_equal(result.cpu(), (k * scales.scale_a * scales.scale_b).bfloat16())


@each_kernel(PRODUCT)
def test_each_product_kernel_stays_within_its_tensors(kernel):
    calls = [((3, 131, 2064), torch.float32), ((133, 136, 144), torch.bfloat16), ((5, 33, 21), E4M3)]
    checks = [
        functools.partial(
            assert_exact, exact_case("cpu", recipe, *shape, bias=torch.float16), dtype, True, device="cuda"
        )
        for recipe in RECIPES
        for shape, dtype in calls
    ]
    check_with(PRODUCT, kernel, checks)


@each_kernel(CAST)
def test_each_cast_kernel_stays_within_its_tensors(kernel):
    shapes = [(131, 256), (5, 136), (3, 131)]
    inputs = [activations("cpu", *shape, dtype) for shape in shapes for dtype in WIDE_TYPES]
    checks = [
        functools.partial(assert_cast_is_right, x, block, device="cuda") for x in inputs for block in BLOCKS
    ]
    check_with(CAST, kernel, checks)
