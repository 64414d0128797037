"""vLLM's worker for `vllm_two_ranks`. It shares a card if there is only one, and counts the calls."""

import collections
import ctypes
import functools
import os

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.platforms import current_platform
from vllm.utils.nccl import find_nccl_library
from vllm.v1.worker import gpu_worker

import sennit
from sennit.comm import Communicator
from sennit.integrations import _trial
from sennit.integrations._rebinding import wrap


def _accept_an_older_nccl():
    """vLLM drops its NCCL communicator if a function is missing, even one that only sleep mode calls."""
    library = ctypes.CDLL(find_nccl_library())
    NCCLLibrary.exported_functions = [f for f in NCCLLibrary.exported_functions if hasattr(library, f.name)]


class Worker(gpu_worker.Worker):
    def init_device(self):
        _accept_an_older_nccl()
        if torch.cuda.device_count() < 2:
            card = current_platform.device_id_to_physical_device_id(0)
            self.parallel_config.assigned_physical_gpu_ids = [card, card]
            # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"host{self.rank}", NCCL_NET="Socket", NCCL_GRAPH_REGISTER="0")
        super().init_device()

    def load_model(self, **options):
        self._times, self._calls = {}, collections.Counter()
        wrap(_trial._Trial, "_times", self._never_slower)
        super().load_model(**options)
        for name in ("all_reduce", "all_gather", "post_pre"):
            wrap(Communicator, name, functools.partial(self._count, name))
        wrap(
            get_tp_group().device_communicator.pynccl_comm,
            "all_reduce",
            functools.partial(self._count, "nccl"),
        )
        wrap(torch.cuda.CUDAGraph, "replay", functools.partial(self._count, "replay"))

    def observations(self):
        torch.cuda.synchronize()
        sennit.check()
        return {"times": self._times, "calls": dict(self._calls)}

    def _never_slower(self, measure, trial, comm, name, *rest):
        """The times are those of a card that other engines share, so they must not decide. The sums do."""
        ours, theirs = self._times[name] = measure(trial, comm, name, *rest)
        print(f"Measured: Sennit's {name} takes {ours:.1f} us, and vLLM's {theirs:.1f}", flush=True)
        return min(ours, theirs), theirs

    def _count(self, name, method, *arguments, **options):
        self._calls[f"captured {name}" if torch.cuda.is_current_stream_capturing() else name] += 1
        return method(*arguments, **options)
