"""Backward passes to run on a group, and what they should give. They launch few of PyTorch's kernels."""

import torch

from mhc.gradients import gradients, inputs_of, make_upstream

from .reference import call, draw, expected, total

ADJOINTS = {"all_reduce": "all_reduce", "all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


def on_each_rank(group, compute):
    """compute(rank), on a GPU by that rank's SMs. It loads the kernels that the rank will choose."""
    if group.streams is None:
        return [compute(rank) for rank in range(group.world)]
    results = []
    for rank, stream in enumerate(group.streams):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            results.append(compute(rank))
    torch.cuda.synchronize()
    return results


class Adjoint:
    def __init__(self, name, xs, dim=0, sizes=None):
        self.name, self.xs, self.dim, self.sizes = name, xs, dim, sizes
        self.upstreams = [
            draw(1, y.shape, y.dtype, y.device, seed=1 + rank)[0]
            for rank, y in enumerate(expected(name, xs, dim, sizes))
        ]

    def run(self, comm):
        x = self.xs[comm.rank].detach().requires_grad_()
        y = call(comm, self.name, x, self.dim, **{"sizes": self.sizes} if self.sizes else {})
        return torch.autograd.grad(y, x, self.upstreams[comm.rank])[0]

    def expected(self):
        return expected(ADJOINTS[self.name], self.upstreams, self.dim, self.sizes)


class ShardedGradients:
    """Those of `names`, as a list. Each rank has gradients for its own outputs, and one of its own for y."""

    def __init__(self, shards, wanted=None):
        self.shards, self.names = shards, wanted or inputs_of(shards.case, "post_pre")
        self.upstreams = [make_upstream(own, "post_pre", seed=rank) for rank, own in enumerate(shards.cases)]

    def run(self, comm):
        def boundary(case, op):
            return comm.post_pre_sharded(**case.arguments(op), sizes=self.shards.sizes)

        own, upstream = self.shards.cases[comm.rank], self.upstreams[comm.rank]
        return list(gradients(own, "post_pre", upstream, self.names, boundary).values())

    def expected(self, rank):
        x = total(self.shards.xs)
        of_y = total([upstream.get("y", torch.zeros_like(x)) for upstream in self.upstreams])
        parts = [
            gradients(own.but(x=x[rows]), "post_pre", upstream | {"y": of_y[rows]}, self.names)
            for own, rows, upstream in zip(self.shards.cases, self.shards.slices, self.upstreams, strict=True)
        ]
        return [
            torch.cat([part["x"] for part in parts]) if name == "x" else parts[rank][name]
            for name in self.names
        ]
