"""Sizes, the sharded boundary and gradients through torch.distributed. Two ranks sum alike in any order."""

import itertools

import pytest
import torch
import torch.distributed as dist

import sennit
from mhc.cases import UE8M0_1X128, Result, make_case
from mhc.gradients import gradients, make_upstream
from sennit import mhc
from sennit.comm import Communicator

from .adjoints import Adjoint, ShardedGradients
from .groups import capture
from .processes import spawn
from .reference import DTYPES, FORMS, assert_same_bits, draw, total
from .shards import SPLITS, Uneven, make_shards
from .test_fallback import BACKENDS

PAST_MAX_BYTES = 600
CASTS = ({}, {"quant": "1x128"}, {"quant": "1x32", "return_y": False}, UE8M0_1X128)


def check_sizes(comm):
    """Returns the routes that it took."""
    device, routes = comm.device.type, []
    lists = ([0, 0], [1, 2], [40, 0], [1, 40], [20, 20])
    for name, sizes, (dtype, shape) in itertools.product(
        SPLITS, lists, zip(DTYPES, [(None, 9), (3, None, 3), (5, None)], strict=True)
    ):
        call = Uneven(device, name, sizes, shape, dtype)
        right, x = call.expected()[comm.rank], call.xs[comm.rank]
        routes.append(comm.route(x, call.dim, sizes=sizes))
        is_plain = sizes[0] == sizes[1] and comm.rank == 0
        assert_same_bits(call.run(comm, sizes=None if is_plain else sizes), right, f"{name} {sizes} {shape}")
        call.xs[comm.rank] = torch.stack([x, x], -1)[..., 0]
        call.dim -= x.dim()
        assert_same_bits(call.run(comm, out=right.new_empty(*right.shape, 2)[..., 0]), right, "strided")
    raw = torch.arange(1600, device=device).remainder(127).to(torch.uint8).view(100, 16)
    for dtype in (torch.float8_e8m0fnu, torch.int16, torch.complex64):
        own = raw.view(dtype).split([99, 1])[comm.rank]
        assert_same_bits(comm.all_gather(own, sizes=[99, 1]), raw.view(dtype))
    return routes


def check_sharded(comm):
    for sizes, cast in itertools.product(([3, 0], [1, 4], [2, 2], [0, 0]), CASTS):
        shards = make_shards(comm.device.type, sizes, 256, shifted=sizes[0] == 1)
        right = shards.expected(**cast)[comm.rank]
        ours = shards.run(comm, **cast)
        assert_same_bits(ours, right, f"{sizes} {cast}")
        assert not cast or ours.y_scale.stride() == right.y_scale.stride()
        out = right.blank()
        shards.run(comm, **cast, out=mhc.Boundary(*out))
        assert_same_bits(out, right, f"{sizes} {cast} into out")


def check_gradients(comm):
    device = comm.device.type
    adjoints = [Adjoint(name, draw(2, (20, 30), device=device), dim) for name, dim in FORMS]
    for name, sizes in itertools.product(SPLITS, ([9, 0], [2, 3])):
        adjoints.append(Adjoint(name, Uneven(device, name, sizes, (None, 100)).xs, 0, sizes))
    for (
        adjoint
    ) in adjoints:  # the gather of [2, 3] is direct where there is such a route, and its adjoint not
        assert_same_bits(adjoint.run(comm), adjoint.expected()[comm.rank], f"{adjoint.name} {adjoint.sizes}")
    for sizes in ([3, 0], [1, 4]):
        problem = ShardedGradients(make_shards(device, sizes, 256))
        assert_same_bits(problem.run(comm), problem.expected(comm.rank), f"{sizes}")
    case = make_case(device, 3, 256)
    xs, upstream = draw(2, case.x.shape, device=device), make_upstream(case, "post_pre")
    right = gradients(case.but(x=total(xs)), "post_pre", upstream)
    ours = gradients(
        case.but(x=xs[comm.rank]),
        "post_pre",
        upstream,
        run=lambda own, op: comm.post_pre(**own.arguments(op)),
    )
    assert_same_bits(list(ours.values()), list((right | {"x": 2 * right["x"]}).values()))


def replayed_calls(sizes):
    return [*(Uneven("cuda", name, sizes, (None, 200)) for name in SPLITS), make_shards("cuda", sizes, 256)]


def check_replay(comm):
    calls = [*replayed_calls([5, 0]), *replayed_calls([2, 7])]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph, outputs = capture(lambda: [call.run(comm) for call in calls])
    for seed in range(3):
        generator = torch.Generator("cuda").manual_seed(seed)
        for x in (x for call in calls for x in call.xs):
            x.normal_(generator=generator)
        graph.replay()
        assert_same_bits(outputs, [call.expected()[comm.rank] for call in calls], "replayed")


def check_disagreements(device, max_bytes):
    rank = dist.get_rank()
    sizes, other = [9, 0], [8, 1]
    pairs = [
        (Uneven(device, name, (sizes, other)[rank], (None, 100)).run, [f"with sizes {sizes}", f"{other}"])
        for name in SPLITS
    ]
    pairs.append(
        (make_shards(device, (sizes, other)[rank], 256).run, ["post_pre_sharded", f"with sizes {other}"])
    )
    shards = make_shards(device, sizes, 256)
    for casts in ((CASTS[0], CASTS[1]), (CASTS[1], CASTS[3]), (CASTS[2], {"quant": "1x32"})):
        pairs.append((lambda comm, casts=casts: shards.run(comm, **casts[rank]), []))
    for run, phrases in pairs:
        comm = Communicator(device=device, max_bytes=max_bytes, timeout=30)
        with (
            pytest.raises(RuntimeError, match="ranks disagree") as caught,
            comm,
        ):  # on a GPU its end may raise
            run(comm)
        assert all(phrase in str(caught.value) for phrase in phrases), caught.value


def check_refusals_count_once(comm):
    """Or the ranks, of which one is refused and the other empty, would then disagree."""
    device = comm.device.type
    call, shards = Uneven(device, "reduce_scatter", [9, 0], (None, 100)), make_shards(device, [9, 0], 256)
    wrong = mhc.Boundary(*Result(y=shards.case.x[:2]))
    for name, refused in (
        ("x", lambda: call.run(comm, sizes=[9, 1])),
        ("dim", lambda: comm.all_gather(call.xs[0], 2, sizes=[9, 1])),
        ("residual", lambda: shards.run(comm, sizes=[8, 1])),
        ("out.y", lambda: shards.run(comm, out=wrong)),
    ):
        if comm.rank == 0:
            with pytest.raises(ValueError, match=f"^{name}: "):
                refused()
        else:
            comm.all_reduce(call.xs[0][:0])
        assert_same_bits(call.run(comm), call.expected()[comm.rank])


def everything(device):
    routes = []
    for max_bytes in (0, PAST_MAX_BYTES):
        with Communicator(device=device, max_bytes=max_bytes, timeout=30) as comm:
            routes.append(check_sizes(comm))
            check_sharded(comm)
            check_gradients(comm)
            check_refusals_count_once(comm)
            if device == "cuda":
                check_replay(comm)
        check_disagreements(device, max_bytes)
    return routes


def test_with_no_direct_route_and_past_max_bytes(device):
    first, second = spawn(2, everything, device, backend=BACKENDS[device])
    assert first == second
    assert [set(routes) for routes in first] == [{"distributed"}, {"direct", "distributed"}]


def replay_other_sizes():
    """Their parts are padded to one length, so NCCL itself sees no difference."""
    spoilt, rank = [], dist.get_rank()
    for max_bytes, index in itertools.product((0, PAST_MAX_BYTES), range(3)):
        calls = [replayed_calls(sizes)[index] for sizes in ([5, 2], [2, 5])]
        with Communicator(device="cuda", max_bytes=max_bytes, timeout=30) as comm:
            calls[0].run(comm)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph, output = [capture(lambda call=call: call.run(comm)) for call in calls][rank]
            graph.replay()
            torch.cuda.synchronize()
            with pytest.raises(RuntimeError, match="ranks disagree"):
                sennit.check()
        spoilt.append(bool((output.y if isinstance(output, Result) else output).isnan().all()))
    return spoilt


@pytest.mark.gpu
def test_replays_of_different_sizes_through_nccl_disagree():
    assert spawn(2, replay_other_sizes, backend="nccl") == [[True] * 6] * 2


def three_ranks():
    with Communicator(device="cpu", max_bytes=0, timeout=30) as comm:
        for name in SPLITS:
            call = Uneven("cpu", name, [2, 0, 5], (3, None, 4))
            call.xs = [x.mul(4).round().add(0.0) for x in call.xs]  # their sums are exact in any order
            assert_same_bits(call.run(comm), call.expected()[comm.rank], name)
    return True


def test_an_idle_rank_between_two_others():
    assert spawn(3, three_ranks) == [True] * 3
