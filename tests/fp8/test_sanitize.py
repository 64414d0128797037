"""Calls that reach every kernel, for compute-sanitizer.

Inputs and the reference stay on the CPU, so that Sennit's are nearly the only kernels to instrument. Turn
PyTorch's caching allocator off (PYTORCH_NO_CUDA_MEMORY_CACHING=1), or it hides reads past a tensor.
"""

import functools
import itertools

import pytest
import torch

from sennit import fp8

from .cases import (
    ALL_RECIPES,
    E4M3,
    WIDE_TYPES,
    activations,
    assert_cast_is_right,
    assert_equal,
    assert_exact,
    exact_case,
    l2_error,
)
from .kernels import CAST, PRODUCT, check_with, each_kernel, each_kernel_of_a_layer
from .layers import E8M0, exact_layer, random_layer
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
        for recipe in ALL_RECIPES
        for shape, dtype in calls
    ]
    check_with(PRODUCT, kernel, checks)


def check_layer_on_the_gpu(layer, x=None):
    pair = layer.q.cuda(), layer.x_scale.cuda()
    result = fp8.linear(pair if x is None else x.cuda(), layer.weight.cuda(), layer.scale.cuda())
    assert l2_error(result.cpu(), layer.replace(bias=None).values()) < 3e-3


@each_kernel_of_a_layer()
def test_each_product_kernel_stays_within_a_layers_tensors(kernel):
    checks = []
    for block, k, batched in itertools.product([(128, 128), (32, 32), (1, 32)], (512, 656), (False, True)):
        exact = exact_layer("cpu", (45, 3, k), 70, block, (1, block[1]), (E8M0, E8M0), batched)
        x, layer = random_layer("cpu", (5, 3, k), 136, block, E8M0, batched)
        checks += [functools.partial(check_layer_on_the_gpu, *given) for given in [(exact,), (layer, x)]]
    check_with(PRODUCT, kernel, checks)


@each_kernel(CAST)
def test_each_cast_kernel_stays_within_its_tensors(kernel):
    shapes = [(131, 256), (5, 136), (3, 131)]
    inputs = [activations("cpu", *shape, dtype) for shape in shapes for dtype in WIDE_TYPES]
    checks = [
        functools.partial(assert_cast_is_right, x, block, device="cuda") for x in inputs for block in BLOCKS
    ]
    check_with(CAST, kernel, checks)


@pytest.mark.parametrize("shape", [(136, 256), (131, 136), (3, 131)], ids=str)
def test_the_cast_both_ways_stays_within_its_tensors(shape):
    wide = [activations("cpu", *shape, dtype) for dtype in WIDE_TYPES]
    for x, block in itertools.product([*wide, fp8.quantize(wide[0], dtype=E4M3)], [(1, 128), (128, 128)]):
        on_gpu = tuple(each.cuda() for each in x) if isinstance(x, tuple) else x.cuda()
        got, expected = (fp8.quantize_both(each, block, pad=block[0] == 1) for each in (on_gpu, x))
        for one, other in zip(got, expected, strict=True):
            assert_equal(one.cpu().float(), other.float())
