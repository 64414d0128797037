"""A mixture of experts: routing, and the experts' layers from FP8 or MXFP4 weights.

The tensors' device picks the back end, and the host never reads a GPU's ids, so one graph serves any routing.
Any strides are served, by a copy where need be. Wrong input raises ValueError or TypeError with nothing
written. There is no backward pass.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args, overload

import torch
from torch import Tensor

from sennit._runtime import calls, fp8_types
from sennit._runtime.ops import DECLARED
from sennit.fp8 import ScaleFormat
from sennit.moe import _weights

__all__ = ["Experts", "Scoring", "Terms", "experts", "logits", "prepare", "route"]

Scoring = Literal["sqrtsoftplus", "sigmoid", "softmax"]  # in the order of <sennit/moe.h>

_SCORINGS = get_args(Scoring)
_LOGITS = DECLARED["sennit_moe_logits"]
_ROUTE = DECLARED["sennit_moe_route"]
_EXPERTS = DECLARED["sennit_moe_experts"]
_TERMS = DECLARED["sennit_moe_experts_terms"]
_ROUTE_NAMES = {"given_ids": "ids"}
_ROUTE_OUT_NAMES = _ROUTE_NAMES | {"ids": "out[0]", "shares": "out[1]"}
_EXPERTS_NAMES = {"shared_gate_up": "shared"}
_TERMS_NAMES = _EXPERTS_NAMES | {"term_values": "out.values", "term_shares": "out.shares"}
_ALIGNMENT = 16
_NO_SHARED = (None,) * 4


@dataclass(frozen=True, eq=False)
class Experts:
    """One rank's weights, from `prepare`. Their layout is private, so store the checkpoint's instead."""

    _tensors: tuple[Tensor, ...]


class Terms(NamedTuple):
    """The experts' results before their sum, which `mhc.post_pre` and `mhc.post` take as `x`.

    A token has a slot for each of its ids, and then one for a shared expert.
    """

    values: Tensor
    """[..., slots, H] bf16. The row of an id that this rank does not hold is not written."""
    shares: Tensor
    """[..., slots] fp32: 0 for such an id, and 1 for the shared expert."""


def logits(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A router's product, `x @ weight.T` in fp32, for decoding.

    Args:
        x: [..., H] in bf16, with H a multiple of 8.
        weight: [E, H] in bf16, with E at most 2048.
        out: the [..., E] to fill.
    """
    if out is None:
        result: Tensor = _LOGITS((x, weight))
        return result
    _LOGITS.out((x, weight, out))
    return out


def route(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    scoring: Scoring = "sqrtsoftplus",
    normalize: bool = True,
    scaling: float = 1.0,
    ids: Tensor | None = None,
    padding: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts by score plus bias, and their shares: [..., top_k] in int32 and fp32.

    The best comes first, and the lower id on a tie. A NaN counts as the best.

    Args:
        logits: [..., E] in bf16, fp16 or fp32, with E at most 1024.
        bias: [E] in bf16, fp16 or fp32. It has no part in the shares.
        top_k: at most 32.
        scoring: how a logit becomes a score.
        normalize: divides a token's shares by their sum.
        scaling: then multiplies them.
        ids: [..., top_k] in int32 or int64. These are returned, with their shares. One that names no expert
            gets 0.
        padding: [...] in bool. Where it is set, a token's ids are -1 and its shares 0.
        out: the ids and the shares to fill.
    """
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring: expected {' or '.join(map(repr, _SCORINGS))}, got {scoring!r}")
    calls.expect_flag("normalize", normalize)
    inputs = (logits, bias, ids, padding, top_k, _SCORINGS.index(scoring), normalize, scaling)
    if out is None:
        chosen, shares = _ROUTE(inputs, names=_ROUTE_NAMES)
        return chosen, shares
    chosen, shares = calls.expect_pair("out", out, "a pair (ids, shares)")
    _ROUTE.out((*inputs, chosen, shares), names=_ROUTE_OUT_NAMES)
    return chosen, shares


def prepare(gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor) -> Experts:
    """Checks a checkpoint's weights and makes them ready, once. It changes no value.

    The result may share their memory. If they change, prepare them again.

    Args:
        gate_up: [E, 2W, H] with the gate's rows first, or one expert's [2W, H]. It is e4m3, or MXFP4 as uint8
            with half the last dimension: two e2m1 values a byte, the first in the low half.
        gate_up_scale: for e4m3, as `fp8.linear` takes it for one matrix of 2W rows. So scales of a gate and
            an up that were cast apart may be joined only if W is a multiple of their blocks' side. For MXFP4,
            an e8m0 for each 1x32. uint8 counts as e8m0.
        down: [E, H, W], likewise. H and W are multiples of 16, or in MXFP4 of 32.
        down_scale: likewise.
    """
    held = (*_layer("gate_up", gate_up, gate_up_scale), *_layer("down", down, down_scale))
    # A call with no tokens makes the checks.
    x = down.new_empty((0, *held[2].shape[1:2]), dtype=torch.float32)
    routing = x.new_empty((0, 0), dtype=torch.int32), x.new_empty((0, 0))
    _EXPERTS((x, None, *routing, *held, *_NO_SHARED, 0, None, False, 0, None), names={"x": "down"})
    return Experts(held)


@overload
def experts(
    x: Tensor | tuple[Tensor, Tensor],
    weights: Experts,
    ids: Tensor,
    shares: Tensor,
    *,
    first_expert: int = ...,
    swiglu_limit: float | None = ...,
    shared: Experts | None = ...,
    scale_format: ScaleFormat | None = ...,
    summed: Literal[True] = ...,
    out_dtype: torch.dtype | None = ...,
    out: Tensor | None = ...,
    batch_invariant: bool = ...,
) -> Tensor: ...


@overload
def experts(
    x: Tensor | tuple[Tensor, Tensor],
    weights: Experts,
    ids: Tensor,
    shares: Tensor,
    *,
    first_expert: int = ...,
    swiglu_limit: float | None = ...,
    shared: Experts | None = ...,
    scale_format: ScaleFormat | None = ...,
    summed: Literal[False],
    out_dtype: None = ...,
    out: Terms | None = ...,
    batch_invariant: bool = ...,
) -> Terms: ...


def experts(
    x: Tensor | tuple[Tensor, Tensor],
    weights: Experts,
    ids: Tensor,
    shares: Tensor,
    *,
    first_expert: int = 0,
    swiglu_limit: float | None = None,
    shared: Experts | None = None,
    scale_format: ScaleFormat | None = None,
    summed: bool = True,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Terms | None = None,
    batch_invariant: bool = False,
) -> Tensor | Terms:
    """For each token, the sum of `share * down(silu(min(gate, limit)) * clamp(up, -limit, limit))`.

    Both products' inputs are cast to FP8.

    Args:
        x: [..., H] in bf16, fp16 or fp32; or a pair `(q, scale)` from `fp8.quantize` or a boundary.
        weights: this rank's E experts.
        ids: [..., k] in int32 or int64. One that this rank does not hold adds nothing, and one that is given
            twice adds twice.
        shares: [..., k] in fp32.
        first_expert: the id of the first of `weights`.
        swiglu_limit: above 0. By default nothing is clamped.
        shared: one more expert, of any width and format, which every token gets with a share of 1.
        scale_format: of both casts, as for `fp8.quantize`. By default "ue8m0" where the routed weight that
            follows has e8m0 scales, and else "f32". A pair is taken as it is.
        summed: False returns the sum's `Terms`, for the next boundary to add up. It takes no `out_dtype`.
        out_dtype: bf16, fp16 or fp32. By default the type of `x`, or bf16 for a pair.
        out: the tensor or the `Terms` to fill, which may not overlap another argument.
        batch_invariant: gives a token the same bits in any batch.
    """
    calls.expect_dtype("out_dtype", out_dtype, fp8_types.WIDE)
    calls.expect_flag("summed", summed)
    calls.expect_flag("batch_invariant", batch_invariant)
    held = (*_held("weights", weights), *(_NO_SHARED if shared is None else _held("shared", shared)))
    cast = 0 if scale_format is None else calls.scale_format_code(scale_format)
    inputs = (
        *calls.values_and_scale(x),
        ids,
        shares,
        *held,
        first_expert,
        swiglu_limit,
        batch_invariant,
        cast,
    )
    if not summed:
        if out_dtype is not None:
            raise ValueError("out_dtype: expected None, because summed is False")
        if out is None:
            return Terms(*_TERMS(inputs, names=_EXPERTS_NAMES))
        terms = Terms(*calls.expect_pair("out", out, "a pair (values, shares)"))
        _TERMS.out((*inputs, *terms), names=_TERMS_NAMES)
        return terms
    if out is None:
        result: Tensor = _EXPERTS((*inputs, out_dtype), names=_EXPERTS_NAMES)
        return result
    out = calls.expect_tensor("out", out, out_dtype)
    _EXPERTS.out((*inputs, out), names=_EXPERTS_NAMES)
    return out


def _held(name: str, weights: object) -> tuple[Tensor, ...]:
    if not isinstance(weights, Experts):
        raise TypeError(f"{name}: expected what moe.prepare returns, got {type(weights).__name__}")
    return weights._tensors


def _layer(name: str, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """In the types and the layout that C takes, so that no call copies them."""
    weight, scale = _weights.viewed(
        calls.expect_tensor(name, weight), calls.expect_tensor(f"{name}_scale", scale)
    )
    if not weight.is_contiguous() or weight.storage_offset() % _ALIGNMENT:
        weight = weight.clone(memory_format=torch.contiguous_format)
    if weight.dtype == torch.uint8 and scale.dim() == 3 and scale.is_cuda:
        scale = _weights.column_major(scale)
    return weight, scale
