"""A random model, whose activations stay near one."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sennit.bench.engine.families import FAMILIES, RANKS, Family

VOCABULARY = 16384

_E4M3_RMS = 16.0  # clear of both the subnormals and the largest value
_E2M1_RMS = math.sqrt(sum(value**2 for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)
_E8M0_BIAS = 127
_MX_BLOCK = 32
_HEADS = 64 // RANKS


@dataclass(frozen=True)
class Model:
    experts: str  # mxfp4 or fp8
    layers: int
    name: str = "v4"

    def __str__(self) -> str:
        return (
            f"one rank of eight of {self.family.title}, {self.layers} layers, {self.experts.upper()} experts"
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    def config(self) -> dict[str, Any]:
        return {
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": 0,
            "num_attention_heads": _HEADS,
            "topk_method": "noaux_tc",
            **self.family.config(self.layers, self.experts),
        }


def choose(name: str, experts: str | None, layers: int | None) -> Model:
    """From the command's options."""
    family = FAMILIES[name]
    experts = experts or next(iter(family.layers))
    if experts not in family.layers:
        raise ValueError(f"--experts: expected {' or '.join(family.layers)} for {name}, got {experts}")
    if layers and layers < family.fewest_layers:
        raise ValueError(f"--layers: expected at least {family.fewest_layers} for {name}, got {layers}")
    return Model(experts, layers or family.layers[experts], name)


def tokens(sequences: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, VOCABULARY, (sequences, length), generator=generator, device="cpu").tolist()


def randomize(model: nn.Module, experts: int, width: int) -> None:
    """`width` is an expert's, which some of vLLM's back ends pad with zeros."""
    parameters = {name: each.data for name, each in model.named_parameters()}
    fill({name: _unpadded(name, parameters, width) for name in parameters}, experts)


def _unpadded(name: str, parameters: Mapping[str, Tensor], width: int) -> Tensor:
    whole, (owner, _, leaf) = parameters[name], name.rpartition(".")
    if not leaf.startswith(("w13_weight", "w2_weight")):
        return whole
    padded = parameters[f"{owner}.w13_weight"].shape[1] // 2
    if leaf.startswith("w13"):
        whole = whole.unflatten(1, (2, -1))  # the gate and the up
    return whole[:, :, : whole.shape[2] * width // padded]


def fill(parameters: Mapping[str, Tensor], experts: int) -> None:
    """Each product keeps its input's magnitude, and tokens spread over the experts.

    A parameter's values depend on its name alone, so every engine gets the same model.
    """
    for name, target in parameters.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        if not name.endswith("attn_sink") or len(target) == _HEADS:  # else vLLM has marked its padding
            values = _values(name, parameters, experts)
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
    if ".hc_" in f".{name}":
        return normal if name.endswith("base") else normal.fill_(0.1)
    return normal.fill_("norm" in name)


def _scales(normal: Tensor, weight: Tensor, in_e8m0: bool) -> Tensor:
    rms, per_byte = (_E2M1_RMS, 2) if weight.dtype == torch.uint8 else (_E4M3_RMS, 1)
    if weight.dim() == 2 and per_byte == 1 and len(normal) == len(weight):
        normal = normal[::_MX_BLOCK].repeat_interleave(_MX_BLOCK, 0)  # as vLLM loads blocks of 32x32
    exponents = (normal / 3 - math.log2(rms * math.sqrt(per_byte * weight.shape[-1]))).round()
    return (exponents + _E8M0_BIAS).to(torch.uint8) if in_e8m0 else exponents.exp2()
