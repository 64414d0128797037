"""The fused boundaries, beside the separate calls that give the same bits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit import mhc, pack
from sennit.bench import timer
from sennit.bench.comm import operands, separate
from sennit.bench.comm.ranks import Ranks
from sennit.bench.comm.separate import Distributed, Packing, boundary
from sennit.bench.comm.trial import PEER_TOLERANCE, Options, Trial
from sennit.bench.machine import Machine
from sennit.bench.mhc.problem import STREAMS, Inputs, Problem
from sennit.bench.report import SENNIT, Result, Row
from sennit.comm import Communicator
from sennit.mhc import Boundary

TOKENS = {"post_pre": (1, 4, 16, 32, 64), "post_pre_sharded": (8, 16, 32, 64, 128, 256)}
HIDDEN = (7168,)

_FP8_TOLERANCE = 5e-2  # a sum that was rounded otherwise moves some values by a whole step of FP8
_SHARDED_ROOM = 3  # one of its kernels keeps about twice x in the communicator's buffers


def max_bytes(name: str, problems: Sequence[Problem]) -> int:
    room = _SHARDED_ROOM if name == "post_pre_sharded" else 1
    return room * max(2 * problem.tokens * problem.hidden for problem in problems)


def row(name: str, problem: Problem, ranks: Ranks, machine: Machine, options: Options) -> Row:
    results, moved = (_unsharded if name == "post_pre" else _sharded)(problem, ranks, options)
    return Row(
        {"T": problem.tokens, "H": problem.hidden, "ranks": ranks.world_size}, machine.floor(moved), results
    )


def pack_shape(problem: Problem, world: int) -> dict[str, Any]:
    return {
        "dtype": "bf16",
        "streams": STREAMS,
        "hidden": problem.hidden,
        "ranks": world,
        "tokens": problem.tokens,
    }


def shard(inputs: Inputs, rows: slice) -> Inputs:
    """A rank's arguments of `post_pre_sharded`."""
    return inputs.rows(rows)._replace(x=inputs.x)


def shard_of_result(whole: Boundary, rows: slice) -> Boundary:
    return Boundary(
        whole.residual[rows], whole.pre_mix[rows], whole.post_mix[rows], whole.comb_mix[rows], *whole[4:]
    )


def _unsharded(problem: Problem, ranks: Ranks, options: Options) -> tuple[dict[str, Result], int]:
    trial, right = _whole(problem, ranks, problem.bytes_read, return_y=True)

    def ours(comm: Communicator, inputs: Inputs) -> Boundary:
        return boundary(comm.post_pre, inputs, inputs.x)

    results = {SENNIT: trial.measure(ours)}
    results |= trial.measure_each_kernel(
        ours, "comm.post_pre", pack_shape(problem, ranks.world_size), options
    )
    if options.peers:
        results["two-calls"] = trial.measure(separate.two_calls)
        if ranks.backend is not None:
            results[ranks.backend] = _peer(trial, right, lambda own: separate.two_calls(Distributed(), own))
    return results, trial.bytes_moved


def _sharded(problem: Problem, ranks: Ranks, options: Options) -> tuple[dict[str, Result], int]:
    world, return_y = ranks.world_size, problem.quant is None
    sizes = operands.shares(problem.tokens, world)
    # Up to four launches a call, and ranks in one process need room in their queues for whole graphs.
    ranks = dataclasses.replace(ranks, calls=math.ceil(ranks.calls / 2))
    whole, right = _whole(problem, ranks, _traffic(problem, sizes[0])[0], return_y)
    trial = _split(whole, right, sizes)

    def ours(comm: Communicator, inputs: Inputs) -> Boundary:
        return boundary(
            comm.post_pre_sharded, inputs, inputs.x, return_y=return_y, **operands.sizes_option(sizes)
        )

    def unpacked(result: Boundary, sizes: Sequence[int]) -> Boundary:
        if problem.quant is None or result.y_fp8 is None:
            return result
        values, scales = Packing(problem.hidden, problem.quant).unpack(result.y_fp8, sizes)
        return result._replace(y_fp8=values, y_scale=scales)

    padded = dataclasses.replace(problem, tokens=world * sizes[0])
    shape: pack.Shape = {**pack_shape(padded, world), "gather": "y" if return_y else "fp8"}
    results = {SENNIT: trial.measure(ours)}
    results |= trial.measure_each_kernel(ours, "comm.post_pre_sharded", shape, options)
    if options.peers:
        packed = dataclasses.replace(trial, error=lambda rank, b: trial.error(rank, unpacked(b, sizes)))
        results["three-calls"] = packed.measure(lambda comm, own: separate.three_calls(comm, own, sizes))
        if not return_y:
            results["four-calls"] = trial.measure(lambda comm, own: separate.four_calls(comm, own, sizes))
        results["unsharded"] = whole.measure(
            lambda comm, own: separate.two_calls(comm, own, return_y=return_y)
        )
    if options.peers and ranks.backend is not None:
        even = [sizes[0]] * world  # as an engine pads its batch for these collectives
        full, full_right = _whole(padded, ranks, _traffic(padded, sizes[0])[0], return_y)
        results[ranks.backend] = _peer(
            _split(full, full_right, even),
            full_right,
            lambda own: separate.three_calls(Distributed(), own, even),
            lambda result: unpacked(result, even),
        )
        results[f"{ranks.backend}-unsharded"] = _peer(
            whole, right, lambda own: separate.two_calls(Distributed(), own, return_y=return_y)
        )
    return results, sum(sum(_traffic(problem, sizes[comm.rank])) for comm in ranks.comms)


def _traffic(problem: Problem, share: int) -> tuple[int, int]:
    """The least that a rank with this many of the tokens reads, and writes."""
    read = (
        dataclasses.replace(problem, tokens=share).bytes_read + 2 * (problem.tokens - share) * problem.hidden
    )
    return read, (2 * STREAMS * share + (1 if problem.quant else 2) * problem.tokens) * problem.hidden


def _whole(problem: Problem, ranks: Ranks, bytes_read: int, return_y: bool) -> tuple[Trial, Boundary]:
    """Every rank with every token, and the result that each should get."""
    common = problem.draw(torch.Generator(ranks.device).manual_seed(0))
    xs = operands.terms(ranks.device, ranks.world_size, problem.tokens, problem.hidden)
    right = boundary(mhc.post_pre, common, operands.total(xs), return_y=return_y)
    # No two calls share memory, on ranks that share a GPU either, so none finds its inputs in L2.
    count = min(timer.copies_needed(len(ranks.comms) * bytes_read, ranks.device), ranks.calls)
    copies = [[_cloned(common._replace(x=xs[comm.rank])) for _ in range(count)] for comm in ranks.comms]
    moved = len(copies) * problem.bytes_moved
    return Trial(ranks, copies, lambda _, ours: _differing(ours, right), moved), right


def _split(whole: Trial, right: Boundary, sizes: Sequence[int]) -> Trial:
    rows, ranks = operands.slices(sizes), whole.ranks
    copies = [
        [shard(inputs, rows[comm.rank]) for inputs in own]
        for comm, own in zip(ranks.comms, whole.copies, strict=True)
    ]
    # A kernel's first launch may wait for the device, which must not happen between two ranks' calls.
    ranks.run(
        lambda comm, own: boundary(mhc.post_pre, own, own.x[rows[comm.rank]]), [own[0] for own in copies]
    )
    return dataclasses.replace(
        whole, copies=copies, error=lambda rank, ours: _differing(ours, shard_of_result(right, rows[rank]))
    )


def _peer(
    trial: Trial,
    right: Boundary,
    function: Callable[[Inputs], Boundary],
    finish: Callable[[Boundary], Boundary] = lambda result: result,
) -> Result:
    """Its sums have other bits, so only `y` is compared. It may overwrite `x`."""
    close = dataclasses.replace(trial, error=lambda _, ours: operands.relative(_y(finish(ours)), _y(right)))
    return close.measure(lambda _, own: function(own), _FP8_TOLERANCE if right.y is None else PEER_TOLERANCE)


def _y(result: Boundary) -> Tensor:
    if result.y is not None:
        return result.y
    assert result.y_fp8 is not None
    assert result.y_scale is not None
    scales = result.y_scale.float()
    return result.y_fp8.float() * scales.repeat_interleave(result.y_fp8.shape[1] // scales.shape[1], 1)


def _cloned(inputs: Inputs) -> Inputs:
    return Inputs._make(each.clone() if isinstance(each, Tensor) else each for each in inputs)


def _differing(ours: Boundary, right: Boundary) -> float:
    return max(map(operands.differing, ours, right))
