"""Small calls for compute-sanitizer. It runs one kernel at a time, so the group has one rank."""

import contextlib

import pytest
import torch

from mhc.cases import each_tier, make_case

from .reference import assert_same_bits, call, draw, each_collective, each_kernel
from .shards import SHARDED_KERNELS, each_split, sharded_kernel, width_for

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


@each_collective
def test_every_collective_kernel(make_group, name):
    (comm,), (x,) = make_group("cuda", 1).comms, draw(1, (3, 1667))
    for forced in each_kernel("cuda", name):
        with forced:
            assert_same_bits(call(comm, name, x.cuda(), -1).cpu(), x)
    comm.check()


@each_split
def test_every_kernel_with_sizes(make_group, name):
    (comm,), (x,) = make_group("cuda", 1).comms, draw(1, (3, 7, 239))
    for forced in each_kernel("cuda", name):
        with forced:
            assert_same_bits(call(comm, name, x.cuda(), 1, sizes=[7]).cpu(), x)
    comm.check()


@pytest.mark.parametrize("way", [*(kernel for kernel in SHARDED_KERNELS if "pair" not in kernel), "launches"])
def test_the_sharded_boundary(make_group, way):
    case = make_case("cpu", 11, 1000 if way == "launches" else width_for(way, 1024)).map(torch.Tensor.cuda)
    (comm,), right = make_group("cuda", 1).comms, case.run(quant="1x128")
    with contextlib.nullcontext() if way == "launches" else sharded_kernel(way):
        ours = comm.post_pre_sharded(**case.arguments("post_pre"), sizes=[11], quant="1x128")
    assert_same_bits([tensor.cpu() for tensor in ours], [tensor.cpu() for tensor in right])
    comm.check()


@each_tier
def test_the_fused_boundary(make_group, hidden):
    (comm,), case = make_group("cuda", 1).comms, make_case("cpu", 11, hidden).map(torch.Tensor.cuda)
    ours, right = comm.post_pre(**case.arguments("post_pre")), case.run()
    assert_same_bits(ours.y.cpu(), right.y.cpu())
    comm.check()
