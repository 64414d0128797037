"""The steps that compare results with exact references."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sennit import pack
from sennit.bench import timer
from sennit.bench.comm import collectives
from sennit.bench.comm.selftest.cases import BOUNDARIES, CALLS, SPLITTING, TYPES, Case, Cases, Outputs
from sennit.bench.comm.selftest.rank import Rank

# A rank's rows, and their width: unaligned, bound by latency, and past what the rules push.
_SHAPES = ((1, 37), (4, 4096), (96, 4096))
_TUNED_HIDDEN, _PORTABLE_HIDDEN = 7168, 256
_PREFILL_TOKENS = 320  # past what post_pre does in one launch
_FORMS: tuple[dict[str, Any], ...] = (
    {},
    {"quant": "1x128"},
    {"quant": "1x128", "scale_format": "ue8m0", "return_y": False},
    {"quant": "1x32", "shifted": True},
)
_REPLAYS = 8


def direct_route(rank: Rank) -> None:
    with rank.communicator() as comm:
        reason = comm.fallback_reason
        rank.note("every call goes through torch.distributed", [reason] if reason else [])


def plain_collectives(rank: Rank) -> None:
    with rank.communicator() as comm:
        cases = rank.cases(comm)
        for name, dtype, (rows, width) in itertools.product(collectives.NAMES, TYPES, _SHAPES):
            dim = int(dtype == "fp16")
            rank.verify(comm, cases.collective(name, cases.even(rows), width, dtype, dim))


def uneven_collectives(rank: Rank) -> None:
    with rank.communicator() as comm:
        cases = rank.cases(comm)
        for name, (rows, width) in itertools.product(collectives.NAMES[1:], _SHAPES):
            even, unit = cases.even(rows), max(rows // 3, 1)
            rank.verify(comm, cases.collective(name, even, width, explicit=True))
            rank.verify(comm, cases.collective(name, cases.uneven(unit), width, "fp32", dim=1))
            for sizes in (cases.uneven(unit), *cases.with_idle_ranks(unit)):
                rank.verify(comm, cases.collective(name, sizes, width))


def registered_buffers(rank: Rank) -> None:
    with rank.communicator() as comm:
        cases = rank.cases(comm)
        for name, sizes in itertools.product(collectives.NAMES, (cases.even(96), cases.uneven(32))):
            case = cases.collective(name, sizes, 4096)
            if not all(rank.meet(comm.register(case.inputs[0]))):
                rank.outcome.skipped = "PyTorch's allocator gives memory that cannot be shared"
                return
            rank.verify(comm, case)
            comm.unregister(case.inputs[0])


def each_kernel(rank: Rank) -> None:
    if rank.device.type != "cuda":
        rank.outcome.skipped = "the CPU has no kernels to choose among"
        return
    with rank.communicator() as comm:
        cases = rank.cases(comm)
        splits = (cases.even(2), cases.with_idle_ranks()[0])
        for name, sizes, width in itertools.product(CALLS, splits, (1024, _PORTABLE_HIDDEN)):
            for index in itertools.count():
                case = cases.of(name, sizes, width)  # new values, which no earlier kernel can have left
                kernels = pack.explain(pack.Call(case.op, case.shape, rank.device.index))["candidates"]
                if index == len(kernels):
                    break
                with pack.force(case.op, kernels[index]):
                    rank.verify(comm, case, f" by {kernels[index]}")


def fused_boundary(name: str, rank: Rank) -> None:
    with rank.communicator() as comm:
        for case in _boundary_cases(name, rank.cases(comm), rank.world):
            rank.verify(comm, case)


def _boundary_cases(name: str, cases: Cases, world: int) -> Iterator[Case]:
    for sizes, form in itertools.product((cases.even(), cases.uneven(3)), _FORMS):
        yield cases.boundary(name, sizes, _TUNED_HIDDEN, **form)
    for sizes in cases.with_idle_ranks():
        yield cases.boundary(name, sizes, _TUNED_HIDDEN, quant="1x128")
    for dtype in TYPES:
        yield cases.boundary(name, cases.uneven(), _PORTABLE_HIDDEN, dtype)
    yield cases.boundary(name, cases.even(_PREFILL_TOKENS // world), 4096, quant="1x128")


def replay(rank: Rank) -> None:
    if rank.device.type != "cuda":
        rank.outcome.skipped = "the CPU has no graphs"
        return
    with rank.communicator() as comm:
        captured = _program(rank.cases(comm))
        for case in captured:  # if the group has no direct route, NCCL must connect before the capture
            rank.verify(comm, case)
        outputs: list[Outputs] = []
        with torch.cuda.stream(torch.cuda.Stream()):
            graph = timer.capture([lambda: outputs.extend(case.run(comm) for case in captured)])
        for turn in range(1, 1 + (2 if rank.settings.quick else _REPLAYS)):
            fresh = _program(rank.cases(comm, seed=turn))
            for old, new in zip(captured, fresh, strict=True):
                for held, drawn in zip(old.inputs, new.inputs, strict=True):
                    if isinstance(held, Tensor):
                        held.copy_(drawn)
            graph.replay()
            rank.finish(comm)
            for case, ours in zip(fresh, outputs, strict=True):
                rank.expect_bits(f"{case.name} in replay {turn}", ours, case.right)
        graph.reset()  # or it would keep the communicator's memory


def through_distributed(rank: Rank) -> None:
    for max_bytes, note in ((0, " with no direct route"), (256, " past max_bytes")):
        with rank.communicator(max_bytes) as comm:
            for case in _program(rank.cases(comm), large=4):
                rank.verify(comm, case, note)


def _program(cases: Cases, large: int = 96) -> list[Case]:
    """Every call: small, large, and where it splits its rows, with an idle rank."""
    program = [cases.of(name, cases.even(rows), 2048) for name in CALLS for rows in (1, large)]
    program += [cases.of(name, cases.with_idle_ranks()[0]) for name in SPLITTING]
    return program + [cases.boundary(name, cases.uneven(), 1024, quant="1x128") for name in BOUNDARIES]
