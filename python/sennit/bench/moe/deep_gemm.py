"""DeepGEMM's two grouped products alone, in each of its layouts of rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sennit.bench.fp8.peers import deep_gemm_pdl
from sennit.bench.linear.deep_gemm import in_columns
from sennit.bench.moe.problem import Data, Products, Rows, Settings


def prepare(data: Data) -> Settings:
    turns = range(len(data.ids))
    layouts = {
        name: [_products(data, turn, masked) for turn in turns]
        for name, masked in (("contiguous", False), ("masked", True))
    }

    def call(i: int, name: str, pdl: bool) -> Products:
        with deep_gemm_pdl(pdl):
            return layouts[name][i]()

    return {
        f"{name}, pdl={pdl}": functools.partial(call, name=name, pdl=pdl)
        for name in layouts
        for pdl in (False, True)
    }


def _products(data: Data, turn: int, masked: bool) -> Callable[[], Products]:
    """Each expert's rows are padded to whole tiles. If masked, all get as many as the busiest."""
    import deep_gemm

    tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
    counts, experts = data.counts(turn), data.sorted_experts(turn)
    room = (counts + tile - 1) // tile * tile
    if masked:
        room = room.max().expand_as(room)
    padding = room - counts
    places = torch.arange(data.row_count, device=data.device) + (padding.cumsum(0) - padding)[experts]
    total = int(room.sum())
    shape = (len(room), total // len(room)) if masked else (total,)

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(total, values.shape[1]).index_copy_(0, places, values).view(*shape, -1)

    def padded(rows: Rows) -> tuple[Tensor, Tensor]:
        return spread(rows.q.view(torch.uint8)).view(rows.q.dtype), in_columns(spread(rows.block_scales()))

    if masked:
        product = deep_gemm.fp8_m_grouped_gemm_nt_masked
        layout: tuple[object, ...] = (counts.int(), -(-data.row_count // len(counts)))  # and a usual count
    else:
        product = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
        layout = (experts.new_full((total,), -1).index_copy_(0, places, experts),)
    inputs = [padded(rows) for rows in data.rows]
    outputs = [data.x.new_empty(*shape, weight.data.shape[1]) for weight in data.weights]

    def call() -> Products:
        for x, weight, out in zip(inputs, data.weights, outputs, strict=True):
            product(x, tuple(weight), out, *layout)
        return Products(outputs, places)

    return call
