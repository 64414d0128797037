"""`sennit bench comm`: the collectives against NCCL or Gloo, and the fused boundaries against their calls."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from sennit.bench.comm import boundaries, collectives
from sennit.bench.comm import ranks as comm_ranks
from sennit.bench.comm.ranks import Ranks
from sennit.bench.comm.trial import Options
from sennit.bench.machine import Machine
from sennit.bench.mhc.problem import Problem
from sennit.bench.report import Row

PEERS = ("eager",)  # torch.distributed, and a boundary's separate calls

_LEAST_MAX_BYTES = 16 << 20  # a communicator's default
_MOST_MAX_BYTES = 1 << 30

# Read when CUDA starts. Ranks of one process would wait for each other in a shared hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@dataclass(frozen=True)
class Plan:
    """One collective's rows, and the room that they want."""

    makers: Sequence[Callable[[Ranks, Machine, Options], Row]]
    room: int

    @classmethod
    def of_collective(cls, name: str, sizes: Sequence[int]) -> "Plan":
        makers = [functools.partial(collectives.row, name, size) for size in sizes]
        return cls(makers, collectives.max_bytes(name, sizes))

    @classmethod
    def of_boundary(cls, name: str, problems: Sequence[Problem]) -> "Plan":
        makers = [functools.partial(boundaries.row, name, problem) for problem in problems]
        return cls(makers, boundaries.max_bytes(name, problems))

    @property
    def max_bytes(self) -> int:
        return min(max(self.room, _LEAST_MAX_BYTES), _MOST_MAX_BYTES)

    def rows(self, ranks: Ranks, machine: Machine, options: Options) -> Iterator[Row]:
        if reason := ranks.comms[0].fallback_reason:
            raise RuntimeError(f"every call would go through torch.distributed, because {reason}")
        return (make(ranks, machine, options) for make in self.makers)


def reports() -> bool:
    """The first rank does, for all."""
    return os.environ.get("RANK", "0") == "0"


def title(args: argparse.Namespace) -> str:
    where = "ranks in one process, on disjoint SMs of one GPU" if args.ranks else "a process for each rank"
    cast = f", {args.quant} alone gathered" if args.collective == "post_pre_sharded" and args.quant else ""
    return f"comm.{args.collective}: bf16{cast}, {where}"


def rows(args: argparse.Namespace, machine: Machine) -> Iterator[Row]:
    device = torch.device(machine.device)
    plan = _plan(args, device)
    options = Options(peers=args.peers != [], each_kernel=args.table is not None, table=args.table)
    for group in _groups(args, device, plan.max_bytes):
        with group as ranks:
            yield from plan.rows(ranks, machine, options)


def _plan(args: argparse.Namespace, device: torch.device) -> Plan:
    name = args.collective
    if name in collectives.NAMES:
        return Plan.of_collective(name, args.bytes or collectives.default_bytes(device))
    problems = [
        Problem(tokens, hidden, args.mode == "shifted", args.quant)
        for hidden in args.hidden or boundaries.HIDDEN
        for tokens in args.tokens or boundaries.TOKENS[name]
    ]
    return Plan.of_boundary(name, problems)


def _groups(
    args: argparse.Namespace, device: torch.device, max_bytes: int
) -> list[contextlib.AbstractContextManager[Ranks]]:
    if device.type != "cuda" and (args.ranks or args.table):
        raise ValueError(f"{'--ranks' if args.ranks else '--table'}: it needs a GPU")
    if args.ranks:
        return [comm_ranks.on_one_gpu(device, count, max_bytes) for count in args.ranks]
    if "RANK" not in os.environ:
        raise ValueError("run `torchrun --nproc-per-node 2 -m sennit bench comm`, or on one GPU give --ranks")
    return [comm_ranks.launched(device, max_bytes)]
