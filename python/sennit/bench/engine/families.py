"""The models' configurations, with the shapes of one rank of eight under tensor parallelism."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

RANKS = 8
LONGEST = 4096  # tokens in a sequence, and in a step

_YARN = {
    "max_position_embeddings": 16 * LONGEST,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": LONGEST,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_GLM_BF16 = ("in_proj_qkvbfg_a", "f_b_proj", "g_b_proj", "o_proj", "kv_b_proj")


@dataclass(frozen=True)
class Family:
    title: str
    config: Callable[[int, str], dict[str, Any]]  # from the number of layers and the experts' format
    # For each format of the experts, the usual one first: the model's own number, or as many as leave two
    # engines room in 80 GB.
    layers: Mapping[str, int]
    arguments: Mapping[str, Any]  # what vLLM needs for it
    fewest_layers: int = 1
    # How far FP8 activations may move the log-probabilities, where vLLM's linear layers keep bf16.
    cast_allowance: float = 0


def _fp8(block: int, **more: str) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [block, block],
        **more,
    }


def _v4(layers: int, experts: str) -> dict[str, Any]:
    """What it leaves out has transformers' default, which is V4-Flash's."""
    return _YARN | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "o_groups": 8 // RANKS,
        "compress_ratios": [0 if layer < 2 else (4, 128)[layer % 2] for layer in range(layers)],
        "moe_intermediate_size": 2048 // RANKS,
        "expert_dtype": "fp4" if experts == "mxfp4" else "fp8",
        "quantization_config": _fp8(128, scale_fmt="ue8m0"),
    }


def _v4_1(layers: int, _: str) -> dict[str, Any]:
    """Without its Engram tables and its vision tower. Fewer layers than its 40 keep their proportions."""
    windowed = max(1, layers // 20)
    half = max(layers // 2, windowed + 1)
    caching, reindexing = [*range(windowed, half, 6), half], range(half + 4, layers, 4)
    candidates = {"candidate_source_layer_id": half, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
    text = _YARN | {
        "hidden_size": 5120,
        "rms_norm_eps": 1e-6,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8 // RANKS,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "sliding_window": 128,
        "compress_ratios": [0] * windowed + [2] * (half - windowed) + [1] * (layers - half),
        "kv_source_layer_ids": caching,
        "index_source_layer_ids": [*caching, *reindexing],
        **(candidates if reindexing else {}),
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 512,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2304 // RANKS,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
    }
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "text_config": text,
        "quantization_config": _fp8(32, scale_fmt="ue8m0", expert_dtype="fp4"),
    }


def _glm_5(layers: int, _: str) -> dict[str, Any]:
    """What it leaves out has transformers' default, which is GLM-5.3-Flash's."""
    dense = min(3, layers // 2)
    in_bf16 = [f"model.layers.{layer}.self_attn.{name}" for layer in range(layers) for name in _GLM_BF16]
    return {
        "architectures": ["Glm5NextForCausalLM"],
        "model_type": "glm5_next_text",
        "max_position_embeddings": LONGEST,
        "pad_token_id": 0,
        "mhc": True,
        "num_key_value_heads": 64 // RANKS,
        "linear_num_heads": 64 // RANKS,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        "index_kpool": 4,
        "first_k_dense_replace": dense,
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (layers - dense),
        "intermediate_size": 12288 // RANKS,
        "moe_intermediate_size": 2048 // RANKS,
        "scoring_func": "sigmoid",
        "quantization_config": _fp8(128) | {"modules_to_not_convert": in_bf16},
    }


FAMILIES = {
    "v4": Family(
        "DeepSeek-V4-Flash", _v4, {"mxfp4": 43, "fp8": 24}, {"kv_cache_dtype": "fp8", "block_size": 256}
    ),
    "v4.1": Family(
        "DeepSeek-V4.1-Flash",
        _v4_1,
        {"mxfp4": 24},
        {"kv_cache_dtype": "fp8", "language_model_only": True},
        fewest_layers=3,  # one of each kind of attention
        cast_allowance=0.1,
    ),
    "glm-5": Family(
        "GLM-5.3-Flash", _glm_5, {"fp8": 24}, {"kv_cache_dtype": "auto"}, fewest_layers=4
    ),  # the fourth is MLA
}
