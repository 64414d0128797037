"""A whole random DeepSeek-V4 on disk, in which each product keeps its input's magnitude.

It has V4-Flash's widths, with fewer and narrower experts. Its three layers route by table, so no rounding
changes a token's experts, and each has another kind of attention.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from moe.cases import FORMATS, random_weight, seeded

from .checkpoint import CHECKPOINTS, Checkpoint
from .sglang_on_gpu import VOCABULARY

RATIOS = (0, 4, 128)  # by which each layer compresses its keys
_HIDDEN, _RANK, _WIDTH, _STREAMS = 4096, 1024, 256, 4
_HEADS, _HEAD, _GROUPS, _INDEX_HEADS, _INDEX_HEAD = 64, 512, 8, 64, 128
_EXPERTS, _TOP_K = 16, 6

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": _HIDDEN,
    "num_hidden_layers": len(RATIOS),
    "num_hash_layers": len(RATIOS),
    "compress_ratios": RATIOS,
    "num_attention_heads": _HEADS,
    "o_groups": _GROUPS,
    "q_lora_rank": _RANK,
    "o_lora_rank": _RANK,
    "index_n_heads": _INDEX_HEADS,
    "n_routed_experts": _EXPERTS,
    "num_experts_per_tok": _TOP_K,
    "moe_intermediate_size": _WIDTH,
    "swiglu_limit": 10.0,
    "max_position_embeddings": 4096,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
}

Tensors = Iterator[tuple[str, Tensor]]


def write(name: str, scale_fmt: str | None, folder: Path) -> Path:
    """In the formats of the one-layer checkpoint of that name."""
    formats = dataclasses.replace(CHECKPOINTS[name], scale_fmt=scale_fmt)
    (folder / "config.json").write_text(json.dumps(formats.config() | _SIZES))
    save_file(dict(_model(formats)), folder / "model.safetensors")
    return folder


def _model(formats: Checkpoint) -> Tensors:
    yield "embed.weight", _normal("embed", VOCABULARY, _HIDDEN).bfloat16()
    for layer, ratio in enumerate(RATIOS):
        yield from _attention(f"layers.{layer}.attn", ratio, formats.dense)
        yield from _moe(f"layers.{layer}.ffn", formats)
        for block in ("attn", "ffn"):
            yield from _boundary(f"layers.{layer}.hc_{block}", _STREAMS * (_STREAMS + 2), 3)
            yield _norm(f"layers.{layer}.{block}_norm", _HIDDEN)
    yield from _boundary("hc_head", _STREAMS, 1)
    yield _norm("norm", _HIDDEN)
    yield _plain("head", VOCABULARY, _HIDDEN)


def _attention(name: str, ratio: int, form: str) -> Tensors:
    yield from _quantized(f"{name}.wq_a", _RANK, _HIDDEN, form)
    yield from _quantized(f"{name}.wq_b", _HEADS * _HEAD, _RANK, form)
    yield from _quantized(f"{name}.wkv", _HEAD, _HIDDEN, form)
    yield from _quantized(f"{name}.wo_a", _GROUPS * _RANK, _HEADS * _HEAD // _GROUPS, form)
    yield from _quantized(f"{name}.wo_b", _HIDDEN, _GROUPS * _RANK, form)
    yield _norm(f"{name}.q_norm", _RANK)
    yield _norm(f"{name}.kv_norm", _HEAD)
    yield f"{name}.attn_sink", torch.zeros(_HEADS)
    if ratio:
        yield from _compressor(f"{name}.compressor", ratio, _HEAD)
    if ratio == 4:
        yield from _quantized(f"{name}.indexer.wq_b", _INDEX_HEADS * _INDEX_HEAD, _RANK, form)
        yield _plain(f"{name}.indexer.weights_proj", _INDEX_HEADS, _HIDDEN)
        yield from _compressor(f"{name}.indexer.compressor", ratio, _INDEX_HEAD)


def _compressor(name: str, ratio: int, head: int) -> Tensors:
    width = 2 * head if ratio == 4 else head  # its windows overlap
    yield f"{name}.ape", _normal(name, ratio, width) / 8
    yield _plain(f"{name}.wkv", width, _HIDDEN)
    yield _plain(f"{name}.wgate", width, _HIDDEN)
    yield _norm(f"{name}.norm", head)


def _moe(name: str, formats: Checkpoint) -> Tensors:
    yield _plain(f"{name}.gate", _EXPERTS, _HIDDEN)
    yield f"{name}.gate.tid2eid", _normal(name, VOCABULARY, _EXPERTS).topk(_TOP_K).indices
    experts = {f"experts.{index}": formats.experts for index in range(_EXPERTS)}
    for expert, form in (experts | {"shared_experts": formats.dense}).items():
        yield from _quantized(f"{name}.{expert}.w1", _WIDTH, _HIDDEN, form)
        yield from _quantized(f"{name}.{expert}.w3", _WIDTH, _HIDDEN, form)
        yield from _quantized(f"{name}.{expert}.w2", _HIDDEN, _WIDTH, form)


def _boundary(name: str, mixes: int, scales: int) -> Tensors:
    yield f"{name}_fn", _normal(name, mixes, _STREAMS * _HIDDEN) / (_STREAMS * _HIDDEN) ** 0.5
    yield f"{name}_base", _normal(f"{name}_base", mixes)
    yield f"{name}_scale", torch.full((scales,), 0.1)


def _quantized(name: str, rows: int, columns: int, form: str) -> Tensors:
    weight = random_weight((rows, columns), FORMATS[form], zlib.crc32(name.encode()))
    yield f"{name}.weight", weight.data.view(torch.int8) if weight.format.is_mxfp4 else weight.data
    yield f"{name}.scale", weight.scale


def _plain(name: str, rows: int, columns: int) -> tuple[str, Tensor]:
    return f"{name}.weight", (_normal(name, rows, columns) / columns**0.5).bfloat16()


def _norm(name: str, width: int) -> tuple[str, Tensor]:
    return f"{name}.weight", torch.ones(width, dtype=torch.bfloat16)


def _normal(name: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=seeded(zlib.crc32(name.encode())))
