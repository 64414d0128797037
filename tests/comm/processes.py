"""Ranks that are real processes, with a default process group."""

import multiprocessing
import os
import socket
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

KILLED = "killed"
_PATIENCE = 120

# One import of PyTorch serves every rank of every test.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "sennit.comm", "sennit.mhc", "sennit.partition", "pytest", "hypothesis"]
)


def spawn(world, body, *arguments, backend="gloo"):
    """What body(*arguments) returned in each rank's process, or KILLED. The group's store lives here."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    ranks = []
    try:
        for rank in range(world):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_main, args=(theirs, address, backend, rank, world, body, arguments)
            )
            process.start()
            theirs.close()
            ranks.append((process, ours))
        deadline = time.monotonic() + _PATIENCE
        outcomes = [_receive(process, pipe, deadline) for process, pipe in ranks]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
        del store
    failures = [f"rank {rank}: {text}" for rank, (returned, text) in enumerate(outcomes) if not returned]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def die():
    os.kill(os.getpid(), 9)


def _receive(process, pipe, deadline):
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        return False, "it hangs"
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return (True, KILLED) if process.exitcode == -9 else (False, f"it ended with {process.exitcode}")


def _main(pipe, address, backend, rank, world, body, arguments):
    # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"host{rank}")
    torch.set_num_threads(1)
    try:
        timeout = timedelta(seconds=_PATIENCE / 2)
        store = dist.TCPStore(*address, timeout=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
        pipe.send((True, body(*arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(_PATIENCE)  # peers may still need this rank's memory
