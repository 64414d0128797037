"""vLLM builds its own models, and loads them from disk, with `SENNIT_PLUGINS=all`."""

import contextlib
import dataclasses
import importlib
import logging
import re
import sys
from unittest import mock

import pytest
import torch

import sennit
from fp8.cases import activations, l2_error
from moe.cases import scores_of, seeded
from moe.checks import BOUND
from sennit import fp8
from sennit._runtime import native
from sennit.integrations import _support

from ..calls import Launches
from . import checkpoint
from . import vllm_on_cpu as engine
from .checkpoint import ATTENTION, BF16, CHECKPOINTS

engine.start()

EACH_MODEL = pytest.mark.parametrize("name", CHECKPOINTS)
V4_1 = "vllm.models.deepseek_v41.nvidia"
FAULT = "a wait ran out in an earlier Sennit kernel, whose outputs are not valid"


@pytest.fixture
def load(tmp_path):
    """Returns the configuration, the model, the kernels to compile and what Sennit logged."""
    from vllm.config import set_current_vllm_config

    records, handler, logger = [], logging.Handler(), logging.getLogger("vllm.sennit")
    handler.emit = records.append

    def load(name, **arguments):
        config = engine.configure(CHECKPOINTS[name].write(tmp_path), **arguments)
        stack.enter_context(engine.process_groups(config, tmp_path / "rendezvous"))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        loaded = engine.load(config)
        stack.enter_context(set_current_vllm_config(config))
        (report,) = (each.getMessage() for each in records if "layer" in each.getMessage())
        return config, *loaded, report

    with contextlib.ExitStack() as stack:
        yield load


def assert_dense_layers_are_right(model, name, seed=0):
    for layer_name in ("fused_wqa_wkv", "wq_b", "wo_b"):
        layer = engine.named(model, f"attn.{layer_name}")
        x = activations("cpu", 5, layer.input_size)
        with Launches() as launches:
            got = layer(x)
        assert launches.counts == {"sennit_fp8_linear": 1}
        got = got[0] if isinstance(got, tuple) else got
        assert got.dtype == torch.bfloat16
        assert l2_error(got, CHECKPOINTS[name].product(layer_name, x, seed)) < BF16


def assert_experts_are_right(config, model, name, seed=0):
    case = CHECKPOINTS[name].moe_case(seed=seed)
    with Launches() as launches:
        got = engine.run_moe(config, model, case)
    assert l2_error(got, case.values()) < BOUND
    return launches.counts


@EACH_MODEL
def test_the_layers_are_served_from_the_checkpoints_format(load, name):
    config, model, _, report = load(name)
    assert_experts_are_right(config, model, name)
    assert "Sennit serves 1 MoE layer (experts)." in report
    assert re.search(r"Sennit serves \d+ linear layers \(.*gate_up_proj, down_proj\)", report)
    if name == "GLM-5":
        assert re.search(r"leaves .*gate\) to vLLM, because they are not FP8 in blocks", report)
    else:
        assert "Sennit serves 1 router product (gate)." in report
        assert_dense_layers_are_right(model, name)


def test_without_scale_fmt_the_activations_scales_are_not_rounded(load):
    plain = dataclasses.replace(CHECKPOINTS["V4 base"], scale_fmt=None)
    with mock.patch.dict(CHECKPOINTS, plain=plain):
        config, model, *_ = load("plain")
        assert_dense_layers_are_right(model, "plain")
        assert_experts_are_right(config, model, "plain")
    assert run_layers(config, model, 6)[0][1].dtype == torch.float32


@EACH_MODEL
def test_the_shared_expert_rides_along(load, name):
    config, model, *_ = load(name)
    with mock.patch.object(engine.moe_block(model).shared_experts, "forward", side_effect=AssertionError):
        assert_experts_are_right(config, model, name)


@pytest.mark.parametrize("name", ["V4", "V4 base"])
def test_the_grouped_output_projection_takes_vllms_own_cast(load, name):
    """That cast is fused with RoPE. It lays the groups apart, with the scales by columns."""
    from vllm.models.deepseek_v4.nvidia.ops import o_proj

    _, model, *_ = load(name)
    (rank, width), groups = ATTENTION["wo_a"]["wo_a"], checkpoint.GROUPS
    x = activations("cpu", 5 * groups, width).unflatten(0, (groups, 5))
    q, scale = (torch.stack(each) for each in zip(*(fp8.quantize(rows) for rows in x), strict=True))
    cast = q.transpose(0, 1), scale.mT.contiguous().permute(2, 0, 1)
    attention = engine.named(model, ".attn")
    sizes = dict.fromkeys(["heads_per_group", "nope_dim", "rope_dim"])
    with mock.patch.object(o_proj, "fused_inv_rope_fp8_quant", return_value=cast), Launches() as launches:
        got = o_proj.deep_gemm_fp8_o_proj(
            *(x, None, None, attention.wo_a, lambda z: z),
            **sizes,
            n_groups=groups,
            o_lora_rank=rank // groups,
            einsum_recipe=attention._einsum_recipe,
            tma_aligned_scales=attention._tma_aligned_scales,
        )
    assert sum(launches.counts.values()) == 1
    products = [CHECKPOINTS[name].product("wo_a", rows, scale_format="f32") for rows in x]
    expected = torch.cat([each.chunk(groups, 1)[group] for group, each in enumerate(products)], 1)
    assert l2_error(got, expected) < BF16


def test_v41s_scales_return_to_their_blocks_unless_rows_differ(load):
    layer = engine.named(load("V4.1")[1], "attn.wo_b")
    rows, columns = layer.weight.shape
    assert layer.weight_scale.shape == (rows // 32, columns // 32)
    x = activations("cpu", 5, columns)
    before = layer(x)

    scale = layer.weight_scale.view(torch.uint8).repeat_interleave(32, 0)
    scale[33] += 1
    layer.weight_scale = torch.nn.Parameter(scale, requires_grad=False)
    layer.quant_method.process_weights_after_loading(layer)
    before[:, 33] *= 2
    assert l2_error(layer(x), before.double()) < BF16


@pytest.mark.parametrize("ranks", [1, 8])
def test_v41s_weights_are_not_widened_on_any_number_of_ranks(load, ranks):
    from vllm.models.deepseek_v4.common import grouped_wo_a
    from vllm.models.deepseek_v41.nvidia.ops.o_proj import dsv41_o_proj

    with mock.patch(f"{V4_1}.quantization.get_tensor_model_parallel_world_size", return_value=ranks):
        _, model, _, report = load("V4.1")
    assert re.search(r"serves 7 linear layers \(fused_wqa_wkv, wq_b, wo_a, wo_b,", report)
    assert_dense_layers_are_right(model, "V4.1")

    attention, groups = engine.named(model, ".attn"), checkpoint.GROUPS
    x = activations("cpu", 5 * groups, ATTENTION["wo_a"]["wo_a"][1]).unflatten(0, (groups, 5))
    without_rope = mock.patch.object(
        grouped_wo_a, "fused_inv_rope_fp8_quant", autospec=True, return_value=(x.transpose(0, 1), None)
    )
    with without_rope, Launches() as launches:
        got = dsv41_o_proj(attention, torch.empty(5, checkpoint.HEADS, checkpoint.HEAD), None, lambda z: z)
    assert sum(launches.counts.values()) == 1
    products = [CHECKPOINTS["V4.1"].product("wo_a", rows) for rows in x]
    expected = torch.cat([each.chunk(groups, 1)[group] for group, each in enumerate(products)], 1)
    assert l2_error(got, expected) < BF16


def test_v41s_weights_are_still_widened_on_another_card(load):
    with (
        mock.patch(f"{V4_1}.quantization.get_tensor_model_parallel_world_size", return_value=8),
        mock.patch.object(_support, "card_obstacle", return_value="it is an A100"),
        mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"),
    ):
        kernel = engine.named(load("V4.1")[1], "attn.wo_b").quant_method.kernel
    assert type(kernel).__name__ == "DecodeGemvMxfp8LinearKernel"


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


@pytest.mark.parametrize("name", ["V4", "V4 base", "V4.1"])
def test_reloaded_weights_land_where_a_graph_reads_them(load, name):
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    config, model, *_ = load(name)
    places = {key: (each.data_ptr(), each.stride()) for key, each in model.named_parameters()}
    initialize_layerwise_reload(model)
    model.load_weights(CHECKPOINTS[name].tensors(seed=7).items())
    finalize_layerwise_reload(model, config.model_config)
    assert places == {key: (each.data_ptr(), each.stride()) for key, each in model.named_parameters()}
    assert_dense_layers_are_right(model, name, seed=7)
    assert_experts_are_right(config, model, name, seed=7)


@pytest.mark.parametrize("name", ["V4", "V4 base"])
def test_experts_that_the_load_balancer_swaps_are_followed(load, name):
    config, model, *_ = load(name)
    for each in engine.moe_block(model).experts.get_expert_weights():
        each.view(torch.uint8).copy_(each.view(torch.uint8).flip(0))
    case = CHECKPOINTS[name].moe_case()
    swapped = case.replace(ids=torch.where(case.ids < 0, -1, checkpoint.EXPERTS - 1 - case.ids))
    assert l2_error(engine.run_moe(config, model, swapped), case.values()) < BOUND


@pytest.mark.compile
@pytest.mark.parametrize("name", ["V4", "V4.1"])
def test_a_dense_layer_compiles_once_for_any_batch(load, name):
    layer = engine.named(load(name)[1], "attn.wo_b")
    compiled = torch.compile(lambda x: layer(x), fullgraph=True)
    first, second = (activations("cpu", tokens, layer.input_size) for tokens in (5, 9))
    torch._dynamo.mark_dynamic(first, 0)
    assert torch.equal(compiled(first), layer(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(second), layer(second))


def test_batch_invariance_is_passed_on(load, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config, model, *_ = load("V4 base")
    with (
        mock.patch.object(fp8, "linear", wraps=fp8.linear) as linear,
        mock.patch.object(sennit.moe, "experts", wraps=sennit.moe.experts) as experts,
    ):
        assert_dense_layers_are_right(model, "V4 base")
        assert_experts_are_right(config, model, "V4 base")
    assert {call.kwargs["batch_invariant"] for call in linear.mock_calls + experts.mock_calls} == {True}


@EACH_MODEL
def test_no_replaced_mhc_kernel_is_compiled(load, name):
    def for_mhc(kernels):
        return [each for each in kernels if ".kernels.mhc." in type(each).__module__]

    config, _, kernels, _ = load(name)
    assert kernels
    assert not for_mhc(kernels)
    config.compilation_config.static_forward_context.clear()
    with mock.patch("sennit.integrations.vllm._loading._replaced_kernels", return_value=[]):
        assert for_mhc(engine.load(config)[1])


@pytest.fixture
def unloaded():
    """vLLM's own back ends need a GPU to prepare their weights."""
    with mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
        yield


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        ({"moe_backend": "triton"}, "1 MoE layer .* because --moe-backend is triton"),
        ({"linear_backend": "triton"}, "6 linear layers .* a setting asks for Triton"),
        ({"enable_lora": True}, "1 MoE layer .* because LoRA adapts them"),
    ],
)
def test_a_users_own_choice_wins_and_the_log_says_so(load, arguments, left):
    _, model, _, report = load("V4 base", **arguments)
    assert re.search(f"Sennit leaves {left}", report)
    assert engine.moe_block(model).experts.shared_experts is not None


@pytest.mark.usefixtures("unloaded")
def test_a_request_for_bf16_activations_wins(load):
    report = load("V4", quantization_config={"moe": {"activation": None}})[3]
    assert "(experts) to vLLM, because --quantization-config chooses" in report


@pytest.mark.usefixtures("unloaded")
def test_weights_that_other_engines_copy_keep_vllms_layouts(load):
    if "model_share_config" not in dir(importlib.import_module("vllm.config").VllmConfig):
        pytest.skip("this release shares no weights")
    with mock.patch("vllm.v1.worker.gpu_worker.ModelShareEngine"):
        report = load("V4 base", model_share_config={"token": "test"})[3]
    assert report.count("because --model-share-config exports") == 2


def test_deep_gemm_compiles_nothing_for_the_output_projection(load):
    from vllm.model_executor.warmup import deep_gemm_warmup

    assert deep_gemm_warmup._fp8_einsum_warmup_data(engine.named(load("V4")[1], ".attn")) is None


def test_without_sennits_dense_layers_the_shared_expert_runs_beside_the_others(load):
    from sennit.integrations.vllm import _moe_layers

    with mock.patch.object(_moe_layers, "_can_ride", return_value=False):
        config, model, *_ = load("V4 base")
    case = CHECKPOINTS["V4 base"].moe_case()
    routed = case.replace(shared=None)
    beside = engine.run_moe(config, model, case) - engine.moe_block(model).shared_experts(case.x)
    assert l2_error(beside, routed.values()) < 2 * BOUND  # vLLM rounds both, and then their sum


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize("obstacle", ["card", "model", "glm"])
def test_elsewhere_every_layer_stays_vllms(load, obstacle):
    runtime = "vllm.models.glm5next.nvidia.specialized_decode.runtime"
    change, reason = {
        "card": (mock.patch.object(_support, "card_obstacle", return_value="it is an A100"), "it is an A100"),
        "model": (mock.patch.object(_support, "MODEL_TYPES", ()), "the model is a glm5_next_text, and not"),
        "glm": (mock.patch(f"{runtime}.specialized_decode_config"), "its specialised GLM-5 decode is on"),
    }[obstacle]
    import vllm.models.glm5next  # noqa: F401 (which keeps its own function)

    with change:
        _, model, _, report = load("GLM-5")
    assert "Sennit serves" not in report
    assert report.count(f"because {reason}") == 2
    assert not any("sennit" in type(getattr(each, "quant_method", 0)).__module__ for each in model.modules())


@pytest.fixture
def fault():
    with mock.patch.object(sennit, "check", side_effect=RuntimeError(FAULT)) as check:
        yield check


def test_a_fault_is_raised_after_the_step_has_ended_and_before_its_tokens_leave(fault):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    output = mock.MagicMock()
    output._has_fault = None
    with pytest.raises(RuntimeError, match="a wait ran out"):
        AsyncOutput.get_output(output)
    output.copy_event.synchronize.assert_called_once()


@pytest.mark.parametrize("step", ["execute_model", "execute_dummy_batch", "sample_tokens"])
@pytest.mark.parametrize(("ranks", "error"), [(1, RuntimeError), (2, SystemExit)])
def test_a_fault_on_any_rank_stops_its_next_step(fault, step, ranks, error):
    from vllm.v1.worker.gpu_worker import Worker

    worker = mock.MagicMock()
    worker.parallel_config.world_size = ranks
    with pytest.raises(error):
        getattr(Worker, step)(worker)
    assert not worker.model_runner.mock_calls


@pytest.mark.parametrize(("message", "error"), [(FAULT, SystemExit), ("out of memory", RuntimeError)])
def test_a_fault_that_an_op_raises_within_a_step_stops_the_worker_too(message, error):
    from vllm.v1.worker.gpu_worker import Worker

    assert FAULT.encode() in native.library_path("sennit").read_bytes()
    worker = mock.MagicMock()
    worker.parallel_config.world_size = 2
    worker.model_runner.sample_tokens.side_effect = RuntimeError(message)
    with pytest.raises(error):
        Worker.sample_tokens(worker, None)
