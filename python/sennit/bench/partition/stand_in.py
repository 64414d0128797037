"""A stand-in for communication: blocks that hold SMs and poll a flag, as NCCL's do. It moves no data."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

# Like a block of NCCL's, each takes over half of an SM's registers, so no two share one.
_WARPS = 16
HELD_WORDS = tl.constexpr(_WARPS * 32 * 64)
LONGEST_NS = tl.constexpr(1_000_000_000)


@triton.jit
def _poll(stop, ballast):
    ballast += tl.program_id(0) * HELD_WORDS + tl.arange(0, HELD_WORDS)
    held = tl.load(ballast, volatile=True)
    now = tl.extra.cuda.globaltimer()
    deadline = now + LONGEST_NS
    while (tl.load(stop, volatile=True) == 0) & (now < deadline):
        now = tl.extra.cuda.globaltimer()
    tl.store(ballast, held, mask=now >= deadline)  # keeps them in registers until now


class StandIn:
    def __init__(self, blocks: int, stream: torch.cuda.Stream) -> None:
        self._blocks, self._stream = blocks, stream
        self._stop = torch.ones(1, dtype=torch.int32, device=stream.device)
        self._ballast = torch.empty(blocks, HELD_WORDS.value, dtype=torch.int32, device=stream.device)

    def start(self) -> None:
        self._stop.fill_(0)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            _poll[(self._blocks,)](self._stop, self._ballast, num_warps=_WARPS)

    def stop(self) -> None:
        self._stop.fill_(1)
        torch.cuda.current_stream().wait_stream(self._stream)
