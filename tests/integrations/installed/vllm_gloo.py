"""What vLLM's communicator for CUDA asks of NCCL, over Gloo."""

import torch
from torch import distributed


class Nccl:
    disabled, nccl_version = False, 0

    def __init__(self, group, device):
        self.group, self.rank, self.world_size = group, group.rank(), group.size()

    def all_reduce(self, x):
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self.group)
        return total

    def all_gather(self, out, x, sizes=None):
        parts = [None] * self.world_size
        distributed.all_gather_object(parts, x.clone(), self.group)
        torch.cat(parts, out=out)

    def reduce_scatter(self, out, x, sizes=None):
        out.copy_(self.all_reduce(x).split(sizes or len(out))[self.rank])

    all_gatherv, reduce_scatterv = all_gather, reduce_scatter
    group_start = group_end = destroy = lambda _: None
