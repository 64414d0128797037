"""A rank's worker process. It does the steps that its supervisor names, until that ends it."""

import contextlib
import faulthandler
import os
import signal
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection

import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from sennit.bench import machine
from sennit.bench.comm.selftest import hardware
from sennit.bench.comm.selftest.protocol import START, Exchange, Outcome, Settings
from sennit.bench.comm.selftest.rank import Rank
from sennit.bench.comm.selftest.steps import STEPS


def _join(settings: Settings, namespace: str, outcome: Outcome) -> Rank:
    index, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = timedelta(seconds=settings.seconds_for(START))
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    exchange = Exchange(PrefixStore(f"{namespace}/own", store), index, world)
    device = machine.choose_device(settings.device)
    placement = hardware.placement(exchange(hardware.card(device)))
    if placement == hardware.SHARED:
        # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"sennit-rank{index}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    group_store = PrefixStore(f"{namespace}/group", store)
    dist.init_process_group(backend, store=group_store, rank=index, world_size=world, timeout=timeout)
    outcome.data = hardware.describe(device, index)
    return Rank(index, world, device, backend, placement, settings, exchange)


def _serve(pipe: Connection) -> None:
    settings, namespace = pipe.recv()
    rank = None
    while True:
        step, outcome = pipe.recv(), Outcome()
        print(f"== {step}", flush=True)
        # It shows where a step hangs, and ends this process even if its supervisor is gone.
        faulthandler.dump_traceback_later(settings.seconds_for(step), exit=True)
        try:
            if rank is None:
                rank = _join(settings, namespace, outcome)
            else:
                rank.outcome = outcome
                STEPS[step].run(rank)
        except Exception as error:
            traceback.print_exc()
            outcome.problems.append(f"{type(error).__name__}: {error}")
            outcome.is_broken = True
        faulthandler.cancel_dump_traceback_later()
        pipe.send(outcome)


if __name__ == "__main__":
    faulthandler.enable()
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(Connection(int(sys.argv[1])))
    signal.raise_signal(signal.SIGKILL)  # the supervisor is gone, and an orderly end would wait for peers
