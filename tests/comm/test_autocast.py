"""Under autocast the fused boundaries convert the sum to the streams' type, as the separate calls do."""

import pytest
import torch

from mhc.cases import Result

from .reference import assert_errors, assert_same_bits, total
from .shards import make_shards

SIZES = [2, 0, 3]


def mixed_shards():
    shards = make_shards("cpu", SIZES, 64, 4, torch.float32)
    shards.xs = [x.bfloat16() for x in shards.xs]
    shards.cases = [case.but(x=x) for case, x in zip(shards.cases, shards.xs, strict=True)]
    return shards


@pytest.mark.parametrize("records", [False, True])
def test_the_bits_are_those_of_the_separate_calls(make_group, records):
    shards = mixed_shards()
    summed = total(shards.xs).float().requires_grad_()
    right = shards.case.but(x=summed).run()
    right.y.sum().backward()

    def body(comm):
        x = shards.xs[comm.rank].requires_grad_(records)
        with torch.autocast("cpu"):
            whole = comm.post_pre(**shards.case.but(x=x).arguments("post_pre"))
            own = shards.run(comm)
        if records:
            (own.y.sum() * (comm.rank == 0)).backward()
        return Result(*whole).y.detach(), own.y.detach(), x.grad

    gradient = summed.grad.bfloat16() if records else None
    assert_same_bits(make_group("cpu", 3).run(body), [(right.y.detach(), right.y.detach(), gradient)] * 3)


@pytest.mark.parametrize("records", [False, True])
def test_without_autocast_the_types_must_agree(make_group, records):
    shards = mixed_shards()
    for x in shards.xs:
        x.requires_grad_(records)
    assert_errors(make_group("cpu", 3).attempt(shards.run), "residual: expected bfloat16", kind=TypeError)
