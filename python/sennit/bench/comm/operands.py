"""The ranks' inputs, their exact sum, and how far a result is from the right one."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def terms(device: torch.device, world: int, *shape: int) -> list[Tensor]:
    """Every rank's input, which every process can draw."""
    generator = torch.Generator(device).manual_seed(1)
    return [torch.randn(shape, generator=generator, device=device).bfloat16() for _ in range(world)]


def total(xs: Sequence[Tensor]) -> Tensor:
    """As the direct route promises it: in fp32, in rank order, and rounded once."""
    return functools.reduce(torch.add, (x.float() for x in xs)).to(xs[0].dtype)


def shares(length: int, world: int) -> list[int]:
    """As even as they can be."""
    return [(length + world - 1 - rank) // world for rank in range(world)]


def sizes_option(sizes: Sequence[int]) -> dict[str, Any]:
    """`sizes=`, only where a call needs it."""
    return {"sizes": list(sizes)} if len(set(sizes)) > 1 else {}


def slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def relative(ours: Tensor, exact: Tensor) -> float:
    """In L2."""
    gap = (ours.double() - exact).norm()
    return float(gap / exact.double().norm()) if gap else 0.0


def differing(ours: Tensor | None, right: Tensor | None) -> float:
    """The fraction of values whose bits differ."""
    if ours is None or right is None:
        return float(ours is not right)
    if (ours.shape, ours.dtype) != (right.shape, right.dtype):
        return 1.0
    bits = _INTEGERS[right.itemsize]
    return int((ours.view(bits) != right.view(bits)).count_nonzero()) / max(right.numel(), 1)
