"""Against the models' own code, which gets the same weights in fp32."""

import pytest
import torch

from fp8.cases import l2_error
from sennit import moe

from .cases import random_layers, seeded

transformers = pytest.importorskip("transformers")

HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 96, 16, 6
CASTS_ERROR = 6e-2  # x and h each lose 2.7e-2 to FP8, and x goes into both the gate and up


def fill(block, routed, shared):
    with torch.no_grad():
        block.gate.weight.normal_(0, HIDDEN**-0.5, generator=seeded(0))
        if hasattr(block.gate, "e_score_correction_bias"):
            block.gate.e_score_correction_bias.normal_(0, 0.1, generator=seeded(1))
        block.experts.gate_up_proj.copy_(routed.gate_up.values())
        block.experts.down_proj.copy_(routed.down.values())
        halves = shared.gate_up.values()[0].chunk(2)
        for name, values in zip(("gate", "up", "down"), (*halves, shared.down.values()[0]), strict=True):
            getattr(block.shared_experts, f"{name}_proj").weight.copy_(values)
    return block.requires_grad_(False)


def assert_agrees(device, block, formats, more=(), limit=None, **routing):
    routed, shared = (
        random_layers(formats[0], EXPERTS, HIDDEN, WIDTH),
        random_layers(formats[1], 1, HIDDEN, WIDTH, 1),
    )
    fill(block, routed, shared)
    x = 8 * torch.randn(2, 20, HIDDEN, generator=seeded(2))
    logits, their_shares, their_ids = block.gate(x / 8, *more)
    bias = getattr(block.gate, "e_score_correction_bias", torch.zeros(EXPERTS)).to(device)
    given = their_ids.to(device) if more else None
    routing |= {"top_k": TOP_K, "scaling": block.gate.routed_scaling_factor, "ids": given}
    ids, shares = moe.route(logits.to(device), bias, **routing)

    def by_expert(ids, shares):
        return torch.zeros(40, EXPERTS).scatter_add(1, ids.cpu().long(), shares.cpu())

    torch.testing.assert_close(by_expert(ids, shares), by_expert(their_ids, their_shares))
    x = x.flatten(0, 1)
    expected = block.experts(x, their_ids, their_shares) + block.shared_experts(x)
    got = moe.experts(
        x.to(device), routed.prepare(device), ids, shares, swiglu_limit=limit, shared=shared.prepare(device)
    )
    assert l2_error(got.cpu(), expected.double()) <= CASTS_ERROR


@pytest.mark.parametrize("kind", ["moe", "hash_moe"])
def test_deepseek_v4(device, kind):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock

    config = transformers.DeepseekV4Config(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        vocab_size=50,
    )
    block = DeepseekV4SparseMoeBlock(config, config.mlp_layer_types.index(kind))
    more = ()
    if kind == "hash_moe":
        block.gate.tid2eid.random_(EXPERTS, generator=seeded(3))
        more = (torch.arange(40).view(2, 20),)
    assert_agrees(device, block, ("mxfp4", "128x128-e8m0"), more, config.swiglu_limit)


def test_glm_5(device):
    from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaMoE

    config = transformers.GlmMoeDsaConfig(
        hidden_size=HIDDEN, moe_intermediate_size=WIDTH, n_routed_experts=EXPERTS, num_experts_per_tok=TOP_K
    )
    assert_agrees(device, GlmMoeDsaMoE(config), ("128x128-fp32",) * 2, scoring="sigmoid")
