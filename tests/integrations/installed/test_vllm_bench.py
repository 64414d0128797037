"""vLLM takes the arguments of `sennit bench engine`, and builds its model."""

import contextlib
import dataclasses
import inspect
from unittest import mock

import pytest
import torch

from sennit.bench.engine import vllm as bench
from sennit.bench.engine.model import Model
from sennit.bench.engine.results import Setup

from . import vllm_on_cpu as engine

engine.start()

EXPERTS = 8


class Smaller(Model):
    def config(self):
        return super().config() | {"n_routed_experts": EXPERTS, "hidden_size": 1024}


@contextlib.contextmanager
def built(folder, experts):
    from vllm.model_executor import model_loader

    with mock.patch.dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER):
        arguments = bench.arguments(folder, Smaller(experts, layers=4), Setup("all"), [1, 16])
        config = engine.configure(arguments.pop("model"), **arguments)
        with engine.process_groups(config, folder / "rendezvous"):
            yield config, engine.load(config)[0]


def root_mean_square(tensor):
    return float(tensor.float().square().mean().sqrt())


@pytest.mark.parametrize("experts", ["mxfp4", "fp8"])
def test_the_random_model_keeps_its_activations_near_one_and_uses_every_expert(tmp_path, experts):
    with built(tmp_path, experts) as (config, model):
        assert config.compilation_config.cudagraph_capture_sizes == [1, 16]
        for name in ("attn.fused_wqa_wkv", "attn.wq_b", "attn.wo_b", "shared_experts.down_proj"):
            layer = engine.named(model, name)
            y = layer(torch.randn(8, layer.input_size).bfloat16())
            assert 0.7 < root_mean_square(y[0] if isinstance(y, tuple) else y) < 1.5, name

        ids = engine.moe_block(model).gate.tid2eid[:8]
        assert ids.unique().tolist() == list(range(EXPERTS))
        assert all(len(set(row)) == len(row) for row in ids.tolist())
        engine.moe_block(model).experts.routed_experts.quant_method.shared_expert = None
        routed = mock.Mock(
            x=torch.randn(8, 1024).bfloat16(), ids=ids.int(), shares=torch.full(ids.shape, 6**-0.5)
        )
        assert 0.4 < root_mean_square(engine.run_moe(config, model, routed)) < 1.5
        assert all(
            each.float().isfinite().all() for name, each in model.named_parameters() if "sink" not in name
        )


def test_the_engine_is_called_as_its_signatures_say(tmp_path, monkeypatch):
    import vllm

    monkeypatch.setattr("os.environ", {})
    with (
        mock.patch.object(vllm, "LLM", autospec=True) as llm,
        mock.patch("vllm.model_executor.model_loader.register_model_loader"),
    ):
        llm.return_value.generate.side_effect = lambda prompts, *_, **__: [
            mock.Mock(
                prompt_logprobs=[
                    None,
                    *({token: mock.Mock(logprob=-token)} for token in each["prompt_token_ids"][1:]),
                ]
            )
            for each in prompts
        ]
        accuracy = bench.Engine(tmp_path, Model("fp8", 3), Setup(), [1, 16]).warm_up()
    known = {each.name for each in dataclasses.fields(vllm.EngineArgs)}
    assert set(llm.call_args.kwargs) <= known | set(inspect.signature(vllm.LLM).parameters)
    assert accuracy.alone == accuracy.together
    assert len(accuracy.alone) == 24 * 8
