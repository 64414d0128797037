"""Restarts, timeouts and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from sennit.comm import Communicator

from .processes import spawn
from .test_commands import torchrun


def test_a_group_that_torchrun_restarts_connects_and_leaves_no_keys():
    printed = torchrun(Path(__file__).with_name("restarted.py"), options=["--max-restarts", "1"])
    assert printed.count("attempt 1: sum 2, keys []") == 2, printed


def keys_left():
    dist.barrier()
    keys = [key for key in dist.group.WORLD.get_group_store().list_keys() if "sennit" in key]
    dist.barrier()
    return keys


def come_and_go():
    for max_bytes in (1024, 0):
        with Communicator(device="cpu", max_bytes=max_bytes) as comm:
            comm.register(torch.ones(4))
            comm.all_reduce(torch.ones(4))
            assert keys_left()
        Communicator(device="cpu", max_bytes=max_bytes)  # and is dropped
    with pytest.raises(ValueError, match="max_bytes"):
        Communicator(device="cpu", max_bytes=1 + dist.get_rank())
    return keys_left()


def test_communicators_leave_no_keys_in_the_store():
    assert spawn(3, come_and_go) == [[]] * 3


def miss_one_set_up():
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            Communicator(device="cpu", timeout=0.1)
    dist.barrier()
    with Communicator(device="cpu", timeout=30) as comm:
        return comm.all_reduce(torch.ones(())).item()


def test_a_set_up_that_one_rank_missed_does_not_spoil_the_next():
    assert spawn(2, miss_one_set_up) == [2, 2]


def wait_by_default():
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    with Communicator(group, "cpu") as comm:
        if comm.rank == 0:
            with pytest.raises(RuntimeError, match=r"timeout of 1\.5 s"):
                comm.all_reduce(torch.ones(1))
    return True


def test_the_default_timeout_is_the_groups():
    assert spawn(2, wait_by_default) == [True] * 2


def signal_soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()


def interrupt(max_bytes):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if dist.get_rank() == 0:
        signal_soon(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            Communicator(device="cpu", timeout=1000)
    dist.barrier()
    with Communicator(device="cpu", max_bytes=max_bytes, timeout=1000) as comm:
        if comm.rank == 0:
            signal_soon(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(torch.ones(1))
        dist.barrier()
        with pytest.raises(RuntimeError, match="rank 0 was interrupted"):
            comm.all_reduce(torch.ones(1))
    return True


@pytest.mark.parametrize("max_bytes", [1024, 0], ids=["direct", "distributed"])
def test_ctrl_c_ends_a_wait_on_the_cpu(max_bytes):
    assert spawn(2, interrupt, max_bytes) == [True] * 2


def test_a_process_ends_while_a_daemon_thread_waits():
    program = """if True:
        import threading, time, torch
        from sennit.comm import Communicator
        comms = Communicator.local(["cpu"] * 2)
        threading.Thread(target=comms[0].all_reduce, args=(torch.ones(1),), daemon=True).start()
        time.sleep(0.3)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=50)


def handle_a_signal():
    """Rank 1 comes only once rank 0's handler has run."""
    with Communicator(device="cpu", timeout=30) as comm:

        def handler(*_):
            with pytest.raises(RuntimeError, match="this thread is waiting"):
                comm.all_reduce(torch.ones(1))
            dist.barrier()

        if comm.rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            signal_soon(signal.SIGUSR1)
        else:
            dist.barrier()
        return comm.all_reduce(torch.ones(1)).item()


def test_a_handler_that_raises_nothing_runs_and_the_wait_goes_on():
    assert spawn(2, handle_a_signal) == [2, 2]
