"""The router's choice from its logits, as DeepSeek-V4 makes it."""

from collections.abc import Callable

import torch
from torch import Tensor

from sennit import moe
from sennit.bench import timer
from sennit.bench.comparison import Comparison, Prepare
from sennit.bench.fp8.problem import error
from sennit.bench.machine import Machine
from sennit.bench.moe.problem import ALL_EXPERTS, TOP_K
from sennit.bench.report import SENNIT, Row

_SCALING = 1.5
_TOLERANCE = 1e-5

_Pair = tuple[Tensor, Tensor]  # logits and bias, or ids and shares


def row(tokens: int, here: Machine, with_pytorch: bool) -> Row:
    device, generator = torch.device(here.device), torch.Generator().manual_seed(0)
    logits = torch.randn(tokens, ALL_EXPERTS, generator=generator).to(device)
    bias = torch.randn(ALL_EXPERTS, generator=generator).div(8).to(device)
    bytes_read = logits.nbytes + bias.nbytes
    copies = [(logits.clone(), bias.clone()) for _ in range(timer.copies_needed(bytes_read, device))]
    expected = _for_every_expert(*_plain((logits.double(), bias.double())))
    comparison = Comparison[_Pair, _Pair](
        device, copies, lambda _, chosen: {"shares": error(_for_every_expert(*chosen), expected)}
    )
    candidates = {SENNIT: _ready(_sennit)} | ({"PyTorch": _ready(_plain)} if with_pytorch else {})
    results = comparison.measure_all(candidates, {"shares": _TOLERANCE})
    return Row({"T": tokens, "E": ALL_EXPERTS}, here.floor(bytes_read), results)


def _ready(function: Callable[[_Pair], _Pair]) -> Prepare[_Pair, _Pair]:
    return lambda: (function, None)


def _sennit(inputs: _Pair) -> _Pair:
    return moe.route(*inputs, top_k=TOP_K, scaling=_SCALING)


def _plain(inputs: _Pair) -> _Pair:
    logits, bias = inputs
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(TOP_K).indices
    shares = scores.gather(-1, ids)
    return ids, shares / shares.sum(-1, keepdim=True) * _SCALING


def _for_every_expert(ids: Tensor, shares: Tensor) -> Tensor:
    return shares.new_zeros(len(ids), ALL_EXPERTS).scatter(-1, ids.long(), shares)
