"""The routing of `scaled_addmm`, with an op of its schema where PyTorch is too old to have it."""

import pytest
import torch
from torch.nn.functional import ScalingType

from sennit import aoti

from .cases import Calling
from .test_package import dequantised
from .test_routing import RECIPES, M, N, export, operands, products

aten = torch.ops.aten

ARGUMENTS = """Tensor mat1, Tensor mat2, Tensor[] scale_a, int[] recipe_a, int[] swizzle_a,
    Tensor[] scale_b, int[] recipe_b, int[] swizzle_b, int[] contraction_dim=[],
    *, Scalar beta=1, Scalar alpha=1, bool use_fast_accum=False"""


@pytest.fixture(scope="module", autouse=True)
def _ops():
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if not hasattr(torch, "_scaled_addmm"):
            library.define(f"_scaled_addmm(Tensor self, {ARGUMENTS}) -> Tensor")
            library.define(f"_scaled_addmm_(Tensor(a!) self, {ARGUMENTS}) -> Tensor(a!)")
            library.impl("_scaled_addmm", lambda self, *_, **__: torch.empty_like(self), "Meta")
            library.impl("_scaled_addmm_", lambda self, *_, **__: self, "Meta")
        yield


def addmm(name="_scaled_addmm", kinds=RECIPES["tensor"], **options):
    def call(addend, a, b, scale_a, scale_b):
        scales = ([scale_a], [kinds[0].value], [], [scale_b], [kinds[1].value], [])
        return getattr(aten, name)(addend, a, b, *scales, **options)

    return call


def routed(function, arguments):
    program = export(function, arguments)
    assert aoti.route_scaled_mm(program) == 1
    assert products(program) == ["sennit"]
    program.validate()
    return program


def assert_is_the_sum(got, addend, a, b, scale_a, scale_b, beta=1, alpha=1):
    """To within one rounding of the result, and the error of an fp32 product."""
    product = alpha * dequantised(a, scale_a) @ dequantised(b, scale_b)
    expected = product + beta * addend.double() if beta else product
    assert got.dtype == addend.dtype
    bound = torch.finfo(got.dtype).eps / 2 * expected.abs() + 1e-5 * product.abs().max()
    assert ((got - expected).abs() <= bound).all()


@pytest.mark.parametrize(
    ("recipe", "dtype", "factors"),
    [
        ("tensor", torch.bfloat16, {}),
        ("row", torch.float16, {"beta": -0.3}),
        ("block", torch.float32, {"beta": 2, "alpha": 0.7}),
    ],
)
def test_a_sum(recipe, dtype, factors):
    arguments = (20 * torch.randn(M, N, dtype=dtype), *operands(recipe))
    program = routed(addmm(kinds=RECIPES[recipe], contraction_dim=(-1, -2), **factors), arguments)
    assert_is_the_sum(program.module()(*arguments), *arguments, **factors)


def test_at_beta_0_the_input_is_ignored():
    arguments = (torch.full((M, N), torch.nan), *operands("tensor"))
    assert_is_the_sum(routed(addmm(beta=0, alpha=3), arguments).module()(*arguments), *arguments, 0, 3)


def test_a_sum_in_place_changes_its_input_even_after_saving(tmp_path):
    addend, factors = torch.randn(M, N, dtype=torch.bfloat16), operands("tensor")
    total = addend.clone()
    torch.export.save(routed(addmm("_scaled_addmm_", beta=5), (total, *factors)), tmp_path / "sum.pt2")
    result = torch.export.load(tmp_path / "sum.pt2").module()(total, *factors)
    assert result.data_ptr() == total.data_ptr()
    assert_is_the_sum(total, addend, *factors, beta=5)


def test_alpha_may_follow_the_number_of_rows_and_beta_may_not():
    def program(factor):
        function = Calling(lambda addend, *rest: addmm(**{factor: addend.shape[0] - 5})(addend, *rest))
        rows = {0: torch.export.Dim.DYNAMIC}
        return torch.export.export(function, arguments, dynamic_shapes=[(rows, rows, None, None, None)])

    addend, a, *rest = arguments = (torch.randn(M, N), *operands("tensor"))
    served, fewer = program("alpha"), (addend[:7], a[:7], *rest)
    assert aoti.route_scaled_mm(served) == 1
    assert_is_the_sum(served.module()(*fewer), *fewer, alpha=2)
    with pytest.raises(ValueError, match="beta is not a constant"):
        aoti.route_scaled_mm(program("beta"))


def test_a_sum_with_another_recipe_is_refused():
    program = export(addmm(kinds=[ScalingType.BlockWise1x32] * 2), (torch.randn(M, N), *operands("tensor")))
    with pytest.raises(ValueError, match="_scaled_addmm: Sennit has no recipe BlockWise1x32"):
        aoti.route_scaled_mm(program)
