"""The route to the vendor's library, with the CPU standing for each card.

A stand-in for `aten::_scaled_mm` takes the scales as that card's library reads them: by address, whatever
their strides say. test_vendor_on_the_gpu.py has the real one.
"""

import ast
import functools
import itertools
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import sennit
from sennit import cli, fp8, pack

from .cases import (
    E4M3,
    E5M2,
    WIDE_TYPES,
    assert_exact,
    assert_same_bits,
    blocks,
    exact_case,
    is_poisoned,
    l2_error,
    name_of,
    poisoned,
)
from .layers import E8M0, WEIGHT_BLOCKS, X_BLOCKS, assert_layer_is_exact, exact_layer, random_layer

BF16, FP16, FP32 = WIDE_TYPES
HOPPER, BLACKWELL = "sm_90", "sm_100f"


@functools.cache
def to_blocked():
    """PyTorch's own definition of MXFP8's layout. Its module needs packages that are not installed."""
    source = Path(torch.__file__).parent / "testing/_internal/common_quantized.py"
    tree, names = ast.parse(source.read_text("utf-8")), {"torch": torch, "ceil_div": blocks}
    exec(ast.unparse(next(each for each in tree.body if getattr(each, "name", "") == "to_blocked")), names)
    return names["to_blocked"]


def unswizzled(flat, lines, k):
    places = to_blocked()(torch.arange(1, lines * k // 32 + 1).view(lines, -1))
    assert not flat.view(torch.uint8)[places == 0].any(), "the padding must be zeros"
    scales = torch.empty(lines * k // 32 + 1).index_put_((places,), flat.float())
    return scales[1:].view(lines, -1).repeat_interleave(32, 1)


def at_address(scale, shape, strides, block):
    values = scale.as_strided(shape, strides)
    return values.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def scales_of(a, b, scale_a, scale_b):
    """The recipe, and a scale for each value of a and of b's transpose."""
    (m, k), n = a.shape, b.shape[1]
    if scale_a.dtype == E8M0:
        return "mxfp8", unswizzled(scale_a, m, k), unswizzled(scale_b, n, k)
    if scale_a.numel() == scale_b.numel() == 1:
        return "tensor", scale_a, scale_b
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        assert (scale_a.stride(0), scale_b.stride(1)) == (1, 1)
        return "row", scale_a, scale_b.t()
    assert m % 4 == 0
    assert scale_a.stride() == (1, m)
    of_a = at_address(scale_a, (m, k // 128), (1, m), (1, 128))
    if scale_b.shape[1] == n:
        assert scale_b.stride() == (n, 1)
        return "1x128", of_a, at_address(scale_b, (n, k // 128), (1, n), (1, 128))
    assert scale_b.stride() == (1, k // 128)
    return (
        "128x128",
        of_a,
        at_address(scale_b, (blocks(n), k // 128), (blocks(k, 512) * 4, 1), (128, 128))[:n],
    )


class StandIn:
    def __init__(self):
        self.recipes, self.calls, self.failure = [], [], None

    def __call__(
        self, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False, *, out
    ):
        try:
            assert (scale_result, out_dtype, fast) == (None, None, False)
            assert bias is None or (bias.dtype == out.dtype != FP32 and bias.dim() == 1)
            assert all(each.data_ptr() % 16 == 0 for each in (scale_a, scale_b, bias) if each is not None)
            recipe, of_a, of_b = scales_of(a, b, scale_a, scale_b)
        except Exception as failure:
            self.failure = failure  # only a status crosses the binding
            raise
        self.recipes.append(recipe)
        self.calls.append([(each.shape, each.stride(), each.dtype) for each in (a, b, scale_a, scale_b)])
        product = (a.double() * of_a) @ (b.t().double() * of_b).t()
        return out.copy_(product if bias is None else product + bias)

    def taken(self):
        recipes, self.recipes = self.recipes, []
        return recipes


@pytest.fixture
def vendor():
    stand_in = StandIn()
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("_scaled_mm.out", stand_in, "CPU")
        yield stand_in
    if stand_in.failure:
        raise stand_in.failure
    for call in set(map(tuple, stand_in.calls)):
        with FakeTensorMode():  # PyTorch's own checks of a call on a GPU
            tensors = (torch.empty_strided(*each[:2], dtype=each[2], device="cuda") for each in call)
            torch._scaled_mm(*tensors, out_dtype=BF16)


def case_of(recipe, m=36, n=144, k=512, e8m0=False, **options):
    case = exact_case("cpu", recipe, m, n, k, **options)
    return powers_of_two(case) if e8m0 else case


def powers_of_two(case):
    scale_a, scale_b = ((each * 4 % 4 - 2).exp2().to(E8M0) for each in (case.scale_a, case.scale_b))
    return case.replace(scale_a=scale_a, scale_b=scale_b)


def served(vendor, case, card, out_dtype=BF16, route="vendor", **options):
    """The vendor's recipe for an exact case, or None. The answer is right either way."""
    with pack.force_route(route, cpu_as=card):
        assert_exact(case, out_dtype, **options)
    (recipe,) = vendor.taken() or [None]
    return recipe


# The vendor's recipe for tensor, row, 128x128, 32x32, 1x32 and 1x128, with scales in fp32 and then in e8m0.
PLAIN = ["tensor", "row", None, None, None, None]
CARDS = {
    "sm_80": [[None] * 6] * 2,
    "sm_89": [PLAIN] * 2,
    "sm_90": [["tensor", "row", "128x128", None, None, "1x128"]] * 2,
    "sm_100f": [PLAIN, ["tensor", "row", *["mxfp8"] * 4]],
    "sm_103a": [PLAIN, ["tensor", "row", *["mxfp8"] * 4]],
    "sm_120": [PLAIN, ["tensor", "row", *["mxfp8"] * 4]],
    "gfx942": [PLAIN] * 2,
    "gfx950": [PLAIN] * 2,
    "gfx1250": [[None] * 6] * 2,
}
RECIPES = ("tensor", "row", "block", "32x32", "1x32", "1x128")


@pytest.mark.parametrize("card", CARDS)
def test_each_card_hands_over_the_recipes_that_it_serves_and_explain_agrees(vendor, card):
    got = [
        [served(vendor, case_of(recipe, e8m0=e8m0), card, route="auto") for recipe in RECIPES]
        for e8m0 in (False, True)
    ]
    assert got == CARDS[card]
    for recipe, expected in zip(RECIPES, got[1], strict=True):
        shape = {"recipe": recipe, "n": 144, "k": 512, "m": 36}
        with pack.force_route("auto"):
            report = pack.explain(pack.Call("fp8.scaled_mm", shape, target=card, sm_count=100))
        assert report["tier"] == "portable"
        assert (report["vendor"] or {}).get("name") == (expected and f"vendor_{expected}")


@pytest.mark.parametrize(
    ("route", "tier", "name"),
    [
        ("auto", "tuned", None),
        ("sennit", "tuned", None),
        ("vendor", "portable", "vendor_row"),
        ("portable", "portable", None),
    ],
)
def test_a_tuned_kernel_gives_way_only_to_a_forced_route(route, tier, name):
    shape = {"recipe": "row", "n": 4096, "k": 7168, "m": 512}
    with pack.force_route(route):
        report = pack.explain(pack.Call("fp8.scaled_mm", shape, target="sm_90a", sm_count=132))
    assert (report["tier"], (report["vendor"] or {}).get("name")) == (tier, name)


def test_the_command_names_the_library_and_what_it_needs(capsys):
    shape = ["--recipe=block", "--n=4096", "--k=4096", "--m=16,512"]
    with pack.force_route("auto"):
        assert cli.main(["explain", "fp8.scaled_mm", *shape, "--target=sm_100f", "--sm-count=148"]) == 0
    few, many = capsys.readouterr().out.split("\n\n")
    assert "vendor" not in few
    assert all(part in many for part in ("vendor_mxfp8: cuBLASLt", "scales in e8m0", "fp8_portable_128x128"))


@pytest.mark.parametrize(
    ("recipe", "card", "n", "least"),
    [
        ("tensor", "sm_89", 16, 1),
        ("row", BLACKWELL, 3072, 33),
        ("row", BLACKWELL, 3088, 17),
        ("32x32", BLACKWELL, 6144, 17),
        ("32x32", BLACKWELL, 6160, 1),
    ],
)
def test_few_rows_stay_with_the_portable_kernel_unless_the_vendor_is_forced(vendor, recipe, card, n, least):
    for m in (1, 16, 17, 32, 33):
        case = case_of(recipe, m, n, 128, e8m0=True)
        assert bool(served(vendor, case, card, route="auto")) == (m >= least)
        assert served(vendor, case, card)
        assert not served(vendor, case, card, route="sennit")
        assert not served(vendor, case, card, route="portable")


@pytest.mark.parametrize("recipe", RECIPES[2:])
@pytest.mark.parametrize(("m", "n"), [(2, 16), (128, 256), (100, 304), (257, 160)])
def test_mxfp8s_scales_have_pytorchs_layout(vendor, recipe, m, n):
    case = case_of(recipe, m, n, 384, e8m0=True)
    turned = case.replace(
        scale_a=case.scale_a.t().contiguous().t(), scale_b=case.scale_b.t().contiguous().t()
    )
    one = case.replace(scale_a=case.scale_a[0, 0])
    assert [served(vendor, each, BLACKWELL) for each in (case, turned, one)] == ["mxfp8"] * 3


def padded(matrix):
    return torch.cat([matrix.view(torch.uint8)] * 2, 1).view(matrix.dtype)[:, : matrix.shape[1]]


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "1x128"])
def test_any_layout_and_absent_scales_reach_the_vendor_in_its_own_form(vendor, recipe):
    case = case_of(recipe, bias=BF16)
    variants = [
        case.replace(a=padded(case.a), b=padded(case.b.t()).t()),
        case.replace(a=case.a.t().contiguous().t(), b=case.b.contiguous(), bias=case.bias[None]),
        case.replace(**{name: misaligned(getattr(case, name)) for name in ("scale_a", "scale_b", "bias")}),
        case.replace(scale_a=None),
        case.replace(scale_b=None),
        case.replace(scale_a=torch.tensor([[[0.5]]])[0, 0]),
    ]
    assert all(served(vendor, each, HOPPER) for each in variants)
    out = poisoned((144, 36), BF16, "cpu").t()
    with pack.force_route("vendor", cpu_as=HOPPER):
        case.run(out=out)
    assert vendor.taken()
    assert_same_bits(out.contiguous(), case.run())


@pytest.mark.parametrize(("bias", "out_dtype"), list(itertools.product(WIDE_TYPES, WIDE_TYPES)), ids=name_of)
def test_a_bias_of_any_type_is_added_before_the_one_rounding(vendor, bias, out_dtype):
    is_fused = bias == out_dtype != FP32
    for k, expected in ((512, is_fused), (1024, True)):
        case = case_of("tensor", k=k, bias=bias)
        case = case.replace(bias=case.bias + 2**-5)
        assert bool(served(vendor, case, BLACKWELL, out_dtype, route="auto")) == expected


def test_what_pytorch_would_refuse_or_get_wrong_stays_sennits(vendor):
    row, block = case_of("row"), case_of("block")
    for card, case, out_dtype, options in [
        ("sm_89", row.replace(a=padded(row.a)), BF16, {}),
        ("sm_89", row.replace(b=padded(row.b.t()).t()), BF16, {}),
        (BLACKWELL, row, FP16, {}),
        ("gfx950", row, FP32, {}),
        (BLACKWELL, case_of("row", bias=FP32), BF16, {}),
        (HOPPER, case_of("block", k=640), BF16, {}),
        (HOPPER, case_of("block", m=35), BF16, {}),
        (BLACKWELL, case_of("1x32", k=160, e8m0=True), BF16, {}),
        (BLACKWELL, case_of("block", e8m0=True).replace(scale_a=block.scale_a), BF16, {}),
        (HOPPER, case_of("tensor", n=24), BF16, {}),
        (HOPPER, case_of("tensor", k=24), BF16, {}),
        (HOPPER, case_of("tensor", types=(E5M2, E5M2)), BF16, {}),
        (HOPPER, case_of("row", types=(E4M3, E5M2)), BF16, {}),
        (HOPPER, case_of("tensor", scale_result=True), BF16, {}),
        (HOPPER, row, E4M3, {}),
        (HOPPER, row, BF16, {"amax": True}),
        (HOPPER, row, BF16, {"batch_invariant": True}),
        *(
            (HOPPER, case_of("tensor", *sizes, bias=BF16), BF16, {})
            for sizes in ((0, 16, 16), (4, 0, 16), (4, 16, 0))
        ),
    ]:
        assert served(vendor, case, card, out_dtype, **options) is None, (card, str(case), options)
    assert served(vendor, case_of("tensor", types=(E4M3, E5M2)), HOPPER, use_fast_accum=True)


@pytest.mark.parametrize("card", [HOPPER, BLACKWELL])
def test_a_layer_is_exact_from_a_pair_in_any_blocks(vendor, card):
    with pack.force_route("vendor", cpu_as=card):
        for block, x_block in itertools.product(WEIGHT_BLOCKS, X_BLOCKS):
            assert_layer_is_exact(exact_layer("cpu", (2, 18, 512), 144, block, x_block, (E8M0, E8M0)), BF16)
        recipes = vendor.taken()
        assert_layer_is_exact(exact_layer("cpu", (36, 2, 512), 16, (1, None), (1, None), batched=True))
    assert not vendor.taken()
    assert len(recipes) == (20 if card == BLACKWELL else 9)


@pytest.mark.parametrize(
    ("card", "block", "scale_type", "scale_format", "expected"),
    [
        ("sm_89", (None, None), FP32, None, ["row"]),
        ("sm_89", (1, None), E8M0, None, ["row"]),
        (HOPPER, (128, 128), FP32, None, ["128x128"]),
        (HOPPER, (128, 128), E8M0, None, ["128x128"]),
        (BLACKWELL, (128, 128), E8M0, None, ["mxfp8"]),
        (BLACKWELL, (32, 32), E8M0, None, ["mxfp8"]),
        (BLACKWELL, (1, 32), E8M0, None, ["mxfp8"]),
        (BLACKWELL, (128, 128), E8M0, "f32", []),
        (BLACKWELL, (128, 128), FP32, "ue8m0", []),
    ],
    ids=name_of,
)
def test_a_layer_casts_its_input_as_on_sennits_route(vendor, card, block, scale_type, scale_format, expected):
    x, layer = random_layer("cpu", (2, 18, 512), 144, block, scale_type)
    with pack.force_route("auto", cpu_as=card):
        got = layer.run(x, scale_format=scale_format)
    assert vendor.taken() == expected
    assert l2_error(got, layer.run(x, scale_format=scale_format, out_dtype=FP32)) < 2.5e-3


def test_each_product_of_a_list_takes_its_own_route(vendor):
    cases = [case_of("row"), case_of("row", n=24), case_of("row", n=32)]
    weights, scales = [each.b for each in cases], [each.scale_b for each in cases]
    arguments = (cases[0].a, weights, cases[0].scale_a, scales)
    with pack.force_route("auto", cpu_as=BLACKWELL):
        got = fp8.scaled_mm_list(*arguments)
    assert vendor.taken() == ["row"] * 2
    for pair in zip(got, fp8.scaled_mm_list(*arguments), strict=True):
        assert_same_bits(*pair)


def test_a_refused_call_has_the_same_words_and_writes_nothing(vendor):
    case, out = case_of("row"), poisoned((36, 144), BF16, "cpu")
    for wrong in (
        {"scale_a": case.scale_a[1:]},
        {"bias": torch.ones(3)},
        {"bias": out[0]},
        {"a": case.a.float()},
    ):
        with pytest.raises((ValueError, TypeError)) as usual:
            case.replace(**wrong).run(out=out)
        with pack.force_route("vendor", cpu_as=HOPPER), pytest.raises(usual.type) as routed:
            case.replace(**wrong).run(out=out)
        assert str(routed.value) == str(usual.value)
    assert is_poisoned(out)
    assert not vendor.taken()


def test_a_gradient_is_still_refused(vendor):
    case = case_of("row")
    with pack.force_route("vendor", cpu_as=HOPPER):
        result = case.replace(scale_a=case.scale_a.requires_grad_()).run()
    assert vendor.taken() == ["row"]
    with pytest.raises(NotImplementedError, match="backward"):
        result.sum().backward()


def test_a_failure_of_the_vendors_is_raised_with_the_way_around_it(vendor, monkeypatch):
    monkeypatch.setattr(f"{__name__}.scales_of", lambda *_: 1 / 0)
    with (
        pack.force_route("vendor", cpu_as=HOPPER),
        pytest.raises(RuntimeError, match=r"cuBLASLt.*ROUTE=sennit"),
    ):
        case_of("tensor").run()
    vendor.failure = None


@pytest.mark.parametrize(
    ("card", "scale_format", "expected"),
    [(HOPPER, "f32", ["128x128", "128x128", "1x128"]), (BLACKWELL, "ue8m0", ["mxfp8"] * 3)],
)
def test_the_trainable_layer_hands_over_its_three_products(vendor, card, scale_format, expected):
    torch.manual_seed(0)
    layer = sennit.nn.Linear(512, 512, dtype=BF16, scale_format=scale_format)
    x, grad = torch.randn(256, 512, dtype=BF16, requires_grad=True), torch.randn(256, 512, dtype=BF16)

    def passes():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), grad)

    with pack.force_route("auto", cpu_as=card):
        got = passes()
    assert vendor.taken() == expected
    assert all(l2_error(*pair) < 1e-3 for pair in zip(got, passes(), strict=True))


@pytest.mark.compile
def test_a_compiled_or_exported_call_chooses_as_it_runs(vendor):
    class Product(torch.nn.Module):
        def forward(self, *arguments):
            return fp8.scaled_mm(*arguments)

    case = case_of("row")
    arguments = case.arguments[:4]
    compiled = torch.compile(Product(), backend="aot_eager", fullgraph=True)
    for run in (compiled, torch.export.export(Product(), arguments).module()):
        usual = run(*arguments)
        with pack.force_route("auto", cpu_as=BLACKWELL):
            assert_same_bits(run(*arguments), usual)
        assert vendor.taken() == ["row"]


def test_a_forced_route_holds_in_all_threads_and_nests(vendor):
    case = case_of("tensor")
    with pack.force_route("vendor", cpu_as=HOPPER):
        with pack.force_route("sennit", cpu_as=HOPPER):
            case.run()
        with pytest.raises(ValueError, match="route: expected one of auto, sennit, portable, vendor"):
            pack.force_route("cublas").__enter__()
        thread = threading.Thread(target=case.run)
        thread.start()
        thread.join()
    case.run()
    assert vendor.taken() == ["tensor"]


@pytest.mark.parametrize(
    ("setting", "shown"),
    [("", "vendor_tensor"), ("sennit", "128x128\n"), ("cublas", "SENNIT_FP8_ROUTE: expected one of")],
)
def test_the_setting_chooses_the_route(setting, shown):
    shape = ["--recipe=tensor", "--n=4096", "--k=4096", "--m=4096", "--target=sm_89", "--sm-count=128"]
    command = [sys.executable, "-m", "sennit", "explain", "fp8.scaled_mm", *shape]
    ran = subprocess.run(
        command, env=os.environ | {"SENNIT_FP8_ROUTE": setting}, capture_output=True, text=True
    )
    assert shown in ran.stdout + ran.stderr
    assert ("vendor_" in ran.stdout) == (setting == "")
