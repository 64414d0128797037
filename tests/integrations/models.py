"""Small, randomly initialised transformers models of each family that is served."""

import copy

import pytest
import torch

from .calls import Launches

transformers = pytest.importorskip("transformers")

LAYERS, VOCABULARY = 3, 97

# Every expert is chosen, so that rounding cannot change a token's route.
COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "q_lora_rank": 32,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 64,
    "hc_eps": 1e-3,
    "rms_norm_eps": 1e-4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
LATENT = {"intermediate_size": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}


def _deepseek_v4(**options):
    attention = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    config = transformers.DeepseekV4Config(
        **COMMON | {"o_lora_rank": 16} | options,
        head_dim=32,
        o_groups=2,
        sliding_window=8,
        layer_types=attention,
        compress_rates={attention[1]: 4, attention[2]: 8},
        mlp_layer_types=["hash_moe", "moe", "moe"],
    )
    return transformers.DeepseekV4ForCausalLM(config)


def _glm5_next(**options):
    text = COMMON | LATENT | options
    text |= {"num_key_value_heads": 2, "linear_head_dim": 16, "linear_num_heads": 2, "index_kpool": 4}
    text["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    text["mlp_layer_types"] = ["dense", "sparse", "sparse"]
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    vision |= {"out_hidden_size": 16, "projection_intermediate_size": 16}
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(config)


def _hy_v4(**options):
    config = transformers.HYV4Config(**COMMON | LATENT | options, qk_rope_head_dim=8, hc_magnitude=1.5)
    return transformers.HYV4ForCausalLM(config)


FAMILIES = {"deepseek_v4": _deepseek_v4, "glm5_next": _glm5_next, "hy_v4": _hy_v4}


def build(family="deepseek_v4", device="cpu", **options):
    """On a GPU it has a width that the tuned kernels serve."""
    torch.manual_seed(0)
    model = FAMILIES[family](hidden_size=64 if device == "cpu" else 1024, **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(
                ("base", "scale", "norm.weight")
            ):  # they start as constants, which hide mistakes
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model.to(device).eval()


def stack_of(model):
    return next(module for module in model.modules() if hasattr(module, "hc_head"))


def in_bf16(model):
    """With fp32 where a checkpoint keeps it: in the hyper-connections."""
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if not any(part in name for part in ("_hc.", "hc_head.", "A_log", "dt_bias")):
            parameter.data = parameter.data.bfloat16()
    return model


def tokens(device="cpu"):
    return torch.randint(2, VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(1)).to(device)


def logits_and_gradients(model, **options):
    ids = tokens(next(model.parameters()).device)
    model.zero_grad()
    output = model(ids, labels=ids, use_cache=False, **options)
    output.loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return output.logits.detach(), gradients


def distance(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def joined(gradients):
    return torch.cat([gradient.flatten().double() for gradient in gradients.values()])


def run_and_count(model, **options):
    ids = tokens("cuda" if next(model.parameters()).is_cuda else "cpu")
    with torch.no_grad(), Launches() as launches:
        output = model(ids, use_cache=False, **options)
    return output, dict(launches.counts)


ACROSS_LAYERS = {"pre": 1, "post_pre": 2 * LAYERS - 1, "post": 1, "head": 1}
WITHIN_LAYERS = {"pre": LAYERS, "post_pre": LAYERS, "post": LAYERS, "head": 1}
