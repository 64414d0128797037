"""Calls on ranks that hold different numbers of rows: their inputs, and what they should give."""

import contextlib
import itertools

import pytest
import torch

from mhc.cases import PER_TOKEN, Result, make_case
from mhc.gpu import need_hopper_kernels
from sennit import pack

from .reference import draw, expected, total

SPLITS = ("all_gather", "reduce_scatter")
each_split = pytest.mark.parametrize("name", SPLITS)

SHARDED_KERNELS = ("sm90_pair", "sm90_push", "sm90_pull", "portable_bf16", "portable_bf16_pull")


def sharded_kernel(kernel):
    """A context that forces it."""
    if kernel.startswith("sm90"):
        need_hopper_kernels()
    return pack.force("comm.post_pre_sharded", f"comm_post_pre_sharded_{kernel}")


def width_for(kernel, tuned):
    """One for which `mhc.post_pre` takes the kernel's tier, and so has its bits."""
    return tuned + 16 * kernel.startswith("portable")


class Uneven:
    """A gather or a scatter. `shape` has None for the dimension that is split."""

    def __init__(self, device, name, sizes, shape, dtype=torch.bfloat16, seed=0):
        self.name, self.sizes, self.dim = name, list(sizes), shape.index(None)
        whole = [sum(sizes) if length is None else length for length in shape]
        self.xs = draw(len(sizes), whole, dtype, device, seed)
        if name == "all_gather":
            parts = self.xs[0].split(self.sizes, self.dim)
            self.xs = [part.clone(memory_format=torch.contiguous_format) for part in parts]

    def run(self, comm, **options):
        return getattr(comm, self.name)(self.xs[comm.rank], self.dim, **{"sizes": self.sizes} | options)

    def expected(self):
        return expected(self.name, self.xs, self.dim, self.sizes)


class Shards:
    """A sharded boundary of `case`. Each rank has tensors of its own, so no call makes an aligned copy."""

    def __init__(self, case, sizes, seed=0):
        self.case, self.sizes = case, list(sizes)
        self.xs = draw(len(sizes), case.x.shape, case.x.dtype, case.x.device, seed)
        self.slices = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        self.cases = [
            case.rows(rows).map(torch.clone, PER_TOKEN).but(x=x)
            for rows, x in zip(self.slices, self.xs, strict=True)
        ]

    def run(self, comm, **options):
        arguments = self.cases[comm.rank].arguments("post_pre") | {"sizes": self.sizes} | options
        return Result(*comm.post_pre_sharded(**arguments))

    def expected(self, **options):
        whole = self.case.but(x=total(self.xs)).run(**options)
        return [Result(*(tensor[rows] for tensor in whole[:4]), *whole[4:]) for rows in self.slices]


def make_shards(device, sizes, hidden, *arguments, seed=0, **settings):
    return Shards(make_case(device, sum(sizes), hidden, *arguments, seed=seed, **settings), sizes, seed)


class Form:
    """One of the ways in which a call with sizes can run."""

    def __init__(self, device, name, way):
        self.device, self.name, self.way = device, name, way
        self.sizes = [5, 0] if way == "sm90_pair" else [3, 0, 6]
        self.world = len(self.sizes)

    def __str__(self):
        return f"{self.device}-{self.name}-{self.way}"

    def make(self, sizes=None, seed=0):
        sizes = sizes or self.sizes
        if self.name in SPLITS:
            width = {"small": 104, "large": 150_000}[self.way]
            return Uneven(self.device, self.name, sizes, (None, width), seed=seed)
        streams = 3 if self.way == "launches" else 4
        return make_shards(self.device, sizes, width_for(self.way, 1024), streams, seed=seed)

    def forced(self):
        return sharded_kernel(self.way) if self.way in SHARDED_KERNELS else contextlib.nullcontext()


def forms_on(device):
    ways = (*SHARDED_KERNELS, "launches") if device == "cuda" else ("only",)
    splits = itertools.product(SPLITS, ("small", "large") if device == "cuda" else ("small",))
    return [Form(device, *pair) for pair in (*splits, *(("post_pre_sharded", way) for way in ways))]
