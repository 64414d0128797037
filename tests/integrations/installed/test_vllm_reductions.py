"""vLLM's layers on two ranks, with each all-reduce left to the boundary that follows it."""

import contextlib
from unittest import mock

import pytest
import torch

from fp8.cases import activations
from sennit import fp8

from .. import trials
from . import vllm_on_cpu as engine
from .checkpoint import CHECKPOINTS, HIDDEN, TOP_K

PAIRS = "all-reduce and boundary pair"


@contextlib.contextmanager
def loaded(rank, folder, **arguments):
    """Attention keeps its first product and its last, which has the all-reduce."""
    engine.start()
    from vllm.models.deepseek_v4 import attention as v4
    from vllm.models.deepseek_v41 import attention as v4_1

    def attention(self, _positions, x, _scaling):
        return self.wo_b(self.fused_wqa_wkv(x)[0][:, : self.wo_b.input_size_per_partition])

    def glm_attention(self, hidden_states, positions):
        return self.o_proj(hidden_states[:, : self.o_proj.input_size_per_partition])[0]

    from vllm.models.glm5next.common import kda

    with (
        mock.patch.object(v4.DeepseekV4Attention, "forward", attention),
        mock.patch.object(v4_1.DeepseekV4Attention, "forward", attention),
        mock.patch.object(kda.Glm5NextLinearAttention, "forward", glm_attention),
        engine.on_rank(rank, folder, tensor_parallel_size=2, **arguments) as (config, model, report),
    ):
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if ".hc_" in name or name.endswith(("gate.weight", "norm.weight")):
                parameter.data.normal_(std=0.1)
        yield config, model, report


def fused_calls(config, tokens, run):
    """Sennit's collectives in `run`, once it has given the bits that it gives with vLLM's."""
    from vllm.distributed import get_tp_group
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, config, num_tokens=tokens), torch.inference_mode():
        with trials.counted() as counts:
            fused = run()
        with mock.patch.object(get_tp_group().sennit_verdict.collectives, "limits", {}):
            torch.testing.assert_close(fused, run(), rtol=0, atol=0)
    return dict(counts)


def whole_v4(rank, folder, arguments):
    """The model's own loop, over its layer twice."""
    with loaded(rank, folder, **arguments) as (config, outer, report):
        from vllm.distributed import get_pp_group

        model, layer = outer.model, outer.model.layers[0]
        model.layers, model.end_layer, model.norm = torch.nn.ModuleList([layer] * 2), 2, torch.nn.Identity()
        layer.ffn.gate.forward = lambda x: (x.float() @ layer.ffn.gate.weight.float().T, None)
        layer.ffn.experts.router._compute_routing = lambda _, logits, *__, **___: tuple(logits.topk(TOP_K))

        def calls(tokens, read=lambda result: result):
            x, positions = activations("cpu", tokens, HIDDEN), torch.arange(tokens)
            return fused_calls(config, tokens, lambda: read(model(positions, positions, None, x)))

        with mock.patch.object(fp8, "linear", wraps=fp8.linear) as linear:
            found = {"decode": calls(6)}
        assert isinstance(linear.call_args_list[2].args[0], tuple)  # the FP8 pair from a fused boundary
        found |= {"in place": calls(40), "large": calls(257)}
        with mock.patch.object(model, "aux_hidden_state_layers", (1, 2)):
            found["aux"] = calls(6)
        with mock.patch.object(type(get_pp_group()), "is_last_rank", False):
            found["stage"] = calls(6, lambda result: result.tensors)
        assert layer.attn.wo_b.reduce_results
        assert not layer.ffn.experts.moe_config.skip_final_all_reduce
        return found, report


@pytest.mark.parametrize("arguments", [{}, {"enable_expert_parallel": True}], ids=["by width", "by experts"])
def test_v4s_seams_change_no_bit_and_whatever_else_reads_a_layer_gets_the_sum(
    on_two_ranks, tmp_path, arguments
):
    for found, report in on_two_ranks(whole_v4, CHECKPOINTS["V4"].write(tmp_path), arguments):
        assert f"Sennit serves 2 {PAIRS}s (attn, ffn)." in report
        assert found["decode"] == found["in place"] == found["stage"] == {"post_pre": 3, "all_reduce": 1}
        assert found["aux"] == {"post_pre": 2, "all_reduce": 2}
        assert found["large"] == {}


def one_layer(rank, folder, name):
    with loaded(rank, folder) as (config, model, report):
        layer, x, positions = engine.named(model, "layers.0"), activations("cpu", 6, HIDDEN), torch.arange(6)
        pre, post, comb = (torch.rand(6, 4, *rest) for rest in ((), (1,), (4,)))
        residual = torch.stack([x] * 4, 1)
        if name == "GLM-5":
            projection = layer.self_attn.o_proj  # which the checkpoint lacks
            projection.weight.data.copy_((1 + rank) * torch.randn(projection.weight.shape))
            projection.weight_scale_inv.data.fill_(0.1)
            layer.mlp.forward, layer.num_hidden_layers = lambda x, **_: x, 2
            return fused_calls(config, 6, lambda: layer(positions, x, residual, post, comb)), report
        layer.ffn.forward = lambda x, *_: x
        return fused_calls(config, 6, lambda: layer(x, positions, None, pre, post, comb, residual)), report


@pytest.mark.parametrize("name", ["V4.1", "GLM-5"])
def test_the_other_models_fuse_attentions_all_reduce(on_two_ranks, tmp_path, name):
    for counts, report in on_two_ranks(one_layer, CHECKPOINTS[name].write(tmp_path), name):
        assert counts == {"post_pre": 1}
        assert f"Sennit serves 1 {PAIRS} (" in report


def obstacles(rank, folder):
    with loaded(rank, folder) as (config, model, _):
        from sennit.integrations._partial import Partial
        from sennit.integrations.vllm import _comm, _reductions

        layer, ours = engine.named(model, "layers.0"), _comm.tensor_parallel()
        with pytest.raises(TypeError, match="Partial"):
            torch.ones(1) + Partial(torch.ones(1), ours)

        def found(patch, parts=("mhc", "comm")):
            vars(layer.attn).pop("forward", None), vars(layer.ffn).pop("forward", None)
            with patch:
                reasons = [each.obstacle for each in _reductions.join(parts, config, model, ours)]
            assert ["forward" not in vars(each) for each in (layer.attn, layer.ffn)] == list(
                map(bool, reasons)
            )
            return reasons

        return [
            found(contextlib.nullcontext(), ["comm"]),
            found(mock.patch.object(config, "lora_config", mock.Mock())),
            found(mock.patch.object(layer, "use_sequence_parallel", True)),
            found(mock.patch.object(config.offload_config.prefetch, "offload_group_size", 2)),
            found(mock.patch.object(layer.ffn.experts.moe_config, "skip_final_all_reduce", True)),
        ]


def test_a_sublayer_keeps_its_all_reduce_where_a_partial_sum_could_go_astray(on_two_ranks, tmp_path):
    for found in on_two_ranks(obstacles, CHECKPOINTS["V4"].write(tmp_path)):
        assert found == [
            ["SENNIT_PLUGINS does not name mhc"] * 2,
            ["LoRA wraps their layers"] * 2,
            ["sequence parallelism has no all-reduce there"] * 2,
            [None, "the prefetching of weights reads a layer's result"],
            [None, "their experts do not end in an all-reduce"],
        ]
