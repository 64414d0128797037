"""The V4 of `sennit bench engine` as a checkpoint, with MXFP4 experts and the published model's names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from sennit.bench.engine import model

LAYERS = 3  # which are routed by table, so that no rounding changes a token's experts

_HIDDEN, _RANK, _HEADS, _HEAD, _WIDTH, _TOP_K = 4096, 1024, 8, 512, 256, 6
_INDEX_HEADS, _INDEX_HEAD, _RATIO, _STREAMS = 64, 128, 4, 4
_SPLIT = ("num_attention_heads", "o_groups", "moe_intermediate_size")

Tensors = Iterator[tuple[str, Tensor]]


def write(folder: Path, experts: int = 256, ranks: int = 1) -> None:
    """Each of the `ranks` gets layers of the same shapes, whatever their number."""
    config = model.Model("mxfp4", LAYERS).config() | {"n_routed_experts": experts}
    config |= {key: ranks * config[key] for key in _SPLIT}
    tensors = dict(_whole(config, ranks))
    model.fill(tensors, experts)
    (folder / "config.json").write_text(json.dumps(config))
    renamed = {name.replace(".weight_scale", ".scale"): each.cpu() for name, each in tensors.items()}
    save_file(renamed, folder / "model.safetensors")


def _whole(config: dict[str, Any], ranks: int) -> Tensors:
    for name in ("embed", "head"):
        yield from _bf16(name, model.VOCABULARY, _HIDDEN)
    yield from _bf16("norm", _HIDDEN)
    yield from _mixer("hc_head", _STREAMS, 1)
    for layer, ratio in enumerate(config["compress_ratios"]):
        parts = (
            *_attention(ranks, compressed=ratio == _RATIO),
            *_moe(config["n_routed_experts"], ranks * _WIDTH),
        )
        yield from ((f"layers.{layer}.{name}", each) for name, each in parts)


def _attention(ranks: int, compressed: bool) -> Tensors:
    yield from _mixer("hc_attn", _STREAMS * (_STREAMS + 2), 3)
    for name, size in (("attn_norm", _HIDDEN), ("attn.q_norm", _RANK), ("attn.kv_norm", _HEAD)):
        yield from _bf16(name, size)
    yield "attn.attn_sink", torch.zeros(ranks * _HEADS)
    yield from _fp8("attn.wq_a", _RANK, _HIDDEN)
    yield from _fp8("attn.wkv", _HEAD, _HIDDEN)
    yield from _fp8("attn.wq_b", ranks * _HEADS * _HEAD, _RANK)
    yield from _fp8("attn.wo_a", ranks * _RANK, _HEADS * _HEAD)
    yield from _fp8("attn.wo_b", _HIDDEN, ranks * _RANK)
    if compressed:
        yield from _fp8("attn.indexer.wq_b", _INDEX_HEADS * _INDEX_HEAD, _RANK)
        yield from _bf16("attn.indexer.weights_proj", _INDEX_HEADS, _HIDDEN)
        for name, head in (("attn.compressor", _HEAD), ("attn.indexer.compressor", _INDEX_HEAD)):
            yield f"{name}.ape", torch.empty(_RATIO, 2 * head)
            yield from _bf16(f"{name}.wkv", 2 * head, _HIDDEN)
            yield from _bf16(f"{name}.wgate", 2 * head, _HIDDEN)
            yield from _bf16(f"{name}.norm", head)


def _moe(experts: int, width: int) -> Tensors:
    yield from _mixer("hc_ffn", _STREAMS * (_STREAMS + 2), 3)
    yield from _bf16("ffn_norm", _HIDDEN)
    yield from _bf16("ffn.gate", experts, _HIDDEN)
    yield "ffn.gate.tid2eid", torch.empty(model.VOCABULARY, _TOP_K, dtype=torch.int64)
    for name, rows, columns in (("w1", width, _HIDDEN), ("w3", width, _HIDDEN), ("w2", _HIDDEN, width)):
        yield from _fp8(f"ffn.shared_experts.{name}", rows, columns)
        for expert in range(experts):
            yield from _mxfp4(f"ffn.experts.{expert}.{name}", rows, columns)


def _mixer(name: str, mixes: int, scales: int) -> Tensors:
    yield f"{name}_fn", torch.empty(mixes, _STREAMS * _HIDDEN)
    yield f"{name}_base", torch.empty(mixes)
    yield f"{name}_scale", torch.empty(scales)


def _bf16(name: str, *shape: int) -> Tensors:
    yield f"{name}.weight", torch.empty(shape, dtype=torch.bfloat16)


def _fp8(name: str, rows: int, columns: int) -> Tensors:
    yield f"{name}.weight", torch.empty(rows, columns, dtype=torch.float8_e4m3fn)
    yield f"{name}.weight_scale", torch.empty(rows // 128, columns // 128, dtype=torch.float8_e8m0fnu)


def _mxfp4(name: str, rows: int, columns: int) -> Tensors:
    yield f"{name}.weight", torch.empty(rows, columns // 2, dtype=torch.uint8)
    yield f"{name}.weight_scale", torch.empty(rows, columns // 32, dtype=torch.float8_e8m0fnu)
