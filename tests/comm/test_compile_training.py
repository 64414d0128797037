"""Sizes that change, and backward passes, under torch.compile.

Rank 0 compiles and rank 1 does not, so a call that is dropped, repeated or moved is a disagreement.
"""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mhc.cases import UE8M0_1X128
from sennit import mhc
from sennit.comm import Communicator

from .processes import spawn
from .reference import assert_same_bits
from .shards import make_shards

pytestmark = pytest.mark.compile


def on_rank_0(function, backend, other):
    """`function` compiled there, and `other` elsewhere."""
    torch._dynamo.reset()
    torch._inductor.config.fx_graph_cache = False  # its key does not cover how Sennit orders the calls
    return torch.compile(function, fullgraph=True, backend=backend) if dist.get_rank() == 0 else other


def tensors_of(case):
    return [case.x, case.residual, case.post_mix, case.comb_mix, case.fn, case.scale, case.base]


def step(comm, sizes, x, *others):
    joined = comm.all_gather(2 * comm.reduce_scatter(x, sizes=sizes), sizes=sizes)
    return comm.post_pre_sharded(joined, *others, sizes=sizes, quant="1x128")


def compilations_for_changing_sizes(max_bytes, trains):
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    function = on_rank_0(step, counter, step)
    with Communicator(device="cpu", max_bytes=max_bytes, timeout=60) as comm:
        for sizes in ([2, 3], [5, 6], [7, 2], [3, 0], [4, 1], [6, 6], [0, 5], [0, 9], [9, 4]):
            inputs = tensors_of(make_shards("cpu", sizes, 128).cases[comm.rank])
            inputs[0].requires_grad_(trains)
            results = []
            for each in (function, step):
                b = each(comm, sizes, *inputs)
                gradient = torch.autograd.grad(b.y, inputs[0], torch.ones_like(b.y)) if trains else ()
                results.append([tensor.detach() for tensor in (*b, *gradient)])
            assert_same_bits(*results, f"{sizes}")
            counts.append(counter.frame_count)
    return counts


def on_both_routes_and_in_training():
    return [
        compilations_for_changing_sizes(*each) for each in ((1 << 20, False), (0, False), (1 << 20, True))
    ]


def test_new_sizes_need_no_new_compilation():
    """PyTorch itself compiles again when a size first changes, and for a tensor with no rows."""
    assert spawn(2, on_both_routes_and_in_training)[0] == [[1, 2, 2, 2, 2, 2, 3, 3, 3]] * 3


def layer(comm, sizes, x, residual, post_mix, comb_mix, *weights):
    """Each kind of call, on branches that a compiler could take in any order. Its arithmetic is exact."""
    comm.all_gather(x[:1])  # its result is not used, but the peers are waiting for it
    left = comm.all_gather(2 * comm.reduce_scatter(x, sizes=sizes), sizes=sizes)
    b = comm.post_pre_sharded(left, residual, post_mix, comb_mix, *weights, sizes=sizes)
    c = comm.post_pre_sharded(x, b.residual, b.post_mix, b.comb_mix, *weights, sizes=sizes, quant="1x32")
    whole = [comm.all_gather(each, sizes=sizes) for each in (c.residual, c.post_mix, c.comb_mix)]  # not its y
    return comm.post_pre(comm.all_reduce(b.y), *whole, *weights).y


def train(function, comm, sizes, device):
    inputs = [each.requires_grad_() for each in tensors_of(make_shards(device, sizes, 128).cases[comm.rank])]
    y = function(comm, sizes, *inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, y.detach())


def checkpointed(*arguments):
    return checkpoint(layer, *arguments, use_reentrant=False)


SAVES_NOTHING = functools.partial(create_selective_checkpoint_contexts, [])


def selectively_checkpointed(*arguments):
    return checkpoint(layer, *arguments, use_reentrant=False, context_fn=SAVES_NOTHING)


def compiled_beside_eager(function, backend, lists, budget=1.0):
    """With max_bytes between the sizes of the calls, so that both routes are in one graph."""
    torch._functorch.config.activation_memory_budget = budget
    function = on_rank_0(function, backend, layer)
    with Communicator(device="cpu", max_bytes=2048, timeout=60) as comm:
        for sizes in lists:
            assert_same_bits(
                train(function, comm, sizes, "cpu"), train(layer, comm, sizes, "cpu"), f"{sizes}"
            )
    return True


def test_inductor_keeps_both_passes_in_order_on_a_busy_rank_and_an_idle_one():
    assert spawn(2, compiled_beside_eager, layer, "inductor", [[2, 3], [0, 9]]) == [True] * 2


def in_each_way_of_saving_memory():
    ways = ((checkpointed, 1.0), (selectively_checkpointed, 1.0), (layer, 0.1))
    return [compiled_beside_eager(function, "aot_eager", [[2, 3]], budget) for function, budget in ways]


def test_the_compiler_recomputes_no_collective():
    assert spawn(2, in_each_way_of_saving_memory) == [[True] * 3] * 2


def test_a_compiled_sharded_boundary_fills_out(make_group, device):
    (comm,), shards = make_group(device, 1).comms, make_shards(device, [5], 256)
    (right,) = shards.expected(**UE8M0_1X128)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def fill(out):
        comm.post_pre_sharded(**shards.cases[0].arguments("post_pre"), sizes=[5], **UE8M0_1X128, out=out)

    out = right.blank()
    fill(mhc.Boundary(*out))
    assert_same_bits(out, right)


@pytest.mark.gpu
def test_both_passes_on_a_gpu(make_group):
    (comm,) = make_group("cuda", 1).comms
    compiled = torch.compile(checkpointed, fullgraph=True)
    assert_same_bits(train(compiled, comm, [5], "cuda"), train(layer, comm, [5], "cuda"))
