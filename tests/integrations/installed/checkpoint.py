"""One-layer checkpoints with the published models' names and formats, for the engines to load."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from fp8.cases import activations, reference_cast
from fp8.layers import dequantize
from moe.cases import FORMATS, Case, Layers, Weight, random_weight, seeded

HIDDEN, EXPERTS, TOP_K, LIMIT, RANK, HEADS, GROUPS, HEAD = 512, 4, 2, 1.5, 256, 16, 2, 512
BF16 = 2.0**-8  # the most that rounding to it changes

_COMMON = {
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "max_position_embeddings": 256,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": TOP_K,
    "swiglu_limit": LIMIT,
    "routed_scaling_factor": 1.5,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
    "num_attention_heads": HEADS,
    "q_lora_rank": RANK,
    "pad_token_id": 0,
}
_V4 = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_act": "silu"}
_V4 |= {"o_groups": GROUPS, "o_lora_rank": RANK, "compress_ratios": [0], "norm_topk_prob": True}
_V4 |= {"head_dim": HEAD, "qk_rope_head_dim": 64, "num_key_value_heads": 1, "sliding_window": 128}
_V4 |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "rms_norm_eps": 1e-6}
_V4 |= {"index_topk": 512, "index_n_heads": 32, "index_head_dim": 128}
_V4 |= {"rope_theta": 1e4, "compress_rope_theta": 1e4, "scoring_func": "sqrtsoftplus"}
_V4_1 = _V4 | {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
_V4_1 |= {"compress_ratios": [1], "kv_source_layer_ids": [0], "index_source_layer_ids": [0]}
_GLM = {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "num_key_value_heads": HEADS,
}
_GLM |= {"layer_types": ["linear_attention"], "mlp_layer_types": ["sparse"], "first_k_dense_replace": 0}
_GLM |= {
    "mhc": True,
    "mla_use_nope": True,
    "scoring_func": "sigmoid",
    "linear_num_heads": 2,
    "n_group": 1,
    "topk_group": 1,
}

# By the engines' names: those in the checkpoint that each is made of, with their shapes.
ATTENTION = {
    "fused_wqa_wkv": {"wq_a": (RANK, HIDDEN), "wkv": (HEAD, HIDDEN)},
    "wq_b": {"wq_b": (HEADS * HEAD, RANK)},
    "wo_a": {"wo_a": (GROUPS * RANK, HEADS * HEAD // GROUPS)},
    "wo_b": {"wo_b": (HIDDEN, GROUPS * RANK)},
}


@dataclass(frozen=True)
class Checkpoint:
    base: dict
    dense: str
    experts: str
    width: int = 256
    scale_fmt: str | None = "ue8m0"

    @property
    def is_glm(self):
        return self.base is _GLM

    def config(self):
        dense = FORMATS[self.dense]
        quantization = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": dense.block,
        }
        if self.scale_fmt:
            quantization["scale_fmt"] = self.scale_fmt
        own = {"moe_intermediate_size": self.width, "quantization_config": quantization}
        if not self.is_glm:
            own["expert_dtype"] = "fp4" if self.experts == "mxfp4" else "fp8"
        return _COMMON | self.base | own

    def linear(self, name, seed=0):
        parts = enumerate(ATTENTION[name].items())
        return {part: random_weight(shape, FORMATS[self.dense], seed + i) for i, (part, shape) in parts}

    def _mlps(self, count, form, seed):
        """The gate, up and down of each, cast apart."""
        shapes = [(count, self.width, HIDDEN)] * 2 + [(count, HIDDEN, self.width)]
        return [random_weight(shape, FORMATS[form], seed + i) for i, shape in enumerate(shapes)]

    def tensors(self, seed=0):
        if self.is_glm:
            block, names, scale = (
                "model.layers.0.mlp",
                ("gate_proj", "up_proj", "down_proj"),
                "weight_scale_inv",
            )
            weights = {}
        else:
            block, names, scale = "layers.0.ffn", ("w1", "w3", "w2"), "scale"
            linears = (self.linear(name, seed) for name in ATTENTION)
            weights = {f"layers.0.attn.{name}": weight for parts in linears for name, weight in parts.items()}
        routed, shared = self._mlps(EXPERTS, self.experts, seed), self._mlps(1, self.dense, seed + 3)
        for name, ours, theirs in zip(names, routed, shared, strict=True):
            weights |= {f"{block}.experts.{i}.{name}": ours.part(i) for i in range(EXPERTS)}
            weights[f"{block}.shared_experts.{name}"] = theirs.part(0)
        tensors = {}
        for name, (data, scales, form) in weights.items():
            tensors[f"{name}.weight"] = (data.view(torch.int8) if form.is_mxfp4 else data).clone()
            tensors[f"{name}.{scale}"] = scales.clone()
        return tensors

    def write(self, folder):
        (folder / "config.json").write_text(json.dumps(self.config()))
        save_file(self.tensors(), folder / "model.safetensors")
        return folder

    def moe_case(self, tokens=6, seed=0):
        """The last token is padding, as the engines mark it."""
        ids = torch.rand(tokens, EXPERTS, generator=seeded(tokens)).argsort()[:, :TOP_K].int()
        ids[-1] = -1
        shares = torch.rand(tokens, TOP_K, generator=seeded(1)) + 0.1
        x = activations("cpu", tokens, HIDDEN, torch.float32, seed=tokens).div(4).bfloat16()
        routed, shared = self._mlps(EXPERTS, self.experts, seed), self._mlps(1, self.dense, seed + 3)
        return Case(
            x,
            _joined(*routed),
            ids,
            shares,
            swiglu_limit=LIMIT,
            shared=_joined(*shared),
            scale_format=self.scale_fmt,
        )

    def product(self, name, x, seed=0, scale_format=None):
        """In float64, from a plain cast of x."""
        block, own_format = FORMATS[self.dense].cast
        weight = torch.cat([each.values() for each in self.linear(name, seed).values()])
        return (
            dequantize(*reference_cast(x, block, scale_format or self.scale_fmt or own_format), block)
            @ weight.T
        )


def _joined(gate, up, down):
    return Layers(
        Weight(*(torch.cat(pair, 1) for pair in zip(gate[:2], up[:2], strict=True)), gate.format), down
    )


CHECKPOINTS = {
    "V4": Checkpoint(_V4, "128x128-e8m0", "mxfp4"),
    "V4 base": Checkpoint(_V4, "128x128-fp32", "128x128-fp32"),
    "V4.1": Checkpoint(_V4_1, "32x32-e8m0", "mxfp4", width=576),  # 288 on each of two ranks
    "GLM-5": Checkpoint(_GLM, "128x128-fp32", "128x128-fp32", scale_fmt=None),
}
