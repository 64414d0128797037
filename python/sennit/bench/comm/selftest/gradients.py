"""The step that checks each call's backward pass."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from sennit import mhc
from sennit.bench.comm import boundaries, operands
from sennit.bench.comm.selftest.cases import BOUNDARIES, SPLITTING, Cases
from sennit.bench.comm.selftest.rank import Rank
from sennit.bench.comm.separate import boundary
from sennit.bench.mhc.problem import Inputs, Problem
from sennit.comm import Communicator

_ADJOINTS = {"all_reduce": "all_reduce", "all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
_WIDTH = 1024
_ARGUMENTS = Inputs._fields[:8]
_TOLERANCE = 2e-2  # relative L2. The reference adds up the ranks' gradients of x in bf16.


def check(rank: Rank) -> None:
    with rank.communicator() as comm:
        cases = rank.cases()  # of integers, whose sums autograd too takes exactly
        splits = (cases.even(2), cases.with_idle_ranks()[0])
        for name, sizes in itertools.product(_ADJOINTS, splits):
            case, adjoint = cases.of(name, sizes, _WIDTH), cases.of(_ADJOINTS[name], sizes, _WIDTH)
            x = case.inputs[0].requires_grad_()
            (output,) = case.run(comm)
            assert output is not None
            ours = torch.autograd.grad(output, x, adjoint.inputs)
            rank.finish(comm)
            rank.expect_bits(f"the gradient of {case.name}", ours, adjoint.right)
        for name, sizes in itertools.product(BOUNDARIES, splits):
            _check_boundary(rank, comm, cases, name, sizes)


def _check_boundary(rank: Rank, comm: Communicator, cases: Cases, name: str, sizes: Sequence[int]) -> None:
    """Against the whole group's work, done on this rank, for the sum of all ranks' losses."""
    common, xs = cases.boundary_inputs(Problem(sum(sizes), _WIDTH))
    splits = name in SPLITTING
    rows = operands.slices(sizes) if splits else [slice(None)] * rank.world
    total = operands.total(xs).requires_grad_()
    group = [_leaves(boundaries.shard(common._replace(x=x), own)) for x, own in zip(xs, rows, strict=True)]
    results = [
        _outputs(boundary(mhc.post_pre, inputs, total[own])) for inputs, own in zip(group, rows, strict=True)
    ]
    if splits:
        y = torch.cat([outputs[-1] for outputs in results])
        results = [[*outputs[:-1], y] for outputs in results]
    upstream = [[cases.draw(output.shape, output.dtype) for output in outputs] for outputs in results]
    own = group[rank.index]
    right = torch.autograd.grad(
        [*itertools.chain(*results)], [total, *own[1:8]], [*itertools.chain(*upstream)]
    )

    result = boundary(getattr(comm, name), own, own.x, **(operands.sizes_option(sizes) if splits else {}))
    ours = torch.autograd.grad(_outputs(result), own[:8], upstream[rank.index])
    rank.finish(comm)
    errors = zip(_ARGUMENTS, map(operands.relative, ours, right), strict=True)
    rank.note(
        f"the gradients of {name} with {list(sizes)} tokens",
        [
            f"that of {argument} is off by {error:.1e}"
            for argument, error in errors
            if not error <= _TOLERANCE
        ],
    )


def _leaves(inputs: Inputs) -> Inputs:
    return Inputs._make(
        each.clone().requires_grad_() if isinstance(each, Tensor) else each for each in inputs
    )


def _outputs(result: mhc.Boundary) -> list[Tensor]:
    return [output for output in result if output is not None]
