"""vLLM's communicator for the CPU, with the two collectives by which tokens reach other ranks' experts."""

import torch
from torch import distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    ca_comm = None

    def all_gatherv(self, tensors, dim=0, sizes=None):
        parts = [None] * self.world_size
        distributed.all_gather_object(parts, tensors, self.cpu_group)
        return [torch.cat(each, dim) for each in zip(*parts, strict=True)]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]
