"""Whole layers of vLLM's models: the boundary, the router, and what passes between Sennit's parts."""

import sys
from unittest import mock

import pytest
import torch

import sennit
from fp8.cases import activations
from moe.cases import scores_of, seeded
from sennit import fp8

from ..calls import Launches
from . import checkpoint, vllm_fixtures
from . import vllm_on_cpu as engine
from .checkpoint import CHECKPOINTS

engine.start()

load, unloaded = vllm_fixtures.load, vllm_fixtures.unloaded
V4_1 = "vllm.models.deepseek_v41.nvidia"


@pytest.mark.parametrize("tokens", [1, 48, 49])
def test_v41s_boundary_is_one_launch_on_one_stream_at_any_batch(load, tokens):
    own_kernels = sys.modules[f"{V4_1}.specialized_decode.ampere.mhc"]
    own_kernels.reset_mock()
    _, model, _, report = load("V4.1")
    assert "Sennit serves V4.1's mHC boundary at every batch size" in report
    layer, streams = engine.named(model, "layers.0"), 4
    assert layer.mhc_stream is None
    for name, parameter in layer.named_parameters():
        if name.startswith("hc_"):
            parameter.data.normal_(std=0.01)
    x = activations("cpu", tokens, checkpoint.HIDDEN)
    pre, post, comb = (torch.rand(tokens, streams, *rest) for rest in ((), (1,), (streams,)))
    with (
        mock.patch.object(layer.attn, "forward", lambda _, x, __: x),
        mock.patch.object(layer.ffn, "forward", lambda x, *_: x),
        Launches() as launches,
    ):
        layer(x, torch.arange(tokens), None, pre, post, comb, torch.stack([x] * streams, 1))
    assert list(launches.counts.values()) == [2]  # before attention, and before the experts
    assert not own_kernels.mock_calls  # which would have compiled them


def test_v41s_boundary_stays_vllms_where_that_fuses_the_all_reduce():
    from vllm.models.deepseek_v41.nvidia.ops import mhc

    from sennit.integrations.vllm import _loading

    config = mock.MagicMock(**{"model_config.hf_config.model_type": "deepseek_v41"})
    with mock.patch.multiple(mhc, supports_mhc_all_reduce=lambda _: True, SM90_MHC_MAX_TOKENS=48):
        _loading._take_small_batches(config)
        assert mhc.SM90_MHC_MAX_TOKENS == 48
        assert "which fuses the all-reduce" in _loading._boundary_note(config)


def run_layers(config, model, tokens):
    """One layer twice, with the first product for attention. Returns its inputs, and the last results."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.kernels.mhc.tilelang import mhc_post_tilelang

    layer, case = engine.named(model, "layers.0"), CHECKPOINTS["V4"].moe_case(tokens)
    torch.manual_seed(0)
    for name, parameter in layer.named_parameters():
        if name.startswith(("hc_", "ffn.gate.weight")) or name.endswith("norm.weight"):
            parameter.data.normal_(std=0.1)

    def attention(_positions, x, _scaling):
        return layer.attn.fused_wqa_wkv(x)[0].repeat(1, checkpoint.HIDDEN)[:, : checkpoint.HIDDEN]

    def route(_x, logits, *_, **__):
        return logits[:, : checkpoint.TOP_K].sigmoid(), case.ids

    x, residual = case.x, torch.stack([case.x] * 4, 1)
    post, comb, positions = torch.rand(tokens, 4, 1), torch.rand(tokens, 4, 4), torch.arange(tokens)
    with (
        mock.patch.object(layer.attn, "forward", attention),
        mock.patch.object(layer.ffn.experts.router, "_compute_routing", route),
        mock.patch.object(fp8, "linear", wraps=fp8.linear) as linear,
        set_forward_context(None, config, num_tokens=tokens),
        torch.inference_mode(),
        Launches() as launches,
    ):
        for _ in range(2):
            x, updated, post, comb = layer(x, positions, positions, post, comb, residual, reuse_residual=True)
            assert (updated is residual) == (tokens > 32)
            residual = updated
        return linear.call_args.args[0], x, mhc_post_tilelang(x, residual, post, comb), launches.counts


@pytest.mark.parametrize("name", ["V4", "V4 base"])
def test_the_seams_spare_the_cast_and_the_sum_and_change_no_bit(load, name):
    config, model, *_ = load(name)
    cast, terms, fused, launches = run_layers(config, model, 6)
    assert (cast[0].dtype, cast[1].dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)
    assert isinstance(terms, sennit.moe.Terms)
    assert launches["sennit_moe_logits"] == 2

    layer = engine.named(model, "layers.0")
    del layer.ffn.forward, layer.hc_attn_fn._sennit_cast
    y, summed, plain, _ = run_layers(config, model, 6)
    assert (y.dtype, summed.dtype) == (torch.bfloat16, torch.bfloat16)
    assert plain.isfinite().all()
    assert torch.equal(fused, plain)


def test_a_large_batch_gets_the_experts_own_sum_and_vllms_router(load):
    config, model, *_ = load("V4")
    with mock.patch.object(torch, "mm", lambda x, weight, out_dtype: x.float() @ weight.float()):
        cast, summed, _, launches = run_layers(config, model, 200)
    assert isinstance(cast, tuple)
    assert isinstance(summed, torch.Tensor)
    assert "sennit_moe_logits" not in launches


@pytest.fixture
def without_tables():
    """V4's first layers would route by table."""
    with mock.patch.dict(CHECKPOINTS["V4"].base, num_hash_layers=0):
        yield


def select_experts(config, model, padding=None, ids_type=None, experts=256):
    """With V4-Flash's sizes, for which vLLM has `dsv4_topk`. Returns the logits, the bias and the results."""
    from vllm.forward_context import get_forward_context, set_forward_context

    router = engine.moe_block(model).experts.router
    logits, bias = torch.randn(6, experts, generator=seeded(0)).split([5, 1])
    router.top_k, router.e_score_correction_bias.data = 6, bias[0]
    with set_forward_context(None, config, num_tokens=5):
        get_forward_context().is_padding = padding
        return logits, bias, *router.select_experts(logits, logits, ids_type, input_ids=torch.arange(5))


@pytest.mark.usefixtures("without_tables")
@pytest.mark.parametrize("name", ["V4", "V4 base", "V4.1"])
def test_the_top_k_is_served_and_skips_padding(load, name, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    config, model, *_ = load(name)
    for padding, ids_type, live in ((None, None, 5), (torch.arange(8) >= 3, torch.int64, 3)):
        with Launches() as launches:
            logits, bias, shares, ids = select_experts(config, model, padding, ids_type)
        assert launches.counts == {"sennit_moe_route": 1}
        scores = scores_of(logits, "sqrtsoftplus")
        best = (scores + bias).topk(6).indices
        chosen = scores.gather(1, best)
        best[live:], wanted = -1, 1.5 * chosen / chosen.sum(1, keepdim=True)
        wanted[live:] = 0
        assert ids.dtype == (ids_type or torch.int32)
        assert torch.equal(ids, best)
        torch.testing.assert_close(shares, wanted.float(), rtol=3e-6, atol=0)


@pytest.mark.usefixtures("unloaded", "without_tables")
@pytest.mark.parametrize("reason", ["vllm's experts", "bias_vl", "_hash_indices_table", "size"])
def test_any_other_top_k_stays_vllms(load, reason):
    from sennit.integrations.vllm import _seams

    with mock.patch.object(_seams, "join"):
        config, model, *_ = load("V4 base", moe_backend="triton" if reason == "vllm's experts" else "auto")
    router = engine.moe_block(model).experts.router
    if hasattr(router, reason):
        setattr(router, reason, torch.zeros(256))
    _seams.join({"moe"}, config, model)
    with mock.patch(
        f"{type(router).__module__}.fused_topk_bias", return_value=(torch.ones(5, 6),) * 2
    ) as own:
        select_experts(config, model, experts=128 if reason == "size" else 256)
    own.assert_called_once()


def test_v41s_first_product_gets_the_boundarys_cast(load):
    from sennit.integrations import _handover

    layer = engine.named(load("V4.1")[1], "layers.0")
    assert _handover.cast_for(layer.hc_attn_fn) == {"quant": "1x32", "scale_format": "ue8m0"}
    assert not _handover.cast_for(layer.hc_ffn_fn)
