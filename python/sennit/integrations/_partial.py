"""A sublayer's result before its all-reduce, on its way to the boundary that does both."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from sennit import mhc

if TYPE_CHECKING:
    from sennit.integrations._collectives import Collectives


class Partial:
    """It is no tensor, so code that would take one rank's part for the sum raises."""

    def __init__(self, part: Tensor, collectives: "Collectives") -> None:
        self.part, self.collectives = part, collectives
        self.total: Tensor | None = None  # once something has needed it


def summed(x: Tensor | Partial) -> Tensor:
    if not isinstance(x, Partial):
        return x
    if x.total is None:
        x.total = x.collectives.all_reduce(x.part)
    assert x.total is not None  # whatever is fused can be reduced
    return x.total


def post_pre(
    x: Tensor | Partial, *inputs: Any, out: mhc.Boundary | None = None, **options: Any
) -> mhc.Boundary:
    """`mhc.post_pre`, for either. A collective does not update the residual in place, so it ignores `out`."""
    if isinstance(x, Partial) and x.total is None:
        return x.collectives.post_pre(x.part, *inputs, **options)
    return mhc.post_pre(summed(x), *inputs, out=out, **options)
