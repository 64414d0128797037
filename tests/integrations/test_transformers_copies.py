"""A patched model uses the weights and the parts of the module that is called."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from sennit.integrations.transformers import patch

from . import models
from .models import ACROSS_LAYERS, Launches, build, distance, joined, logits_and_gradients, run_and_count


def other_weights(model):
    generator = torch.Generator().manual_seed(2)
    return {
        name: (weight + 0.1 * torch.randn(weight.shape, generator=generator)).detach().requires_grad_()
        for name, weight in model.named_parameters()
    }


def replica(module):
    """As `nn.parallel.replicate` makes them, which needs GPUs."""
    return module._replicate_for_data_parallel()


def with_weights(module, weights, duplicate, prefix=""):
    twin = duplicate(module)
    twin._parameters = dict.fromkeys(name for name, each in module._parameters.items() if each is None)
    twin._modules = {
        name: None if child is None else with_weights(child, weights, duplicate, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    for name, _ in module.named_parameters(recurse=False):
        setattr(twin, name, weights[prefix + name])
    return twin


def call_a_replica(model, weights, *args, **kwargs):
    return with_weights(model, weights, replica)(*args, **kwargs)


def call_a_shallow_copy(model, weights, *args, **kwargs):
    return with_weights(model, weights, copy.copy)(*args, **kwargs)


def call_functionally(model, weights, *args, **kwargs):
    return torch.func.functional_call(model, weights, args, kwargs)


@pytest.mark.parametrize(
    ("family", "call"),
    [
        *((family, call_a_replica) for family in models.FAMILIES),
        ("deepseek_v4", call_a_shallow_copy),
        ("deepseek_v4", call_functionally),
    ],
)
def test_a_call_with_other_weights_uses_and_differentiates_those(family, call):
    model, ids = build(family), models.tokens()
    weights = other_weights(model)

    def run():
        with Launches() as launches:
            output = call(model, weights, ids, labels=ids, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(weights.values()), materialize_grads=True)
        return output.logits.detach(), joined(dict(enumerate(gradients))), launches.counts

    expected = run()
    patch(model)
    logits, gradients, counts = run()
    assert counts["post_pre"] == ACROSS_LAYERS["post_pre"]
    assert distance(logits, expected[0]) <= 1e-5
    assert distance(gradients, expected[1]) <= 1e-4


def test_forward_itself_is_the_copys():
    model, streams = build(), torch.randn(1, 3, 4, 64)
    head = model.model.hc_head
    weights = other_weights(head)
    expected = with_weights(head, weights, replica).forward(streams)
    patch(model)
    torch.testing.assert_close(with_weights(head, weights, replica).forward(streams), expected)


@pytest.mark.gpu
def test_pytorchs_own_replicas():
    model = build(device="cuda")
    expected = run_and_count(model)[0].logits
    patch(model)
    twin = nn.parallel.replicate(model, [0], detach=True)[0]
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros_like(weight)))
    with torch.no_grad():
        assert distance(twin(models.tokens("cuda"), use_cache=False).logits, expected) <= 1e-5


def test_a_saved_model_outlives_the_removal_of_its_originals_patch():
    model, file = build(), io.BytesIO()
    with_patch = patch(model)
    expected = run_and_count(model)[0].logits
    torch.save(model, file)
    with_patch.remove()
    file.seek(0)
    output, counts = run_and_count(torch.load(file, weights_only=False))
    assert counts == ACROSS_LAYERS
    assert torch.equal(output.logits, expected)


def perturbed(module):
    module = copy.deepcopy(module)
    module.load_state_dict(other_weights(module), strict=False)
    return module


@pytest.mark.filterwarnings("ignore:Sennit leaves")
@pytest.mark.parametrize(
    ("name", "replace"),
    [
        ("layers.1", lambda stack: perturbed(stack.layers[1])),
        ("layers.1.ffn_hc", lambda stack: perturbed(stack.layers[0].attn_hc)),
        ("layers.1.ffn_hc.input_norm", lambda _: nn.Tanh()),
        ("layers.1.ffn_hc.input_norm", lambda stack: perturbed(type(stack.norm)(4 * 64))),
        ("layers.1.input_layernorm", lambda stack: copy.deepcopy(stack.hc_head.input_norm)),
        ("hc_head", lambda stack: perturbed(stack.hc_head)),
        ("hc_head.input_norm", lambda stack: perturbed(type(stack.norm)(4 * 64))),
    ],
)
def test_a_part_that_is_replaced_after_the_patch_is_used(name, replace):
    unpatched, model = build(), build()
    patch(model)
    part = replace(unpatched.model)
    for each in (unpatched, model):
        each.model.set_submodule(name, part)
    assert distance(run_and_count(model)[0].logits, run_and_count(unpatched)[0].logits) <= 1e-5


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("patched_first", [False, True])
def test_fsdp2_which_changes_the_layers_classes_too(mesh, patched_first):
    model, entered = build().train(), []
    expected = logits_and_gradients(model)[1]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: entered.append(None))
    handle = patch(model) if patched_first else None
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def step():
        entered.clear()
        with Launches() as launches:
            gradients = {name: each.full_tensor() for name, each in logits_and_gradients(model)[1].items()}
        assert distance(joined(gradients), joined(expected)) <= 1e-4
        assert len(entered) == 2
        return launches.counts["post_pre"]

    handle = handle or patch(model)
    assert step() > 0
    handle.remove()
    assert step() == 0
    patch(model)
    assert step() > 0


@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_strict_export(family):
    model, ids = build(family).requires_grad_(False), models.tokens()
    model.set_experts_implementation("batched_mm")
    expected = run_and_count(model)[0].logits
    patch(model)
    exported = torch.export.export(model, (ids,), {"use_cache": False}, strict=True)
    fused = [node for node in exported.graph.nodes if "sennit_mhc_post_pre" in str(node.target)]
    assert len(fused) == ACROSS_LAYERS["post_pre"]
    assert distance(exported.module()(ids, use_cache=False).logits, expected) <= 1e-5
