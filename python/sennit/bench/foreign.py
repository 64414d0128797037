"""As in a model, a call is timed after another library's kernel, whose time alone is then taken off."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sennit.bench import timer
from sennit.bench.report import Result

TITLE = "; after torch.neg, less its time"
COLD_TITLE = "; after a sweep of L2 and torch.neg, less their time"

_RUN_BYTES = 4 << 20


def writer(activations: Sequence[Tensor]) -> Callable[[int], Tensor]:
    """A kernel of PyTorch's that writes one of these anew, with the first one's values."""
    targets = [x.view(torch.int8) if x.element_size() == 1 else x for x in activations]  # FP8 has no neg
    negated = -targets[0]
    return lambda i: torch.neg(negated, out=targets[i])


def sweeper(device: torch.device) -> Callable[[], Tensor]:
    """A kernel of PyTorch's that leaves nothing else in L2, not even code, as a layer's weights do."""
    data = torch.zeros(timer.copies_needed(_RUN_BYTES, device) * _RUN_BYTES // 4, device=device)
    return data.sum


def less(both: Result, foreign: Result) -> Result:
    if both.microseconds is None:
        return both
    if foreign.microseconds is None or foreign.microseconds >= both.microseconds:
        return Result(failure=foreign.failure or "it took no longer than torch.neg alone")
    return replace(both, microseconds=both.microseconds - foreign.microseconds)
