"""A random DeepSeek-V4-Flash, with the shapes of one rank of eight under tensor parallelism."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

VOCABULARY = 16384
LONGEST = 4096  # tokens in a sequence, and in a step

_E4M3_RMS = 16.0  # clear of both the subnormals and the largest value
_E2M1_RMS = math.sqrt(sum(value**2 for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)
_E8M0_BIAS = 127


@dataclass(frozen=True)
class Model:
    experts: str  # mxfp4 or fp8
    layers: int

    def __str__(self) -> str:
        return f"one rank of eight of DeepSeek-V4-Flash, {self.layers} layers, {self.experts.upper()} experts"

    def config(self) -> dict[str, Any]:
        """What it leaves out has transformers' default, which is V4-Flash's."""
        return {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": 0,
            "num_attention_heads": 64 // 8,
            "o_groups": 8 // 8,
            "compress_ratios": [0 if layer < 2 else (4, 128)[layer % 2] for layer in range(self.layers)],
            "max_position_embeddings": 16 * LONGEST,
            "rope_scaling": {
                "type": "yarn",
                "factor": 16,
                "original_max_position_embeddings": LONGEST,
                "beta_fast": 32,
                "beta_slow": 1,
            },
            "moe_intermediate_size": 2048 // 8,
            "topk_method": "noaux_tc",
            "expert_dtype": "fp4" if self.experts == "mxfp4" else "fp8",
            "quantization_config": {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "fmt": "e4m3",
                "scale_fmt": "ue8m0",
                "weight_block_size": [128, 128],
            },
        }


def tokens(sequences: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, VOCABULARY, (sequences, length), generator=generator, device="cpu").tolist()


@torch.no_grad()
def randomize(model: nn.Module, experts: int) -> None:
    """Each product keeps its input's magnitude, and tokens spread over the experts.

    A parameter's values depend on its name alone, so every engine gets the same model.
    """
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        if not name.endswith("attn_sink"):  # vLLM has marked the heads that it pads
            target, values = parameter.data, _values(name, parameters, experts)
            (target.view(torch.uint8) if values.dtype == torch.uint8 else target).copy_(values)


def _values(name: str, parameters: Mapping[str, Tensor], experts: int) -> Tensor:
    like = parameters[name]
    if name.endswith("tid2eid"):
        return torch.rand(len(like), experts, device=like.device).topk(like.shape[1]).indices
    if like.dtype == torch.uint8 and name.endswith("weight"):
        return torch.randint(256, like.shape, dtype=torch.uint8, device=like.device)
    normal = torch.randn(like.shape, device=like.device)
    owner, is_scale, _ = name.partition("weight_scale")
    if is_scale:
        return _scales(normal, parameters[f"{owner}weight"], like.element_size() == 1)
    if like.dtype == torch.float8_e4m3fn:
        return normal.mul_(_E4M3_RMS)
    if like.dim() > 1:
        return normal if "embed" in name else normal.div_(math.sqrt(like.shape[-1]))
    if ".hc_" in name:
        return normal if name.endswith("base") else normal.fill_(0.1)
    return normal.fill_("norm" in name)


def _scales(normal: Tensor, weight: Tensor, in_e8m0: bool) -> Tensor:
    rms, per_byte = (_E2M1_RMS, 2) if weight.dtype == torch.uint8 else (_E4M3_RMS, 1)
    exponents = (normal / 3 - math.log2(rms * math.sqrt(per_byte * weight.shape[-1]))).round()
    return (exponents + _E8M0_BIAS).to(torch.uint8) if in_e8m0 else exponents.exp2()
