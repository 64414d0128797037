"""Each collective's backward pass is its adjoint, and the boundaries have the gradients of their parts."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mhc.cases import DISTINCT_NUMBERS, WEIGHTS, Result, each_form, each_tier, make_case
from mhc.gradients import NoGradient, assert_gradients_accurate, gradients, make_upstream
from sennit import mhc
from sennit.comm import Communicator

from .adjoints import Adjoint, ShardedGradients, on_each_rank
from .reference import FORMS, assert_errors, assert_same_bits, draw, each_dtype, total
from .shards import Uneven, each_split, make_shards


@each_dtype
@pytest.mark.parametrize(("name", "dim"), FORMS)
def test_each_collective_has_its_adjoint(make_group, device, name, dim, dtype):
    adjoint = Adjoint(name, draw(3, (6, 24), dtype, device), dim)
    assert_same_bits(make_group(device, 3).run(adjoint.run), adjoint.expected())


@each_split
@pytest.mark.parametrize("shape", [(None, 40), (3, None, 5)], ids=str)
def test_with_sizes_and_an_idle_rank(make_group, device, name, shape):
    call = Uneven(device, name, [4, 0, 7], shape)
    adjoint = Adjoint(name, call.xs, call.dim, call.sizes)
    assert_same_bits(make_group(device, 3).run(adjoint.run), adjoint.expected())


def test_a_rank_that_gets_no_gradient_still_takes_part(make_group):
    def body(comm):
        x = torch.ones(2, requires_grad=True)
        y = comm.all_gather(x)
        (NoGradient.apply(y) if comm.rank == 1 else y).sum().backward()
        return x.grad.tolist()

    assert make_group("cpu", 3).run(body) == [[2, 2]] * 3


def test_a_rank_that_skips_its_backward_pass_is_an_error(make_group):
    def body(comm):
        y = comm.all_gather(torch.ones(2, requires_grad=True))
        if comm.rank == 0:
            y.sum().backward()
        comm.all_gather(y)

    assert_errors(make_group("cpu", 2).attempt(body), "ranks disagree", "reduce_scatter")


def test_second_derivatives_and_torch_func(make_group):
    def body(comm):
        def loss(x):
            return comm.all_gather(x, sizes=[1, 2]).square().sum()

        x = torch.full((comm.rank + 1,), 3.0, requires_grad=True)
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        mapped = torch.func.grad(lambda batch: torch.vmap(loss)(batch).sum())(x.detach().expand(2, -1))
        return [set(each.flatten().tolist()) for each in (first, second, mapped)]

    assert make_group("cpu", 2).run(body) == [[{12}, {4}, {12}]] * 2


@each_tier
@each_form
def test_post_pre(make_group, device, hidden, shifted):
    group = make_group(device, 3)
    case = make_case(device, 5, hidden, shifted=shifted, numbers=DISTINCT_NUMBERS)
    xs, upstreams = (
        draw(3, case.x.shape, device=device),
        [make_upstream(case, "post_pre", seed=s) for s in range(3)],
    )
    summed = case.but(x=total(xs))
    right = on_each_rank(group, lambda rank: gradients(summed, "post_pre", upstreams[rank]))
    of_x = total([each["x"] for each in right])

    def body(comm):
        def run(case, op):
            return comm.post_pre(**case.arguments(op))

        return list(gradients(case.but(x=xs[comm.rank]), "post_pre", upstreams[comm.rank], run=run).values())

    assert_same_bits(group.run(body), [list((each | {"x": of_x}).values()) for each in right])


@each_tier
@each_form
def test_post_pre_sharded(make_group, device, hidden, shifted):
    group = make_group(device, 3)
    shards = make_shards(device, [4, 0, 7], hidden, shifted=shifted, numbers=DISTINCT_NUMBERS)
    problem = ShardedGradients(shards)
    right = on_each_rank(group, problem.expected)
    assert_same_bits(group.run(problem.run), right)


def test_the_ranks_gradients_together_are_those_of_the_whole_boundary(make_group):
    shards = make_shards("cpu", [4, 0, 7], 256, 4, torch.float32, shifted=True)
    problem = ShardedGradients(shards)
    ranks = [dict(zip(problem.names, each, strict=True)) for each in make_group("cpu", 3).run(problem.run)]

    def joined(parts, name):
        return (sum if name in (*WEIGHTS, "y") else torch.cat)([part[name] for part in parts])

    upstream = {name: joined(problem.upstreams, name) for name in problem.upstreams[0]}
    for own in ranks:
        got = {name: own[name] if name == "x" else joined(ranks, name) for name in problem.names}
        assert_gradients_accurate(shards.case.but(x=total(shards.xs)), "post_pre", upstream, got)


@pytest.mark.parametrize("used", ["residual", "comb_mix", "y"])
def test_a_rank_that_uses_one_output_of_a_sharded_boundary_takes_part_in_all(make_group, used):
    problem = ShardedGradients(make_shards("cpu", [4, 0, 7], 128))
    problem.upstreams[:2] = [{used: upstream[used]} for upstream in problem.upstreams[:2]]
    assert_same_bits(make_group("cpu", 3).run(problem.run), [problem.expected(rank) for rank in range(3)])


def test_only_the_weights_of_a_sharded_boundary_may_need_gradients(make_group):
    problem = ShardedGradients(make_shards("cpu", [4, 0, 7], 128), wanted=["fn", "base"])
    assert_same_bits(make_group("cpu", 3).run(problem.run), [problem.expected(rank) for rank in range(3)])


@pytest.mark.parametrize("quant", ["1x128", "1x32"])
def test_recording_changes_no_bit_and_no_layout(make_group, device, quant):
    for sizes in ([5], [2, 0, 3]):  # a lone rank loads the kernels that copy
        group, shards = make_group(device, len(sizes)), make_shards(device, sizes, 1024)
        right, whole = shards.expected(quant=quant), shards.case.but(x=total(shards.xs)).run(quant=quant)
        shards.case.fn.requires_grad_()

        def body(comm, shards=shards):
            arguments = shards.case.but(x=shards.xs[comm.rank]).arguments("post_pre")
            return shards.run(comm, quant=quant), Result(*comm.post_pre(**arguments, quant=quant))

        for pair, own in zip(group.run(body), right, strict=True):
            assert all(
                each.y.requires_grad and each.y_scale.stride() == own.y_scale.stride() for each in pair
            )
            assert_same_bits([each.map(torch.Tensor.detach) for each in pair], [own, whole])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(make_group, use_reentrant):
    shards = make_shards("cpu", [4, 0, 7], 128)

    def body(comm, wrap):
        own = shards.cases[comm.rank].map(lambda tensor: tensor.detach().requires_grad_())

        def layer(x, residual):
            x = comm.all_gather(comm.reduce_scatter(x.sin(), sizes=shards.sizes).sin(), sizes=shards.sizes)
            x = comm.post_pre(**shards.case.but(x=x).arguments("post_pre")).y
            b = comm.post_pre_sharded(
                **own.but(x=x, residual=residual).arguments("post_pre"), sizes=shards.sizes
            )
            return b.y, b.residual

        y, residual = wrap(layer, *wrap(layer, own.x, own.residual))
        (y.float().square().sum() + residual.sum()).backward()
        return own.x.grad, own.residual.grad, own.fn.grad

    def saving(layer, *inputs):
        return checkpoint(layer, *inputs, use_reentrant=use_reentrant)

    group = make_group("cpu", 3)
    right = group.run(lambda comm: body(comm, lambda layer, *inputs: layer(*inputs)))
    assert_same_bits(group.run(lambda comm: body(comm, saving)), right)


BOUNDARIES = ("post_pre", "post_pre_sharded")


@pytest.fixture
def lone(make_group):
    """A communicator of one rank, and the arguments of a boundary that autograd records."""
    case = make_case("cpu", 3, 128)
    case.x.requires_grad_()
    return make_group("cpu", 1).comms[0], case.arguments("post_pre")


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_gradient_of_a_cast_is_refused_and_zeros_beside_another_are_none(lone, name):
    comm, arguments = lone
    b = getattr(comm, name)(**arguments, quant="1x128")
    for cast in (b.y_fp8, b.y_scale):
        for outputs, fill in (([cast], torch.zeros_like), ([b.y, cast], torch.ones_like)):
            with pytest.raises(NotImplementedError, match="reached y_fp8 or y_scale"):
                torch.autograd.grad(outputs, arguments["x"], list(map(fill, outputs)), retain_graph=True)
    given = [torch.ones_like(b.y), torch.zeros_like(b.y_fp8), torch.zeros_like(b.y_scale)]
    ours = torch.autograd.grad(b[4:], arguments["x"], given)
    assert_same_bits(ours, torch.autograd.grad(mhc.post_pre(**arguments).y, arguments["x"], given[0]))


def test_a_backward_pass_that_one_rank_refuses_is_counted(make_group):
    shards = make_shards("cpu", [1, 2], 128)

    def body(comm):
        b = shards.run(comm, x=shards.xs[comm.rank].requires_grad_(), quant="1x128")
        if comm.rank == 0:
            with pytest.raises(NotImplementedError, match="reached y_fp8"):
                b.y_scale.sum().backward(retain_graph=True)
        b.y.sum().backward()

    assert_errors(make_group("cpu", 2).attempt(body), "after 1 empty or refused")


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_boundary_refuses_out_tangents_and_second_derivatives(lone, name):
    comm, arguments = lone
    boundary, x = getattr(comm, name), arguments["x"]
    for output in boundary(**arguments, out=mhc.Boundary(*Result()))[:5]:
        with pytest.raises(NotImplementedError, match="no backward pass"):
            output.sum().backward()
    (first,) = torch.autograd.grad(boundary(**arguments).y.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiated again"):
        first.sum().backward()
    for primal in (x, x.detach()):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            boundary(**arguments | {"x": forward_ad.make_dual(primal, x.detach())})


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_boundary_under_torch_func(lone, name):
    comm, arguments = lone

    def gradient_of(boundary):
        return torch.func.grad(lambda xs: torch.vmap(lambda x: boundary(**arguments | {"x": x}).y)(xs).sum())

    xs = torch.stack(draw(2, arguments["x"].shape))
    assert_same_bits(gradient_of(getattr(comm, name))(xs), gradient_of(mhc.post_pre)(xs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.complex64], ids=str)
def test_a_gather_of_a_type_that_cannot_be_summed_refuses_a_gradient(lone, dtype):
    result = lone[0].all_gather(torch.ones(4, dtype=dtype, requires_grad=True))
    with pytest.raises(NotImplementedError, match=f"all_gather of {dtype} has no backward pass"):
        result.backward(torch.ones_like(result))


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_backward_pass_needs_its_communicator(lone, how):
    (comm,), arguments = Communicator.local(["cpu"]), lone[1]
    outputs = [comm.all_reduce(arguments["x"]), *(getattr(comm, name)(**arguments).y for name in BOUNDARIES)]
    if how == "closed":
        comm.close()
    else:
        del comm
    for output in outputs:
        with pytest.raises(ValueError, match=r"^comm: it has been closed"):
            output.sum().backward()


def test_a_local_group_says_why_a_gathers_adjoint_does_not_fit(make_group):
    def body(comm):
        comm.all_gather(torch.ones(200, requires_grad=True)).sum().backward()

    outcomes = make_group("cpu", 2, max_bytes=1000).attempt(body)
    assert_errors(outcomes, "max_bytes", "1600", "Communicator.local", "backward pass of an all_gather")
