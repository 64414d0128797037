"""The FP8 cast in each kind of block, against a copy."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sennit import fp8
from sennit.bench import timer
from sennit.bench.comparison import Comparison
from sennit.bench.fp8 import problem as fp8_problem
from sennit.bench.machine import Machine
from sennit.bench.report import SENNIT, Result, Row

_BLOCKS: tuple[fp8.Block, ...] = ((1, 128), (1, 32), (128, 128), (1, None), None)
_TOLERANCES = {"q": 4e-2}


def rows(m: int, k: int, here: Machine) -> Iterator[Row]:
    """The gain over "copy" is the share of a large copy's bandwidth that the cast reaches."""
    device = torch.device(here.device)
    x = torch.randn(
        m, k, dtype=torch.bfloat16, device=device, generator=torch.Generator(device).manual_seed(0)
    )
    copies = [x.clone() for _ in range(timer.copies_needed(x.nbytes, device))]
    for block in _BLOCKS:
        height, width = (m, k) if block is None else (block[0], block[1] or k)
        bytes_moved = 3 * m * k + 4 * -(-m // height) * -(-k // width)
        results = {
            SENNIT: _measure(copies, block),
            "copy": Result(1e6 * bytes_moved / here.copy_bandwidth),
        }
        yield Row({"M": m, "K": k, "rows": height, "columns": width}, here.floor(bytes_moved), results)


def _measure(copies: Sequence[Tensor], block: fp8.Block) -> Result:
    def errors(x: Tensor, cast: tuple[Tensor, Tensor]) -> dict[str, float]:
        return {"q": fp8_problem.error(fp8_problem.dequantize(*cast, block), x.double())}

    comparison = Comparison(copies[0].device, copies, errors)
    return comparison.measure(lambda: (functools.partial(fp8.quantize, block=block), None), _TOLERANCES)
