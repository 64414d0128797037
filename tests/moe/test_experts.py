"""`moe.prepare` and `moe.experts`, on good input."""

import pytest
import torch

from fp8.cases import E4M3, WIDE_TYPES, assert_same_bits, l2_error, poisoned
from fp8.layers import X_BLOCKS, dequantize
from sennit import fp8, moe

from . import checks
from .cases import FORMATS, Layers, Weight, random_case, random_weight


@pytest.mark.parametrize("check", checks.OF_EXPERTS, ids=lambda check: check.__name__)
def test_on_each_device(device, check):
    check(device, E4M3)


@pytest.mark.parametrize("name", ["mxfp4", "128x128-fp32"])
def test_many_tokens_and_a_long_k(device, name):
    checks.assert_is_right(random_case(name, 1100, 2, 64, 32, swiglu_limit=10), device)
    checks.assert_is_right(random_case(name, 20, 4, 2304, 640, 6), device)


def test_ranks_that_split_the_experts_or_the_width_add_up_to_the_whole(device):
    case = random_case("mxfp4", 16, 4, 64, 256, dtype=torch.float32)
    whole = case.run(device).double()
    by_experts = (case.replace(layers=case.layers.part(slice(e, e + 2)), first_expert=e) for e in (0, 2))
    assert l2_error(sum(rank.run(device) for rank in by_experts), whole) <= 1e-6

    def half(rank):
        gate_up, down = case.layers
        rows = (tensor.unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2) for tensor in gate_up[:2])
        columns = (tensor.chunk(2, -1)[rank] for tensor in down[:2])
        return case.replace(layers=Layers(Weight(*rows, gate_up.format), Weight(*columns, down.format)))

    assert l2_error(half(0).run(device) + half(1).run(device), whole) <= checks.BOUND


@pytest.mark.parametrize("block", X_BLOCKS, ids=str)
def test_a_pair_in_any_block(device, block):
    case = random_case("32x32-fp32", 9)
    q, scale = fp8.quantize(case.x, block[0] and block, scale_format="ue8m0", dtype=E4M3)
    got = case.run(device, x=(q.to(device), scale.to(device)))
    assert got.dtype == torch.bfloat16
    assert l2_error(got, case.replace(x=dequantize(q, scale, block)).values(casts=False)) <= 4e-2


def test_leading_dimensions_strides_and_output_types(device):
    case = random_case("mxfp4", 6)
    arguments = case.arguments(device)
    expected = moe.experts(**arguments, out_dtype=torch.float32)
    turned = {name: arguments[name].T.contiguous().T.view(2, 3, -1) for name in ("x", "ids", "shares")}
    for dtype in WIDE_TYPES:
        assert_same_bits(
            moe.experts(**arguments | turned, out_dtype=dtype), expected.to(dtype).view(2, 3, -1)
        )
    out = poisoned((6, 321), torch.float32, device)[:, 1::2]
    assert moe.experts(**arguments, out=out) is out
    assert_same_bits(out, expected)
    assert_same_bits(case.tokens(5).run(device, out_dtype=torch.float32), expected[5].cpu())


def test_no_tokens(device):
    assert random_case("mxfp4", 4).tokens(slice(0)).run(device).shape == (0, 160)


@pytest.mark.parametrize("packed", [torch.uint8, torch.int8, torch.float4_e2m1fn_x2], ids=str)
def test_weights_as_checkpoints_hold_them(device, packed):
    case = random_case("mxfp4", 4)
    held = [
        t.to(device).view(dtype)
        for w in case.layers
        for t, dtype in zip(w, (packed, torch.uint8), strict=False)
    ]
    assert_same_bits(case.run(device, weights=moe.prepare(*held)), case.run(device))


def test_one_expert_needs_no_leading_dimension_and_may_be_a_parameter(device):
    case = random_case("128x128-fp32", 4, experts=1)
    held = [torch.nn.Parameter(tensor[0].to(device)) for weight in case.layers for tensor in weight[:2]]
    got = case.run(device, weights=moe.prepare(*held))
    assert not got.requires_grad
    assert_same_bits(got, case.run(device))


@pytest.mark.parametrize("name", FORMATS)
def test_prepare_changes_nothing_and_takes_little_more_memory(device, name):
    case = random_case(name, 4)
    given = [tensor.to(device).mT.contiguous().mT for weight in case.layers for tensor in weight[:2]]
    before = [tensor.clone() for tensor in given]
    weights = moe.prepare(*given)
    assert sum(t.untyped_storage().nbytes() for t in weights._tensors) <= 1.05 * sum(t.nbytes for t in given)
    for tensor, copy in zip(given, before, strict=True):
        assert_same_bits(tensor, copy)
    assert_same_bits(case.run(device, weights=weights), case.run(device))


def test_a_gate_and_an_up_that_were_cast_apart_join_as_the_manual_says(device):
    case, form = random_case("1x32-e8m0", 5, width=96), FORMATS["128x128-fp32"]
    halves = [random_weight((3, 96, 160), form, seed) for seed in (5, 6)]
    scales = [
        half.scale.repeat_interleave(128, 1)[:, :96].repeat_interleave(4, 2)[..., :5] for half in halves
    ]
    joined = Weight(
        torch.cat([half.data for half in halves], 1), torch.cat(scales, 1), form._replace(block=(1, 32))
    )
    assert torch.equal(joined.values(), torch.cat([half.values() for half in halves], 1))
    checks.assert_is_right(case.replace(layers=case.layers._replace(gate_up=joined)), device)


def test_a_gradient_is_refused():
    arguments = random_case("mxfp4", 4).arguments()
    arguments["shares"].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        moe.experts(**arguments).sum().backward()
