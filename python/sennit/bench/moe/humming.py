"""Humming's two grouped products alone, from MXFP4 weights."""

import importlib
import json
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from sennit.bench.moe.problem import BLOCK, Data, Products, Rows, Settings, Weight

Input = Literal["blocks", "rows", "bf16"]  # FP8 with a scale for each block or for each row, or no cast

_GROUPED = "grouped_contiguous"
_SCHEMAS: dict[Input, dict[str, object]] = {
    "blocks": {"dtype": "float8e4m3", "group_size": BLOCK},
    "rows": {"dtype": "float8e4m3"},
    "bf16": {"dtype": "bfloat16"},
}


def prepare(data: Data, form: Input) -> Settings:
    offsets = [torch.nn.functional.pad(data.counts(turn).cumsum(0), (1, 0)) for turn in range(len(data.ids))]
    products = [_product(data, *each, form) for each in zip(data.rows, data.weights, strict=True)]
    return {None: lambda i: Products([product(offsets[i]) for product in products])}


def _product(data: Data, rows: Rows, weight: Weight, form: Input) -> Callable[[Tensor], Tensor]:
    experts, n, _ = weight.data.shape
    with torch.inference_mode(False):  # it makes parameters
        layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=n,
            shape_k=rows.q.shape[1],
            weight_config={"quant_method": "mxfp4"},
            input_config=dict(_SCHEMAS[form]),
            num_experts=experts,
            torch_dtype=torch.bfloat16,
        )
        layer.weight.data, layer.weight_scale.data = (
            weight.data.clone(),
            weight.scale.view(torch.uint8).clone(),
        )
        layer.transform()
    # Left to itself it would compile the kernels of every batch size.
    tuning = importlib.import_module("humming.tune").get_heuristics_config(
        layer.humming_config, shape_m=data.row_count, gemm_type=_GROUPED
    )
    configs = {"compute_config": json.dumps({"gemm_type": _GROUPED}), "tuning_config": json.dumps(tuning)}
    x = rows.wide() if form == "bf16" else rows.q
    scale = {"blocks": rows.block_scales(), "rows": rows.scale, "bf16": None}[form]
    out = data.x.new_empty(data.row_count, n)

    def product(offsets: Tensor) -> Tensor:
        layer(x, outputs=out, input_scale=scale, expert_layout=offsets, **configs)
        return out

    return product
