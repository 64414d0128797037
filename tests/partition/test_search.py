"""A search says when it routed nothing, and every rank reaches one choice."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from sennit import partition
from sennit.partition import _search

from .support import batch, transformer

on_the_cpu = pytest.mark.parametrize("ranks", ["cpu"], indirect=True)


def search(parts, step, model, **options):
    for part in parts:
        part.release()
    return partition.search(step, model, **{"sizes": [parts[0].sm_count], "steps": 1, "warmup": 0} | options)


def trainer(model, device):
    return lambda: model(batch(device)).sum().backward()


@pytest.mark.parametrize("why", ["no backward", "another model", "no route"])
def test_a_search_that_routed_nothing_says_so(why, device, parts):
    model, total = transformer(device, 1), sum(part.sm_count for part in parts)
    step = {
        "no backward": lambda: model(batch(device)),
        "another model": trainer(transformer(device, 1), device),
        "no route": trainer(model, device),
    }[why]
    with pytest.raises(ValueError, match=r"^step: nothing was routed"):
        search(parts, step, model, route=(lambda *_: []) if why == "no route" else None)
    assert partition.available(device) == total


def test_work_that_the_caller_puts_on_a_partition_counts_as_routed(device, parts):
    model, chosen = transformer(device, 1), []

    def step():
        for part in chosen:
            with part.stream:
                torch.zeros(1, device=device)

    def route(comm_part, _):
        chosen.append(comm_part)
        return [partition.Handle(chosen.clear)]

    assert len(search(parts, step, model, route=route).trials) == 2


def sharded(device, shape=(2,)):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    return fully_shard(transformer(device, 1), mesh=mesh)


def fsdp2_by_default(device, parts):
    model = sharded(device)
    with pytest.raises(ValueError, match=r"^model: nothing was routed, since this FSDPSequential is sharded"):
        search(parts, trainer(model, device), model)


@on_the_cpu
def test_a_search_of_an_fsdp2_model_says_that_it_routes_nothing(ranks):
    ranks(fsdp2_by_default)


def ddp_that_does_not_reduce(device, parts):
    ddp = DistributedDataParallel(transformer(device, 1))
    with ddp.no_sync(), pytest.raises(ValueError, match="nothing was routed to the partition for comm"):
        search(parts, trainer(ddp, device), ddp)


def test_a_step_that_reduces_no_bucket_says_so(ranks):
    ranks(ddp_that_does_not_reduce)


def opposite_timings(device, parts, kind):
    """Alone, rank 0 would choose no split, and rank 1 the split."""
    model, options = transformer(device, 1), {}
    if kind == "group":
        options["group"] = dist.group.WORLD
    elif kind == "wrapped DDP":
        model = nn.Sequential(DistributedDataParallel(model))
    else:
        model = sharded(device, kind)
        options["route"] = lambda _, part: [partition.route_backward(model[1], part)]
        model(batch(device))  # leaves the parameters gathered
    times = iter([[1, 3], [4, 2]][dist.get_rank()])
    with mock.patch.object(_search, "_milliseconds", lambda step, _: step() or next(times)):
        return search(parts, trainer(model, device), model, **options)


@on_the_cpu
@pytest.mark.parametrize("kind", [(2,), (2, 1), "wrapped DDP", "group"], ids=str)
def test_all_ranks_reach_one_choice(ranks, kind):
    first, second = ranks(opposite_timings, kind)
    assert first == second
    assert [trial.milliseconds for trial in first.trials] == [4, 3]


def unlike_searches(device, parts):
    ddp, rank = DistributedDataParallel(transformer(device, 1)), dist.get_rank()
    with pytest.raises(ValueError, match=r"^sizes: the ranks differ"):
        search(parts, pytest.fail, ddp, steps=1 + rank)
    with pytest.raises(ValueError, match="are free" if rank else "the ranks differ"):
        search(parts, pytest.fail, ddp, sizes=[10_000 if rank else 1])


def test_ranks_that_would_make_different_trials_all_fail(ranks):
    ranks(unlike_searches)
