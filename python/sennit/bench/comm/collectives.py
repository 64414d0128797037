"""A plain collective: beside its registered path, its forms with `sizes=`, and NCCL or Gloo."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sennit.bench.comm import operands
from sennit.bench.comm.ranks import Ranks
from sennit.bench.comm.trial import PEER_TOLERANCE, Options, Trial
from sennit.bench.machine import Machine
from sennit.bench.report import SENNIT, Result, Row
from sennit.comm import Communicator

NAMES = ("all_reduce", "all_gather", "reduce_scatter")

_ROW_BYTES = 7168 * 2  # a token of DeepSeek-V4
_GPU_BYTES = tuple(_ROW_BYTES * tokens for tokens in (1, 4, 16, 64, 256, 1024))
_CPU_BYTES = (4 << 10, 64 << 10, 1 << 20)
_VECTOR = 8  # values in 16 bytes, at which a split between tokens would fall


def default_bytes(device: torch.device) -> Sequence[int]:
    return _GPU_BYTES if device.type == "cuda" else _CPU_BYTES


def max_bytes(name: str, sizes: Sequence[int]) -> int:
    """Beside an idle rank, another may gather twice its share."""
    return max(sizes) * (2 if name == "all_gather" else 1)


def row(name: str, size: int, ranks: Ranks, machine: Machine, options: Options) -> Row:
    world = ranks.world_size
    part = size // 2
    if name == "reduce_scatter":
        part = part // world // _VECTOR * _VECTOR or part // world
    even = [max(part, 1)] * world
    trial, exact = _trial(name, even, ranks)
    ours = functools.partial(_ours, name)
    shape = {"bytes": trial.copies[0][0][0].nbytes, "ranks": world}
    results = {SENNIT: trial.measure(ours)}
    if options.peers and name != "all_reduce":
        results[f"{SENNIT} sizes"] = trial.measure(functools.partial(ours, sizes=even))
        if world > 1:
            sizes = _with_an_idle_rank(sum(even), world)
            uneven, _ = _trial(name, sizes, ranks)
            results[f"{SENNIT} uneven"] = uneven.measure(functools.partial(ours, sizes=sizes))
    results |= trial.measure_each_kernel(ours, f"comm.{name}", dict(shape), options)
    if options.peers:
        results |= _registered(name, trial)
        if ranks.backend is not None:
            close = dataclasses.replace(trial, error=lambda rank, out: operands.relative(out, exact[rank]))
            results[ranks.backend] = close.measure(functools.partial(_distributed, name), PEER_TOLERANCE)
    return Row(shape, machine.floor(trial.bytes_moved), results)


def _with_an_idle_rank(length: int, world: int) -> list[int]:
    step = math.gcd(length, _VECTOR)
    return [step * share for share in (*operands.shares(length // step, world - 1), 0)]


def _trial(name: str, sizes: Sequence[int], ranks: Ranks) -> tuple[Trial, Sequence[Tensor]]:
    """And each rank's exact result. `sizes` are the lengths of the ranks' parts."""
    world = ranks.world_size
    xs = operands.terms(ranks.device, world, sum(sizes) if name == "reduce_scatter" else max(sizes))
    if name == "all_gather":
        xs = [x[:size] for x, size in zip(xs, sizes, strict=True)]
    whole = torch.cat(xs) if name == "all_gather" else operands.total(xs)
    exact = whole.split(list(sizes)) if name == "reduce_scatter" else (whole,) * world
    copies = [[(xs[comm.rank].clone(), torch.empty_like(exact[comm.rank]))] for comm in ranks.comms]

    def error(rank: int, out: Tensor) -> float:
        return operands.differing(out, exact[rank])

    moved = len(copies) * sum(tensor.nbytes for tensor in copies[0][0])
    return Trial(ranks, copies, error, moved, [own[0][1] for own in copies]), exact


def _ours(name: str, comm: Communicator, tensors: tuple[Tensor, Tensor], **options: Any) -> Any:
    return getattr(comm, name)(tensors[0], out=tensors[1], **options)


def _registered(name: str, trial: Trial) -> dict[str, Result]:
    inputs = [(comm, own[0][0]) for comm, own in zip(trial.ranks.comms, trial.copies, strict=True)]
    refused = trial.ranks.largest(sum(not comm.register(x) for comm, x in inputs))
    results = {} if refused else {"registered": trial.measure(functools.partial(_ours, name))}
    for comm, x in inputs:
        comm.unregister(x)
    return results


def _distributed(name: str, _: Communicator, tensors: tuple[Tensor, Tensor]) -> Tensor:
    x, out = tensors
    if name == "all_reduce":  # in place, which spares it a copy
        dist.all_reduce(x)
        return x
    (dist.all_gather_into_tensor if name == "all_gather" else dist.reduce_scatter_tensor)(out, x)
    return out
