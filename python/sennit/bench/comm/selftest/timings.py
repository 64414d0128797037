"""The steps that time a call beside its peers, as `sennit bench comm --collective` does."""

from collections.abc import Iterator
from typing import Any

import torch

from sennit import mhc, pack
from sennit.bench import report
from sennit.bench.comm import boundaries, collectives, model
from sennit.bench.comm.ranks import Ranks
from sennit.bench.comm.selftest import hardware
from sennit.bench.comm.selftest.rank import Rank
from sennit.bench.comm.suite import Plan
from sennit.bench.comm.trial import Options, short_name
from sennit.bench.mhc.problem import Problem
from sennit.bench.report import SENNIT, Report, Row

_QUICK_BYTES = (14 << 10, 896 << 10)
_QUICK_TOKENS = (8, 67)  # the second splits unevenly among any ranks
_PREFILL_TOKENS = 4096
_CPU_HIDDEN = 1024
_FEW_CALLS = {"calls": 4, "samples": 3}
_H100: dict[str, Any] = {"target": "sm_90a", "sm_count": 132}


def measure(name: str, quant: mhc.Quant | None, rank: Rank) -> None:
    on_gpu, plan = rank.device.type == "cuda", _plan(name, quant, rank)
    # A call takes milliseconds in Gloo, and among processes that take turns on one card.
    effort = _FEW_CALLS if rank.settings.quick or rank.placement != hardware.SEPARATE else {}
    options = Options(each_kernel=on_gpu and name in collectives.NAMES)
    title = f"comm.{name}: bf16{f', {quant} alone gathered' if quant else ''}, {rank.placement}"
    table = Report(title, rank.machine)
    with rank.communicator(plan.max_bytes) as comm:
        if comm.fallback_reason:
            rank.outcome.skipped = "there is no direct route"
            return
        ranks = Ranks([comm], [torch.cuda.Stream() if on_gpu else None], rank.backend, **effort)
        table.rows += plan.rows(ranks, table.machine, options)
    for row in table.rows:
        ours = {column: result for column, result in row.results.items() if rank.backend not in column}
        faults = [f"{column}: {result.failure}" for column, result in ours.items() if result.failure]
        rank.note(report.shape_text(row.shape), faults)
    rank.outcome.data["table"] = report.as_json(table)
    if name == "all_reduce":
        rank.outcome.data["model"] = [entry for row in table.rows for entry in _beside_model(row, rank)]


def _plan(name: str, quant: mhc.Quant | None, rank: Rank) -> Plan:
    quick, on_gpu = rank.settings.quick, rank.device.type == "cuda"
    if name in collectives.NAMES:
        return Plan.of_collective(name, _QUICK_BYTES if quick else collectives.default_bytes(rank.device))
    tokens = [*(_QUICK_TOKENS if quick else boundaries.TOKENS[name])]
    if on_gpu and not quick:
        tokens.append(_PREFILL_TOKENS)
    hidden = boundaries.HIDDEN[0] if on_gpu else _CPU_HIDDEN
    return Plan.of_boundary(name, [Problem(count, hidden, quant=quant) for count in tokens])


def _beside_model(row: Row, rank: Rank) -> Iterator[dict[str, Any]]:
    """On the CPU, the one time stands beside the kernel that an H100 would run."""
    where = {"device": rank.device.index} if rank.device.type == "cuda" else _H100
    call = pack.Call("comm.all_reduce", dict(row.shape), **where)
    chosen, size = short_name(call.op, pack.explain(call)["kernel"]), row.shape["bytes"]
    for kernel in model.KERNELS:
        if measured := row.time(SENNIT if kernel == chosen else kernel):
            modelled = model.microseconds(kernel, rank.world, size)
            yield {
                "bytes": size,
                "kernel": kernel,
                "chosen": kernel == chosen,
                "measured": measured,
                "model": modelled,
            }
