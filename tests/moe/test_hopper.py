"""What Hopper's grouped product alone has: tiles of many widths, split tiles, and MXFP4's promotions."""

import pytest
import torch

from fp8.cases import assert_same_bits, l2_error
from fp8.groups import assert_groups_are_exact, exact_groups
from fp8.layers import dequantize
from mhc.gpu import capture, green_stream, launches_of, need_hopper_kernels
from sennit import fp8, moe, pack

from . import checks
from .cases import random_case, random_layers, seeded

pytestmark = pytest.mark.gpu

DECODE, NARROW, WIDE = "moe_sm90_decode", "moe_sm90_narrow", "moe_sm90_wide"
# Both ends of each width, and groups of several tiles.
COUNTS = [1, 8, 9, 16, 17, 32, 33, 48, 49, 64, 0, 65, 81, 112, 128, 129, 193, 300]


@pytest.fixture(autouse=True)
def _on_hopper():
    need_hopper_kernels()


@pytest.fixture(params=[DECODE, NARROW])
def _each_narrow_kernel(request):
    with pack.force("moe.experts", request.param):
        yield


on_each_narrow_kernel = pytest.mark.usefixtures("_each_narrow_kernel")


@pytest.mark.parametrize(
    ("kernel", "name"),
    [(DECODE, "mxfp4"), (NARROW, "mxfp4")]
    + [
        (kernel, name)
        for kernel in (DECODE, NARROW, WIDE)
        for name in ("128x128-fp32", "row-fp32", "32x32-e8m0")
    ],
)
def test_each_width_of_tile_gives_the_same_bits(kernel, name):
    ids = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS))
    case = random_case(name, len(ids), len(COUNTS), 672, 256, 1, swiglu_limit=3)
    case = case.replace(ids=ids[torch.randperm(len(ids), generator=seeded(0)), None])
    with pack.force("moe.experts", kernel):
        checks.assert_is_right(case, "cuda")
        whole = case.run("cuda", batch_invariant=True)
    assert_same_bits(case.tokens(slice(50)).run("cuda", batch_invariant=True), whole[:50])


@on_each_narrow_kernel
@pytest.mark.parametrize("name", ["128x128-e8m0", "32x32-e8m0"])
@pytest.mark.parametrize("tokens", [9, 32, 64, 128])
def test_the_blocks_of_a_slow_shared_expert_sit_out_waves(tokens, name):
    """The second wave is in turn absent, split, whole and one of several."""
    shared = random_layers(name, 1, 2048, 32)
    case = random_case("mxfp4", tokens, 320, 2048, 32, 6, shared=shared)
    checks.assert_is_right(case, "cuda")
    whole = case.run("cuda", batch_invariant=True)
    with torch.cuda.stream(green_stream(8)):
        assert_same_bits(case.run("cuda", batch_invariant=True), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "blocks", [((1, 128), (128, 128)), ((1, None), (1, None)), ((1, 32), (32, 32))], ids=str
)
def test_each_width_of_tile_in_grouped_mm(blocks, dtype):
    assert_groups_are_exact(exact_groups("cuda", COUNTS, 392, 656, *blocks, spare=130), dtype)
    assert pack.last_kernel() == "fp8_sm90_grouped"


@pytest.mark.parametrize(("groups", "kernel"), [(1024, "fp8_sm90_grouped"), (1025, "fp8_portable_grouped")])
def test_the_most_groups(groups, kernel):
    assert_groups_are_exact(
        exact_groups("cuda", [group % 3 for group in range(groups)], 8, 16, (1, None), (1, None), spare=1)
    )
    assert pack.last_kernel() == kernel


def test_groups_may_share_one_matrix():
    case = exact_groups("cuda", [40], 136, 144, (1, 128), (128, 128))
    shared = {name: getattr(case, name).expand(3, -1, -1) for name in ("b", "scale_b")}
    assert_groups_are_exact(case._replace(**shared, offsets=case.offsets.new_tensor([5, 30, 40])))


def test_a_stride_of_4_gib_goes_to_the_portable_kernel():
    case = exact_groups("cuda", [2], 8, 16, (1, None), (1, None))
    far = case.a.new_empty(2**32 + 16).as_strided((2, 16), (2**32, 1)).copy_(case.a)
    assert_groups_are_exact(case._replace(a=far))
    assert pack.last_kernel() == "fp8_portable_grouped"


@pytest.mark.parametrize(
    ("name", "experts", "tokens", "kernel"),
    [
        ("mxfp4", 2, 16, DECODE),
        ("mxfp4", 2, 17, NARROW),
        ("row-fp32", 256, 64, DECODE),
        ("row-fp32", 255, 64, NARROW),
        ("row-fp32", 300, 65, NARROW),
        ("row-fp32", 2, 2049, WIDE),
        ("mxfp4", 2, 2049, NARROW),
    ],
)
def test_the_rule_and_the_launches(name, experts, tokens, kernel):
    arguments = random_case(name, tokens, experts, 64, 32).arguments("cuda")
    launches = launches_of(lambda: moe.experts(**arguments))
    assert launches == ["moe_portable_sort", kernel, kernel, *["moe_portable_sum"] * (tokens > 64)]


@on_each_narrow_kernel
@pytest.mark.parametrize("name", ["mxfp4", "32x32-fp32"])
@pytest.mark.parametrize("tokens", [1, 9, 30])
def test_few_tiles_are_split_unless_batch_invariant(name, tokens):
    """Repeated ids give some experts too many rows to split."""
    shared = random_layers("128x128-e8m0", 1, 1696, 160)
    case = random_case(name, tokens, 2, 1696, 1440, dtype=torch.float32, shared=shared)
    checks.assert_is_right(case, "cuda")
    assert_same_bits(case.run("cuda"), case.run("cuda"))
    among_many = case.tokens(torch.arange(100) % tokens).run("cuda", batch_invariant=True)
    assert_same_bits(case.run("cuda", batch_invariant=True), among_many[:tokens])


@on_each_narrow_kernel
def test_a_rows_bits_do_not_depend_on_its_place_among_its_experts():
    """The sort lists them in any order. Here they make two tiles, of which one is short enough to split."""
    case = random_case("128x128-fp32", 72, 1, 4096, 256, 1)
    assert_same_bits(case.tokens(torch.arange(72).flip(0)).run("cuda").flip(0), case.run("cuda"))


@on_each_narrow_kernel
@pytest.mark.parametrize("between_weights", [0, 40])
@pytest.mark.parametrize("within_a_step", [0, 11, 12])
def test_each_promotion_changes_no_value(within_a_step, between_weights):
    """Offsets up to 11 go into the values. One box of the third step differs from the others."""
    exponents = torch.randint(within_a_step + 1, (384, 11), generator=seeded(0))
    exponents += torch.randint(between_weights + 1, (384, 1), generator=seeded(1)) - 20
    exponents[130, 9] += 30
    checks.assert_down_comes_out_unchanged(exponents, "cuda", fp8.e4m3("cuda"))


@on_each_narrow_kernel
@pytest.mark.parametrize("least", [-125, 110])
def test_scales_at_the_ends_of_e8m0(least):
    exponents = least + torch.randint(4, (128, 4), generator=seeded(0))
    checks.assert_down_comes_out_unchanged(exponents, "cuda", fp8.e4m3("cuda"))


@on_each_narrow_kernel
def test_small_blocks_count_beside_large_ones_that_are_folded_with_them():
    """x is zero under the large ones."""
    case = random_case("mxfp4", 6, 2, 256, 64)
    is_large = torch.arange(256) // 32 % 3 == 0
    layers = case.layers._replace(gate_up=case.layers.gate_up.times(1 + (2**8 - 1) * is_large[::32]))
    checks.assert_is_right(case.replace(x=case.x * ~is_large, layers=layers), "cuda")


@on_each_narrow_kernel
def test_a_nan_scale_reaches_its_own_column_alone():
    case = random_case("mxfp4", 4, 1, 256, 256)
    expected = case.run("cuda")
    case.layers.down.scale.view(torch.uint8)[0, 77, 5] = 255
    got, others = case.run("cuda"), torch.arange(256) != 77
    assert got[:, 77].isnan().all()
    assert l2_error(got[:, others], expected[:, others].double()) <= checks.BOUND


@on_each_narrow_kernel
@pytest.mark.parametrize(("hidden", "width"), [(384, 128), (288, 160)])
def test_mxfp4_scales_as_a_c_caller_may_have_them(hidden, width):
    case = random_case("mxfp4", 20, 3, hidden, width)
    tensors = tuple(tensor.cuda() for weight in case.layers for tensor in weight[:2])
    assert_same_bits(case.run("cuda", weights=moe.Experts(tensors)), case.run("cuda"))


@on_each_narrow_kernel
@pytest.mark.parametrize("tokens", [5, 300])
def test_mxfp4_takes_a_pair_with_a_scale_for_each_32(tokens):
    case = random_case("mxfp4", tokens, hidden=416).with_few_bits()
    x = case.x * (2.0 ** -(torch.arange(416) // 32 % 3)).bfloat16()
    q, scale = fp8.quantize(x, (1, 32), scale_format="ue8m0")
    assert torch.equal(dequantize(q, scale, (1, 32)), x.double())
    assert l2_error(case.run("cuda", x=(q.cuda(), scale.cuda())), case.replace(x=x).values()) <= checks.BOUND


@pytest.mark.parametrize(("kernel", "name"), [(DECODE, "mxfp4"), (NARROW, "mxfp4"), (WIDE, "row-fp32")])
def test_a_block_delivers_more_results_than_it_can_note(kernel, name):
    case = random_case(name, 64, 4, 2048, 32, 8)
    with pack.force("moe.experts", kernel):
        expected, stream = case.run("cuda"), green_stream(8)
        with torch.cuda.stream(stream):
            assert_same_bits(case.run("cuda"), expected)
        checks.assert_is_right(case, "cuda")


@on_each_narrow_kernel
def test_weights_and_ids_that_the_last_kernel_wrote_are_read_fresh():
    """The products read them ahead of their own wait."""
    cases = [random_case("128x128-fp32", 8, 4, 1024, 256) for _ in range(2)]
    cases[1] = cases[1].replace(layers=random_layers("128x128-fp32", 4, 1024, 256, 7), ids=3 - cases[1].ids)
    expected = [case.run("cuda") for case in cases]
    live, *sources = (case.arguments("cuda") for case in (cases[0], *cases))

    def tensors(arguments):
        return *arguments["weights"]._tensors, arguments["ids"]

    def body():
        results = []
        for source in sources * 10:
            for tensor, values in zip(tensors(live), tensors(source), strict=True):
                torch.bitwise_or(values.view(torch.uint8), 0, out=tensor.view(torch.uint8))
            results.append(moe.experts(**live))
        return results

    graph, results = capture(body)
    graph.replay()
    for turn, result in enumerate(results):
        assert_same_bits(result.cpu(), expected[turn % 2])


@on_each_narrow_kernel
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_chain_of_overlapping_launches_that_rewrites_the_ids(tokens):
    arguments = random_case("mxfp4", tokens, 16, 1024, 256, 4).arguments("cuda")
    logits = torch.randn(40, tokens, 32, device="cuda")

    def layer(own):
        moe.route(own, top_k=4, out=(arguments["ids"], arguments["shares"]))
        return moe.experts(**arguments)

    expected = [layer(own).cpu() for own in logits]
    graph, results = capture(lambda: [layer(own) for own in logits])
    graph.replay()
    assert_same_bits(torch.stack(results).cpu(), torch.stack(expected))
