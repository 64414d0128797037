"""Layers of a tensor-parallel MLP, each ending in one fused all-reduce and mHC boundary.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

It then runs them with the boundary sharded, so that each rank keeps only its own tokens' streams.
It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import functools
import os

import torch
import torch.distributed as dist

from sennit import mhc
from sennit.comm import Communicator

LAYERS, TOKENS, STREAMS, HIDDEN, INNER = 3, 8, 4, 1024, 840

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)  # every rank draws the whole model, and keeps a slice of the MLP
outputs = STREAMS * (STREAMS + 2)
weights = [
    tensor.to(device)  # fn, scale, base and norm_weight
    for tensor in (
        0.02 * torch.randn(outputs, STREAMS * HIDDEN),
        torch.full((3,), 0.1),
        torch.zeros(outputs),
        torch.ones(HIDDEN),
    )
]
up, down = (torch.randn(2, INNER, HIDDEN) / HIDDEN**0.5).to(device, torch.bfloat16)
embeddings = torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16)


def forward(post_pre, up, down, own=slice(None)):
    b = mhc.expand_pre(embeddings, *weights)
    b = b._replace(residual=b.residual[own], post_mix=b.post_mix[own], comb_mix=b.comb_mix[own])
    for _ in range(LAYERS):
        partial = torch.nn.functional.silu(b.y @ up.T) @ down
        b = post_pre(partial, b.residual, b.post_mix, b.comb_mix, *weights)
    return b.y.float()


with Communicator(device=device) as comm:
    mlp = [matrix.tensor_split(comm.world_size)[comm.rank] for matrix in (up, down)]
    y = forward(comm.post_pre, *mlp)
    tokens = torch.arange(TOKENS).tensor_split(comm.world_size)  # the shares need not be equal
    boundary = functools.partial(comm.post_pre_sharded, sizes=[len(share) for share in tokens])
    sharded = forward(boundary, *mlp, own=tokens[comm.rank])
    alone = forward(mhc.post_pre, up, down)
    error = max(float((each - alone).norm() / alone.norm()) for each in (y, sharded))
    both = torch.stack([y, sharded])
    alike = bool((comm.all_gather(both[None]) == both).all())
    comm.check()  # on a GPU, where a fault is known only once the calls have run
    if comm.rank == 0:
        print(f"{comm}\nthe same bits on every rank: {alike}\nrelative difference from one rank: {error:.1e}")

dist.destroy_process_group()
raise SystemExit(0 if alike and error < 2e-2 else 1)
