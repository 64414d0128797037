"""DeepGEMM's call: its names, its order and its three layouts of scales."""

import pytest
import torch

from sennit import fp8
from sennit.compat.deep_gemm import mega_mhc

from . import reference
from .cases import DISTINCT_NUMBERS, Result, each_form, make_case
from .checks import assert_accurate, assert_same_bits, assert_untouched, differs
from .gpu import capture, launches_of

PADDING = 0x5A5A5A5A


def arguments_for(case):
    """In DeepGEMM's order, with poisoned outputs."""
    numbers = reference.Numbers(**case.numbers)
    mix = case.post_mix[..., None]
    shifted = case.pre_mix is not None
    out = Result(case.residual, mix, mix, case.comb_mix, case.x).blank()
    return {
        "x": case.x,
        "residual": case.residual,
        "shifted_prev_mix": case.pre_mix[..., None] if shifted else None,
        "post_mix": mix,
        "comb_res_mix": case.comb_mix,
        "fn": case.fn,
        "mix_scales": case.scale,
        "mix_bases": case.base,
        "hc_mult": 4,
        "hc_norm_eps": numbers.rms_eps,
        "hc_pre_eps": numbers.pre_eps,
        "hc_post_scale": numbers.post_scale,
        "sinkhorn_eps": numbers.sinkhorn_eps,
        "num_sinkhorn_iters": numbers.sinkhorn_iters,
        "rmsnorm_weight": case.norm_weight,
        "rmsnorm_eps": numbers.norm_eps,
        "rmsnorm_scale": numbers.norm_scale,
        "new_residual": out.residual,
        "new_prev_mix": out.pre_mix if shifted else None,
        "new_post_mix": out.post_mix,
        "new_comb_res_mix": out.comb_mix,
        "y_bf16": out.y,
    }


def outputs_of(arguments):
    pre_mix = arguments["new_prev_mix"]
    return Result(
        arguments["new_residual"],
        None if pre_mix is None else pre_mix[..., 0],
        arguments["new_post_mix"][..., 0],
        arguments["new_comb_res_mix"],
        arguments["y_bf16"],
    )


def padded(case, *shape):
    return torch.full(shape, PADDING, dtype=torch.int32, device=case.x.device)


def moe_outputs(case, block_m):
    """The FP8 arguments for a routed and a shared expert, and the latter's whole buffer."""
    tokens, hidden = case.x.shape
    buffer = padded(case, hidden // 128, reference.shared_row(-(-tokens // block_m) * block_m, block_m) + 4).T
    return buffer, {
        "y_fp8": Result(y_fp8=torch.empty_like(case.x, dtype=fp8.e4m3(case.x.device))).poison().y_fp8,
        "y_routed_sf": padded(case, tokens, hidden // 128),
        "y_shared_sf": buffer[:tokens],
        "shared_sf_block_m": block_m,
    }


def assert_bytes_and_get_scales(y_fp8, y):
    values, scales = reference.cast_to_fp8(y, "1x32", fp8.e4m3(y.device), smallest_amax=1e-4)
    assert_same_bits(Result(y_fp8=y_fp8), Result(y_fp8=values))
    return reference.pack_scales(scales)


@each_form
@pytest.mark.parametrize("by", ["position", "keyword"])
@pytest.mark.parametrize(("tokens", "hidden"), [(0, 4096), (1, 7168), (19, 4096), (19, 1152)])
def test_each_number_reaches_its_place(device, tokens, hidden, by, shifted):
    case = make_case(device, tokens, hidden, shifted=shifted, magnitude=1e-3, numbers=DISTINCT_NUMBERS)
    arguments = arguments_for(case)
    assert (mega_mhc(*arguments.values()) if by == "position" else mega_mhc(**arguments)) is None
    expected = case.run()
    assert_accurate(case, expected)
    assert_same_bits(outputs_of(arguments), expected if shifted else expected._replace(pre_mix=None))


@each_form
@pytest.mark.parametrize("spare", [0, 60])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 4096), (65, 7168), (200, 5120), (7, 9216), (30, 1152)])
def test_gemm_scales(device, tokens, hidden, spare, shifted):
    case = make_case(device, tokens, hidden, shifted=shifted)
    arguments = arguments_for(case)
    buffer = padded(case, hidden // 128, -(-tokens // 4) * 4 + spare).T
    y_fp8 = torch.empty_like(case.x, dtype=fp8.e4m3(case.x.device))
    mega_mhc(*arguments.values(), y_fp8, buffer[:tokens])
    assert torch.equal(arguments["y_bf16"], case.run().y)
    assert torch.equal(buffer[:tokens], assert_bytes_and_get_scales(y_fp8, arguments["y_bf16"]))
    assert (buffer[tokens:] == PADDING).all()


@pytest.mark.parametrize("hidden", [1024, 384])
def test_small_values_get_deep_gemms_floor(device, hidden):
    case = make_case(device, 4, hidden, numbers={"norm_scale": 1e-6})
    arguments, y_fp8 = arguments_for(case), torch.empty_like(case.x, dtype=fp8.e4m3(device))
    scales = padded(case, hidden // 128, 4).T
    mega_mhc(*arguments.values(), y_fp8, scales)
    assert arguments["y_bf16"].abs().max() < 1e-4 / 4
    assert torch.equal(scales, assert_bytes_and_get_scales(y_fp8, arguments["y_bf16"]))


@pytest.mark.parametrize("block_m", [8, 32, 96, 128, 192, 256])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 4096), (65, 7168), (421, 1024), (131, 384)])
def test_routed_and_shared_scales(device, tokens, hidden, block_m):
    case = make_case(device, tokens, hidden, shifted=True)
    y = case.run().y
    for with_y in (True, False):
        arguments = arguments_for(case)
        buffer, moe = moe_outputs(case, block_m)
        mega_mhc(*list(arguments.values())[:-1], arguments["y_bf16"] if with_y else None, **moe)
        scales = assert_bytes_and_get_scales(moe["y_fp8"], y)
        assert torch.equal(moe["y_routed_sf"], scales)
        expected = padded(case, *buffer.shape)
        expected[[reference.shared_row(token, block_m) for token in range(tokens)]] = scales
        assert torch.equal(buffer, expected)


def test_the_reference_spreads_tokens_as_documented():
    rows = [reference.shared_row(token, 192) for token in (0, 1, 31, 32, 127, 128, 160, 191, 192, 193)]
    assert rows == [0, 4, 124, 1, 127, 128, 129, 253, 256, 260]


@pytest.mark.gpu
@each_form
def test_it_is_one_kernel_and_replays(shifted):
    case = make_case("cuda", 200, 7168, shifted=shifted)
    buffer, moe = moe_outputs(case, 96)
    arguments = arguments_for(case) | moe
    assert len(launches_of(lambda: mega_mhc(**arguments))) == 1
    graph, _ = capture(lambda: mega_mhc(**arguments))
    rows = [reference.shared_row(token, 96) for token in range(200)]
    for _ in range(5):
        case.redraw()
        graph.replay()
        expected = case.run()
        assert not differs(outputs_of(arguments), expected)
        assert torch.equal(buffer[rows], assert_bytes_and_get_scales(moe["y_fp8"], expected.y))


REFUSALS = {
    "hc_mult": lambda _: {"hc_mult": 3},
    "hc_norm_eps": lambda _: {"hc_norm_eps": -1.0},
    "hc_pre_eps": lambda _: {"hc_pre_eps": -1.0},
    "rmsnorm_eps": lambda _: {"rmsnorm_eps": -1.0},
    "num_sinkhorn_iters": lambda _: {"num_sinkhorn_iters": 0},
    "mix_scales": lambda given: {"mix_scales": given["mix_scales"][:2]},
    "comb_res_mix": lambda given: {"comb_res_mix": given["comb_res_mix"].double()},
    "new_prev_mix": lambda _: {"new_prev_mix": None},
    "shifted_prev_mix": lambda _: {"shifted_prev_mix": None},
    "new_residual": lambda given: {"new_residual": given["residual"][:, :1].expand_as(given["residual"])},
    "new_residual in place for autograd": lambda given: {
        "new_residual": given["residual"],
        "fn": given["fn"].clone().requires_grad_(),
    },
    "y_bf16": lambda _: dict.fromkeys(["y_bf16", "y_fp8", "y_routed_sf", "y_shared_sf"]),
    "y_fp8": lambda _: {"y_fp8": None},
    "y_gemm_sf": lambda given: {"y_gemm_sf": given["y_routed_sf"].clone()},
    "y_routed_sf": lambda given: {"y_routed_sf": given["y_routed_sf"].float()},
    "y_shared_sf": lambda _: {"y_shared_sf": None},
    "y_shared_sf with no room": lambda given: {"y_shared_sf": given["y_routed_sf"].T.contiguous().T},
    "y_shared_sf with short storage": lambda given: {
        "y_shared_sf": given["y_routed_sf"].new_empty_strided(given["y_routed_sf"].shape, (1, 128))
    },
    "shared_sf_block_m": lambda _: {"shared_sf_block_m": 0},
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_refusals_use_deep_gemms_names(device, fault):
    case = make_case(device, 9, 1024, shifted=True)
    buffer, moe = moe_outputs(case, 32)
    arguments = arguments_for(case) | moe
    with pytest.raises((ValueError, TypeError), match=f"^{fault.split()[0]}: "):
        mega_mhc(**arguments | REFUSALS[fault](arguments))
    assert_untouched(outputs_of(arguments)._replace(y_fp8=moe["y_fp8"]))
    assert (buffer == PADDING).all()
    assert (moe["y_routed_sf"] == PADDING).all()
