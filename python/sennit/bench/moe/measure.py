"""One size of the experts: Sennit and its peers, checked against float64 and timed in turns."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from sennit import moe
from sennit.bench.comparison import Comparison
from sennit.bench.fp8.problem import CAST_SPREAD, error
from sennit.bench.moe import plain
from sennit.bench.moe.peers import Peer
from sennit.bench.moe.problem import SWIGLU_LIMIT, Call, Data, Products, Settings
from sennit.bench.report import SENNIT, Result

_PROMISED_SPREAD = 1.15  # Sennit's error over that of float64 with the same two casts
_PRODUCTS = ("gate_up", "down")
_PRODUCT_TOLERANCE = 1e-2  # with one scale for a row, a peer may keep its sums in the tensor cores' few bits


def measure(data: Data, peers: Sequence[Peer]) -> dict[str, Result]:
    exact = plain.exact(data, casts=False)
    cast_error = error(plain.exact(data, casts=True), exact)
    exact_products = functools.cache(lambda: plain.exact_products(data))

    def errors(_: int, answer: Tensor | Products) -> dict[str, float]:
        if isinstance(answer, Tensor):
            return {"out": error(answer, exact)}
        places = slice(None) if answer.places is None else answer.places
        return {
            name: error(out.flatten(0, -2)[places], expected)
            for name, out, expected in zip(_PRODUCTS, answer.outputs, exact_products(), strict=True)
        }

    comparison = Comparison(data.device, range(len(data.ids)), errors)

    def prepare(settings: Callable[[Data], Settings]) -> tuple[Call, str | None]:
        return comparison.fastest(settings(data))

    entries = {SENNIT: _sennit} | {peer.title: peer.prepare for peer in peers}
    return comparison.measure_all(
        {name: functools.partial(prepare, settings) for name, settings in entries.items()},
        {"out": CAST_SPREAD * cast_error} | dict.fromkeys(_PRODUCTS, _PRODUCT_TOLERANCE),
        {SENNIT: {"out": _PROMISED_SPREAD * cast_error}},
    )


def _sennit(data: Data) -> Settings:
    weights = moe.prepare(*(tensor for weight in data.weights for tensor in weight))
    return {None: lambda i: moe.experts(data.x, weights, data.ids[i], data.shares, swiglu_limit=SWIGLU_LIMIT)}
