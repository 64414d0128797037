"""`sennit bench comm`: the collectives against NCCL or Gloo, and the fused boundary against two calls."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sennit import mhc, pack
from sennit.bench.comm import ranks as comm_ranks
from sennit.bench.comm.ranks import Ranks
from sennit.bench.machine import Machine
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.report import SENNIT, Result, Row
from sennit.comm import Communicator

Function = Callable[[Communicator, Any], Any]

PEERS = ("eager",)  # torch.distributed, or for post_pre two calls

_ROW_BYTES = 7168 * 2  # a token of DeepSeek-V4
_GPU_BYTES = tuple(_ROW_BYTES * tokens for tokens in (1, 4, 16, 64, 256, 1024))
_CPU_BYTES = (4 << 10, 64 << 10, 1 << 20)
_TOKENS = (1, 4, 16, 32, 64)
_HIDDEN = (7168,)

# Relative L2. A peer may round after each term.
_TOLERANCE = 4e-3
_PEER_TOLERANCE = 2e-2

# Read when CUDA starts. Ranks of one process would wait for each other in a shared hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@dataclass(frozen=True)
class _Trial:
    """One shape of one collective."""

    ranks: Ranks
    copies: Sequence[Sequence[Any]]  # for each rank
    error: Callable[[int, Any], float]  # of a rank's result from its first copy

    def measure(self, function: Function, tolerance: float = _TOLERANCE) -> Result:
        outputs = self.ranks.run(function, [own[0] for own in self.copies])
        errors = [
            self.error(comm.rank, output) for comm, output in zip(self.ranks.comms, outputs, strict=True)
        ]
        error = self.ranks.largest(float(torch.tensor(errors).max()))
        if error > tolerance:
            return Result(failure=f"its error is {error:.1e}, past {tolerance:.1e}")
        return Result(self.ranks.time(function, self.copies), {"output": error})

    def measure_each_kernel(
        self, function: Function, call: pack.Call, table: pack.StrPath
    ) -> dict[str, Result]:
        results = {}
        for kernel in pack.explain(call)["candidates"]:
            with pack.force(call.op, kernel):
                results[kernel] = self.measure(function)
        times = {kernel: result.microseconds for kernel, result in results.items() if result.microseconds}
        if times and self.ranks.comms[0].rank == 0:
            best = min(times, key=times.__getitem__)
            pack.record(call, best, times[best], table)
        return {kernel.removeprefix(f"{call.op.replace('.', '_')}_"): r for kernel, r in results.items()}


def reports() -> bool:
    """The first rank does, for all."""
    return os.environ.get("RANK", "0") == "0"


def title(args: argparse.Namespace) -> str:
    where = "ranks in one process, on disjoint SMs of one GPU" if args.ranks else "a process for each rank"
    return f"comm.{args.collective}: bf16, {where}"


def rows(args: argparse.Namespace, machine: Machine) -> Iterator[Row]:
    device = torch.device(machine.device)
    fused = args.collective == "post_pre"
    problems = [
        mhc_problem.Problem(tokens, hidden, args.mode == "shifted", args.quant)
        for hidden in args.hidden or _HIDDEN
        for tokens in args.tokens or _TOKENS
    ]
    sizes = args.bytes or (_GPU_BYTES if device.type == "cuda" else _CPU_BYTES)
    max_bytes = max(2 * p.tokens * p.hidden for p in problems) if fused else max(sizes)
    for group in _groups(args, device, max_bytes):
        with group as ranks:
            if reason := ranks.comms[0].fallback_reason:
                raise RuntimeError(f"every call would go through torch.distributed, because {reason}")
            if fused:
                yield from (_boundary_row(problem, ranks, args, machine) for problem in problems)
            else:
                yield from (_collective_row(size, ranks, args, machine) for size in sizes)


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


def _terms(ranks: Ranks, *shape: int) -> list[Tensor]:
    """Every rank's input, which every process can draw."""
    generator = torch.Generator(ranks.comms[0].device).manual_seed(0)
    draw = functools.partial(torch.randn, shape, generator=generator, device=generator.device)
    return [draw().bfloat16() for _ in range(ranks.world_size)]


def _relative(ours: Tensor, exact: Tensor) -> float:
    return float((ours.double() - exact).norm() / exact.double().norm())


def _collective_row(size: int, ranks: Ranks, args: argparse.Namespace, machine: Machine) -> Row:
    name, world = args.collective, ranks.world_size
    step = world if name == "reduce_scatter" else 1
    terms = _terms(ranks, max(size // 2 // step, 1) * step)
    whole = torch.cat(terms) if name == "all_gather" else torch.stack(terms).double().sum(0)
    exact = whole.chunk(world) if name == "reduce_scatter" else [whole] * world
    copies = [[(terms[c.rank].clone(), terms[0].new_empty(exact[0].shape))] for c in ranks.comms]
    trial = _Trial(ranks, copies, lambda rank, output: _relative(output, exact[rank]))

    def ours(comm: Communicator, tensors: tuple[Tensor, Tensor]) -> Any:
        return getattr(comm, name)(tensors[0], out=tensors[1])

    results = {SENNIT: trial.measure(ours)}
    shape = {"bytes": terms[0].nbytes, "ranks": world}
    if args.table:
        call = pack.Call(f"comm.{name}", shape, device=ranks.comms[0].device.index)
        results |= trial.measure_each_kernel(ours, call, args.table)
    if args.peers != []:
        if (
            ranks.largest(sum(not c.register(own[0][0]) for c, own in zip(ranks.comms, copies, strict=True)))
            == 0
        ):
            results["registered"] = trial.measure(ours)
        for comm, own in zip(ranks.comms, copies, strict=True):
            comm.unregister(own[0][0])
        if ranks.backend is not None:
            results[ranks.backend] = trial.measure(functools.partial(_distributed, name), _PEER_TOLERANCE)
    return Row(shape, machine.floor(len(copies) * sum(tensor.nbytes for tensor in copies[0][0])), results)


def _distributed(name: str, _: Communicator, tensors: tuple[Tensor, Tensor]) -> Tensor:
    x, out = tensors
    if name == "all_reduce":  # in place, which spares it a copy
        dist.all_reduce(x)
        return x
    (dist.all_gather_into_tensor if name == "all_gather" else dist.reduce_scatter_tensor)(out, x)
    return out


def _boundary_row(
    problem: mhc_problem.Problem, ranks: Ranks, args: argparse.Namespace, machine: Machine
) -> Row:
    terms = _terms(ranks, problem.tokens, problem.hidden)
    # Ranks that share a GPU take turns with the copies, so that none finds its weights in L2.
    shared = problem.copies(ranks.comms[0].device)
    count = max(len(shared) // len(ranks.comms), 1)
    copies = [
        [shared[(i * count + k) % len(shared)]._replace(x=terms[comm.rank].clone()) for k in range(count)]
        for i, comm in enumerate(ranks.comms)
    ]
    total = functools.reduce(torch.add, (term.float() for term in terms)).bfloat16()
    firsts = {comm.rank: own[0] for comm, own in zip(ranks.comms, copies, strict=True)}

    def boundary(inputs: mhc_problem.Inputs, x: Tensor, call: Any = mhc.post_pre) -> Any:
        return call(x, *inputs[1:8], pre_mix=inputs.pre_mix, quant=inputs.quant)

    def ours(comm: Communicator, inputs: mhc_problem.Inputs) -> Any:
        return boundary(inputs, inputs.x, comm.post_pre)

    def after_peer(comm: Communicator, inputs: mhc_problem.Inputs) -> Any:
        return boundary(inputs, _distributed("all_reduce", comm, (inputs.x, inputs.x)))

    trial = _Trial(ranks, copies, lambda rank, output: _relative(output.y, boundary(firsts[rank], total).y))
    results = {SENNIT: trial.measure(ours, 0)}
    if args.table:
        sizes: pack.Shape = {
            "dtype": "bf16",
            "streams": mhc_problem.STREAMS,
            "hidden": problem.hidden,
            "ranks": ranks.world_size,
            "tokens": problem.tokens,
        }
        call = pack.Call("comm.post_pre", sizes, device=ranks.comms[0].device.index)
        results |= trial.measure_each_kernel(ours, call, args.table)
    if args.peers != []:
        results["two-calls"] = trial.measure(
            lambda comm, inputs: boundary(inputs, comm.all_reduce(inputs.x)), 0
        )
        if ranks.backend is not None:
            results[ranks.backend] = trial.measure(after_peer, _PEER_TOLERANCE)
    shape = {"T": problem.tokens, "H": problem.hidden, "ranks": ranks.world_size}
    return Row(shape, machine.floor(len(copies) * problem.bytes_moved), results)
