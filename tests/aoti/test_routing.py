"""The pass that sends PyTorch's FP8 products to Sennit, on exported programs that run in eager mode."""

import pytest
import torch
from torch.nn.functional import ScalingType, scaled_mm

from mhc.cases import bits
from sennit import aoti, fp8

from .cases import BLOCKS, E4M3, E5M2, Calling

M, K, N = 32, 512, 256

RECIPES = {
    "tensor": (ScalingType.TensorWise,) * 2,
    "row": (ScalingType.RowWise,) * 2,
    "block": (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
}


def operands(recipe, dtype=E4M3, k=K):
    generator = torch.Generator().manual_seed(0)
    block_a, block_b = BLOCKS[recipe]
    a, scale_a = fp8.quantize(torch.randn(M, k, generator=generator), block_a, dtype=dtype)
    b, scale_b = fp8.quantize(torch.randn(N, k, generator=generator), block_b)
    return a, b.t(), scale_a, scale_b.t()


def export(function, arguments):
    return torch.export.export(Calling(function), tuple(arguments))


def products(program):
    graphs = [module.graph for module in program.graph_module.modules()]
    targets = [str(node.target) for graph in graphs for node in graph.nodes]
    return [target.split(".")[0] for target in targets if "scaled_" in target]


def v2(kind_a, kind_b, **options):
    return lambda a, b, scale_a, scale_b: scaled_mm(a, b, scale_a, kind_a, scale_b, kind_b, **options)


def assert_becomes(function, arguments, **sennit_options):
    program = export(function, arguments)
    assert aoti.route_scaled_mm(program) == 1
    assert products(program) == ["sennit"]
    got, expected = program.module()(*arguments), fp8.scaled_mm(*arguments, **sennit_options)
    assert got.dtype == expected.dtype
    assert torch.equal(bits(got), bits(expected))
    return program, got


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz], ids=["e4m3", "e5m2", "fnuz"])
def test_the_default_result_has_the_first_operands_type(dtype):
    assert_becomes(torch._scaled_mm, operands("tensor", dtype), out_dtype=dtype)


def test_the_result_is_pytorchs_within_rounding():
    arguments, bias = operands("tensor"), torch.randn(N)

    def product(*arguments):
        return torch._scaled_mm(*arguments, bias=bias, out_dtype=torch.float32)

    _, got = assert_becomes(product, arguments, bias=bias, out_dtype=torch.float32)
    assert (got - product(*arguments)).norm() <= 3e-4 * got.norm()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_second_form_with_each_recipe(recipe):
    assert_becomes(v2(*RECIPES[recipe]), operands(recipe))


@pytest.mark.parametrize("dims", [(1, 0), (-1, -2), (1, -2), (-1, 0)], ids=str)
def test_each_spelling_of_the_usual_contraction(dims):
    assert_becomes(v2(*RECIPES["tensor"], contraction_dim=dims), operands("tensor"))


def test_a_product_inside_a_subgraph():
    def product(*arguments):
        with torch.autocast("cpu", enabled=False):
            return torch._scaled_mm(*arguments, out_dtype=torch.float16)

    program, _ = assert_becomes(product, operands("tensor"), out_dtype=torch.float16)
    assert list(program.graph_module.children())


def test_a_routed_program_can_be_saved(tmp_path):
    arguments = operands("tensor")
    program, got = assert_becomes(torch._scaled_mm, arguments, out_dtype=E4M3)
    torch.export.save(program, tmp_path / "routed.pt2")
    assert torch.equal(bits(torch.export.load(tmp_path / "routed.pt2").module()(*arguments)), bits(got))


def with_scale_b(scale_b, k=K):
    return (*operands("block", k=k)[:3], scale_b)


UNSERVED = {
    "scale_result": lambda: (lambda *given: torch._scaled_mm(*given, None, given[2]), operands("tensor")),
    "the result is torch.float64": lambda: (
        lambda *given: torch._scaled_mm(*given, out_dtype=torch.float64),
        operands("tensor"),
    ),
    "do not fit Sennit's tensor, row or block": lambda: (
        torch._scaled_mm,
        with_scale_b(torch.ones(K // 128, N)),
    ),
    "no recipe BlockWise1x128 by BlockWise1x128": lambda: (
        v2(ScalingType.BlockWise1x128, ScalingType.BlockWise1x128),
        with_scale_b(torch.ones(K // 128, N).t()),
    ),
    # The second form pads these scales' rows to a multiple of 4.
    "do not fit Sennit's block": lambda: (
        v2(ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
        with_scale_b(torch.ones(N // 128, 4).t(), k=256),
    ),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_what_sennit_cannot_serve_is_refused_or_left_with_a_warning(reason):
    unserved, arguments = UNSERVED[reason]()
    served = operands("tensor")
    program = export(lambda *given: (torch._scaled_mm(*given[:4]), unserved(*given[4:])), served + arguments)
    with pytest.raises(ValueError, match=reason):
        aoti.route_scaled_mm(program)
    assert products(program) == ["aten", "aten"]
    with pytest.warns(UserWarning, match=f"left to PyTorch: _scaled_mm.*{reason}"):
        assert aoti.route_scaled_mm(program, keep_unserved=True) == 1
    assert products(program) == ["sennit", "aten"]


def test_a_grouped_product_is_refused():
    a, b, scale_a, scale_b = operands("row")
    program = export(torch._scaled_grouped_mm, (a[None], b[None], scale_a.t(), scale_b))
    with pytest.raises(ValueError, match="Sennit has nothing like aten::_scaled_grouped_mm"):
        aoti.route_scaled_mm(program)


@pytest.mark.parametrize("functional", [False, True])
def test_another_librarys_product_is_refused_and_sennits_own_is_passed_over(functional):
    def both(*arguments):
        out = fp8.scaled_mm(*arguments)
        torch.ops.engine.fast_scaled_mm(out, *arguments[:2])
        return out

    with torch.library._scoped_library("engine", "DEF") as library:
        library.define("fast_scaled_mm(Tensor(a!) out, Tensor a, Tensor b) -> ()")
        library.impl("fast_scaled_mm", lambda *_: None, "Meta")
        program = export(both, operands("tensor"))
        with pytest.raises(ValueError, match=r"PyTorch\.\n  \w+: .* nothing like engine::fast_scaled_mm$"):
            aoti.route_scaled_mm(program.run_decompositions({}) if functional else program)


def test_a_module_is_not_a_program():
    with pytest.raises(TypeError, match="program: expected an ExportedProgram, got Calling"):
        aoti.route_scaled_mm(Calling(torch._scaled_mm))
