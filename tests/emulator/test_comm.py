"""The collectives and the fused all-reduce, with ranks whose launches overlap on one emulated card."""

import contextlib
import functools

import pytest
import torch

from comm.reference import (
    DTYPES,
    assert_errors,
    assert_same_bits,
    call,
    draw,
    each_collective,
    expected,
    total,
)
from comm.shards import Uneven, each_split, make_shards
from mhc.cases import UE8M0_1X128, Result, make_case
from mhc.checks import assert_accurate
from sennit import pack
from sennit._runtime import native
from sennit.comm import Communicator, _communicator, _peers

from . import runner


class Group:
    def __init__(self, card, world):
        self.card = card
        self.comms = Communicator.local(["cpu"] * world, max_bytes=1 << 20, timeout=10)

    def attempt(self, body, *forced):
        """What body(comm) returned on each rank, or the error that it or the communicator gave."""

        def on_rank(comm):
            with self.card.current(comm.rank), pack.force(*forced) if forced else contextlib.nullcontext():
                result = body(comm)
            comm.check()
            return result

        return runner.together([functools.partial(on_rank, comm) for comm in self.comms])

    def run(self, body, *forced):
        outcomes = self.attempt(body, *forced)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


@pytest.fixture
def make_group(card, monkeypatch):
    monkeypatch.setattr(_communicator, "Peers", lambda _, *settings: _peers.Peers(card.device, *settings))
    card.resident = 2
    groups = []
    yield lambda world: groups.append(Group(card, world)) or groups[-1]
    for comm in (comm for group in groups for comm in group.comms):
        comm.close()


@each_collective
@pytest.mark.parametrize(("world", "shape"), [(2, (6, 2050)), (3, (15, 1401)), (8, (8, 520))])
def test_every_kernel(card, make_group, name, world, shape):
    """A rank starts its next call as soon as it has ended one, while its peers may still be in that."""
    group = make_group(world)
    calls = [(draw(world, shape, dtype, seed=i), -(i % 2)) for i, dtype in enumerate(DTYPES)]
    right = list(zip(*(expected(name, xs, dim) for xs, dim in calls), strict=True))
    assert card.kernels_of(f"comm.{name}")
    for kernel in card.kernels_of(f"comm.{name}"):
        got = group.run(
            lambda c: [call(c, name, xs[c.rank], dim) for xs, dim in calls], f"comm.{name}", kernel
        )
        assert card.launched[-1] == kernel
        assert_same_bits(got, right, kernel)


@each_collective
def test_one_resident_block_a_rank_and_a_registered_input(card, make_group, name):
    group, buffer = make_group(2), card.empty(2, 4500)
    card.resident = 1
    assert group.comms[0].register(buffer)
    kernel = f"comm_{name}_pull{'_one_shot' if name == 'all_reduce' else ''}"
    calls = [draw(2, buffer.shape, torch.float32, seed=seed) for seed in range(12)]

    def body(comm):
        """Rank 0 overwrites its buffer as soon as a call ends, when its peer must be done with it."""
        return [call(comm, name, xs[1] if comm.rank == 1 else buffer.copy_(xs[0])) for xs in calls]

    right = list(zip(*(expected(name, xs) for xs in calls), strict=True))
    assert_same_bits(group.run(body, f"comm.{name}", kernel), right)


def test_the_fused_all_reduce(card, make_group):
    shapes = ((2, (9, 1280, 4)), (3, (5, 264, 3)))
    for world, shape in shapes:
        group = make_group(world)
        for dtype in DTYPES:
            case, xs = make_case("cpu", *shape, dtype), draw(world, shape[:2], dtype)
            got = group.run(
                lambda c, case=case, xs=xs: c.post_pre(**case.but(x=xs[c.rank]).arguments("post_pre"))
            )
            summed = case.but(x=total(xs))
            assert_accurate(summed, Result(*got[0]))
            assert_same_bits(got, [summed.run()] * world)
    assert set(card.kernels_of("comm.post_pre")) <= set(card.launched)


def test_the_fused_all_reduce_with_ue8m0_scales(card, make_group):
    case, xs = make_case("cpu", 3, 392), draw(2, (3, 392))
    got = make_group(2).run(
        lambda c: c.post_pre(**case.but(x=xs[c.rank]).arguments("post_pre"), **UE8M0_1X128)
    )
    assert_same_bits(got, [case.but(x=total(xs)).run(**UE8M0_1X128)] * 2)


@each_split
def test_uneven_parts_and_idle_ranks(card, make_group, name):
    calls = [
        Uneven("cpu", name, [5, 0, 2], (None, 1001)),
        Uneven("cpu", name, [0, 0, 9], (3, None, 260), torch.float32),
        Uneven("cpu", name, [1, 700, 0], (7, None), torch.float16),
    ]
    group, right = make_group(3), list(zip(*(each.expected() for each in calls), strict=True))
    for kernel in card.kernels_of(f"comm.{name}"):
        got = group.run(lambda c: [each.run(c) for each in calls], f"comm.{name}", kernel)
        assert_same_bits(got, right, kernel)


@pytest.mark.parametrize("way", ["", "_pull"])
@pytest.mark.parametrize(
    ("sizes", "hidden", "dtype", "options"),
    [
        ([2, 3], 400, "bf16", {"quant": "1x32"}),
        ([3, 0, 1], 272, "fp16", {"quant": "1x128", "return_y": False}),
        ([1, 0, 0, 0, 10], 4096, "fp32", {}),  # so many bytes that y is staged
    ],
)
def test_the_sharded_boundary(card, make_group, way, sizes, hidden, dtype, options):
    shards = make_shards("cpu", sizes, hidden, 4, DTYPES[["bf16", "fp16", "fp32"].index(dtype)])
    kernel = f"comm_post_pre_sharded_portable_{dtype}{way}"
    got = make_group(len(sizes)).run(lambda c: shards.run(c, **options), "comm.post_pre_sharded", kernel)
    assert len(card.launched) == len(sizes)
    assert card.launched.count("comm_post_pre_sharded_idle") == sizes.count(0)
    assert_same_bits(got, shards.expected(**options))


def test_a_sharded_boundary_in_steps(card, make_group):
    shards = make_shards("cpu", [3, 0, 2], 264, 3)
    got = make_group(3).run(lambda c: shards.run(c, quant="1x128"))
    assert_same_bits(got, shards.expected(quant="1x128"))


def test_ranks_whose_sizes_differ_get_an_error_and_no_y(make_group):
    shards, outputs = [make_shards("cpu", sizes, 272) for sizes in ([2, 0], [1, 1])], []
    outcomes = make_group(2).attempt(lambda c: outputs.append(shards[c.rank].run(c)))
    assert_errors(outcomes, "ranks disagree", "with sizes [2, 0]")
    assert [output.y.isnan().all() for output in outputs] == [True] * 2


@pytest.mark.parametrize("op", ["post_pre", "post_pre_sharded"])
def test_fused_ranks_that_disagree_say_so_whichever_block_is_late(card, make_group, op):
    """A rank that finds the mismatch must still send its header, or its peer waits out the timeout."""
    cases = [make_case("cpu", tokens, 1280) for tokens in (2, 3)]
    shards = [make_shards("cpu", [tokens] * 2, 272) for tokens in (2, 1)]
    card.resident = 8

    def body(comm):
        if op == "post_pre":
            return comm.post_pre(**cases[comm.rank].arguments(op))
        return shards[comm.rank].run(comm)

    for seed in range(25):
        runner.seed(seed)
        assert_errors(make_group(2).attempt(body), "ranks disagree")


@pytest.mark.parametrize("kernel", ["push_one_shot", "pull_two_shot"])
def test_ranks_that_disagree_get_an_error_and_no_sum(make_group, kernel):
    x, outputs = torch.ones(3000), []
    outcomes = make_group(3).attempt(
        lambda c: outputs.append(c.all_reduce(x[: 2000 if c.rank == 1 else None])),
        "comm.all_reduce",
        f"comm_all_reduce_{kernel}",
    )
    assert_errors(outcomes, "ranks disagree", "rank 1 called")
    assert [output.isnan().all() for output in outputs] == [True] * 3


@pytest.mark.parametrize("kernel", ["push_one_shot", "pull_two_shot"])
def test_the_card_counts_empty_calls(make_group, kernel):
    x, group, forced = torch.ones(8), make_group(2), ("comm.all_reduce", f"comm_all_reduce_{kernel}")

    def after_empty_calls(count):
        return lambda c: [c.all_reduce(given) for given in [x[:0]] * count(c) + [x]][-1]

    assert_same_bits(group.run(after_empty_calls(lambda c: 2), *forced), [2 * x] * 2)
    assert_errors(group.attempt(after_empty_calls(lambda c: c.rank), *forced), "after 1 empty")


def test_peers_on_other_cards_are_probed(card, monkeypatch):
    other = native.Device(native.ROCM, (card.device.device_id + 1) % 3)
    ranks = [_peers.Peers(device, rank, 2, 64, 10) for rank, device in enumerate((card.device, other))]
    handles = [peers.handle for peers in ranks]
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_P2P_DISABLE", "1")
        with pytest.raises(_peers.UnsupportedError, match="NCCL_P2P_DISABLE=1"):
            ranks[0].connect(handles)
    ranks[0].connect(handles)
    assert card.launched == ["comm_probe"]
    for peers in ranks:
        peers.destroy()


def test_a_rank_that_never_comes_is_named(make_group):
    outcomes = make_group(3).attempt(lambda c: c.rank == 1 or c.all_reduce(torch.ones(8)))
    assert_errors(outcomes[::2], "rank 1")


def test_ranks_compare_a_call_that_moves_no_data(card, make_group):
    agree = torch.ops.sennit.sennit_comm_agree
    group = make_group(2)
    group.run(lambda c: agree(torch.ones(8), c._peers.id, 0, 0))
    assert card.launched == card.kernels_of("comm.agree") * 2
    assert_errors(group.attempt(lambda c: agree(torch.ones(8 + c.rank), c._peers.id, 0, 0)), "ranks disagree")


def test_another_librarys_output_is_spoilt_after_a_failure_alone(make_group):
    group, out = make_group(2), torch.ones(9000)

    def spoil(comm):
        torch.ops.sennit.sennit_comm_spoil(out[1:-1], comm._peers.id)

    group.run(spoil)
    assert out.eq(1).all()
    assert_errors(group.attempt(lambda c: c.all_reduce(torch.ones(1 + c.rank))), "ranks disagree")
    group.attempt(spoil)
    assert out.isnan().tolist() == [False, *[True] * 8998, False]
