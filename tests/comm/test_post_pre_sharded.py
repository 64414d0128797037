"""The sharded boundary gives the bits of all_reduce followed by mhc.post_pre."""

import functools
import itertools

import pytest
import torch

from mhc.cases import (
    CASTS,
    DISTINCT_NUMBERS,
    EPS_OUTSIDE,
    PER_TOKEN,
    Result,
    each_form,
    make_case,
)
from mhc.gpu import has_tuned_boundary, launches_of, need_hopper_kernels
from sennit import mhc
from sennit.bench.comm.green_contexts import disjoint_streams

from .groups import gpu_streams
from .reference import assert_errors, assert_same_bits, each_dtype
from .shards import SHARDED_KERNELS, Form, Shards, make_shards, sharded_kernel, width_for

# On Hopper, for bf16 and 4 streams. The last is no multiple of 16, so it takes several launches.
each_width = pytest.mark.parametrize("hidden", [2048, 1008, 1000], ids=["tuned", "portable", "launches"])


def check(group, shards, **options):
    right = shards.expected(**options)
    outputs = group.run(lambda comm: shards.run(comm, **options))
    assert_same_bits(outputs, right, f"{shards.case.x.shape} in {shards.sizes} with {options} [rank][field]")
    for ours in outputs:
        assert ours.y_scale is None or ours.y_scale.stride() == right[0].y_scale.stride()


def splits_of(tokens, world):
    """As evenly as may be, all on the last rank, and with every other rank idle."""

    def among(ranks):
        shares = dict(zip(ranks, map(len, torch.arange(tokens).tensor_split(len(ranks))), strict=True))
        return tuple(shares.get(rank, 0) for rank in range(world))

    return sorted({among(range(world)), among([world - 1]), among(range(0, world, 2))})


@each_width
@pytest.mark.parametrize("world", range(1, 9))
def test_any_number_of_ranks_and_tokens(make_group, device, world, hidden):
    group = make_group(device, world)
    for tokens in (1, 0, 9, *((8 * world, 65, 300) if device == "cuda" else ())):
        case = make_case(device, tokens, hidden)
        for sizes in splits_of(tokens, world):
            check(group, Shards(case, sizes), **CASTS[0] if tokens % 2 else {})


@each_width
@each_form
@pytest.mark.parametrize("return_y", [False, True])
def test_every_option(make_group, device, hidden, shifted, return_y):
    sizes = [4, 0, 9] if shifted else [2, 3]
    shards = make_shards(device, sizes, hidden, shifted=shifted, norm=shifted, numbers=DISTINCT_NUMBERS)
    group = make_group(device, len(sizes))
    for cast in CASTS:
        check(group, shards, **cast, return_y=return_y)


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("kernel", SHARDED_KERNELS)
def test_every_kernel_with_every_cast(make_group, kernel, shifted):
    for sizes in ([1, 0], [9, 17]) if kernel == "sm90_pair" else ([0, 1, 0], [9, 0, 11, 1, 8, 2, 0, 3]):
        group = make_group("cuda", len(sizes))
        shards = make_shards("cuda", sizes, width_for(kernel, 7168 if shifted else 1024), shifted=shifted)
        for options in ({}, *CASTS, *(cast | {"return_y": False} for cast in CASTS)):
            right = shards.expected(**options)
            with sharded_kernel(kernel):
                outputs = group.run(lambda comm, shards=shards, options=options: shards.run(comm, **options))
            assert_same_bits(outputs, right, f"{sizes} with {options} [rank][field]")


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [256, 768, 2560, 2880])
@pytest.mark.parametrize("sizes", [[3, 14], [9, 0, 11, 1], [200, 300, 0, 250]], ids=str)
def test_widths_of_a_few_slices(make_group, sizes, hidden):
    group, shards = make_group("cuda", len(sizes), max_bytes=8 << 20), make_shards("cuda", sizes, hidden)
    for options in ({}, *CASTS):
        check(group, shards, **options)


@each_width
def test_eps_outside_sqrt(make_group, device, hidden):
    check(make_group(device, 2), make_shards(device, [3, 2], hidden, numbers=EPS_OUTSIDE | {"rms_eps": 1.0}))


@each_dtype
@pytest.mark.parametrize(("hidden", "streams"), [(7168, 4), (37, 3)])
def test_every_type_and_an_odd_width(make_group, device, dtype, hidden, streams):
    check(make_group(device, 4), make_shards(device, [2, 0, 1, 3], hidden, streams, dtype), quant="1x128")


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[700, 300], [256] * 4], ids=["uneven", "even"])
def test_a_batch_of_megabytes(make_group, sizes):
    check(make_group("cuda", len(sizes), max_bytes=16 << 20), make_shards("cuda", sizes, 7168), quant="1x128")


def test_without_sizes_the_tokens_are_split_evenly(make_group, device):
    shards = make_shards(device, [2, 2, 2], 1024)
    outputs = make_group(device, 3).run(lambda comm: shards.run(comm, sizes=None if comm.rank else [2] * 3))
    assert_same_bits(outputs, shards.expected())


@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_the_first_of_several_leading_dimensions_is_split(make_group, device, cast):
    case = make_case(device, 15, 1024, shifted=True).map(lambda rows: rows.unflatten(0, (5, 3)), PER_TOKEN)
    check(make_group(device, 3), Shards(case, [1, 4, 0]), **cast)


def test_a_boundary_takes_what_the_last_returned(make_group, device):
    shards = make_shards(device, [3, 0, 6], 1024)
    weights = [getattr(shards.case, name) for name in ("fn", "scale", "base", "norm_weight")]

    def layers(boundary, b, x):
        for _ in range(4):
            b = boundary(x, b.residual, b.post_mix, b.comb_mix, *weights)
            x = b.y
        return b

    group = make_group(device, 3)
    right = group.run(lambda comm: layers(comm.post_pre, shards.case, shards.xs[comm.rank]))

    def sharded(comm):
        boundary = functools.partial(comm.post_pre_sharded, sizes=shards.sizes)
        return layers(boundary, shards.cases[comm.rank], shards.xs[comm.rank])

    for ours, whole, rows in zip(group.run(sharded), right, shards.slices, strict=True):
        assert_same_bits([ours.residual, ours.y], [whole.residual[rows], whole.y])


def test_it_fills_out_and_makes_what_that_lacks(make_group, device):
    group, shards = make_group(device, 3), make_shards(device, [2, 0, 3], 1024)
    right = shards.expected(quant="1x128")
    outs = [result.blank() for result in right]
    outs[2] = Result(post_mix=outs[2].post_mix, y=outs[2].y)
    outputs = group.run(lambda comm: shards.run(comm, quant="1x128", out=mhc.Boundary(*outs[comm.rank])))
    assert_same_bits(outputs, right)
    for given, returned in zip(outs, outputs, strict=True):
        assert all(ours is tensor for ours, tensor in zip(returned, given, strict=True) if tensor is not None)


SCALE_LAYOUTS = {
    "rows": lambda like: like.new_empty(like.shape),
    "columns": lambda like: like.new_empty(like.shape[::-1]).T,
    "wide rows": lambda like: like.new_empty(len(like), 64)[:, : like.shape[1]],
    "neither": lambda like: like.new_empty(*like.shape, 2)[..., 0],
}


@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
def test_scales_of_any_layout(make_group, device, layout):
    for sizes in ([5], [2, 0, 3]):  # a lone rank loads the kernels that copy
        group, shards = make_group(device, len(sizes)), make_shards(device, sizes, 1024)
        for cast in CASTS:
            right = shards.expected(**cast)
            outs = [mhc.Boundary(*Result(y_scale=SCALE_LAYOUTS[layout](each.y_scale))) for each in right]
            group.run(lambda c, shards=shards, cast=cast, outs=outs: shards.run(c, **cast, out=outs[c.rank]))
            assert_same_bits([out.y_scale for out in outs], [each.y_scale for each in right])


def test_the_residual_is_not_updated_in_place(make_group, device):
    (comm,), shards = make_group(device, 1).comms, make_shards(device, [3], 1024)
    own = shards.cases[0].residual
    for residual in (own, own[:]):
        with pytest.raises(ValueError, match=r"^out\.residual: overlaps residual; a collective"):
            shards.run(comm, out=mhc.Boundary(*Result(residual=residual)))
    assert torch.equal(own, shards.case.residual)


REFUSALS = {
    "terms": (lambda case: {"x": (case.residual, case.post_mix)}, TypeError, "x"),
    "one token": (lambda case: {"x": case.x[0]}, ValueError, "x"),
    "an uneven split": (lambda case: {"sizes": None}, ValueError, "x"),
    "too few sizes": (lambda case: {"sizes": [5]}, ValueError, "sizes"),
    "another sum": (lambda case: {"sizes": [2, 4]}, ValueError, "(x|sizes)"),
    "another share": (lambda case: {"sizes": [1, 4]}, ValueError, "residual"),
    "no residual": (lambda case: {"residual": None}, TypeError, "residual"),
    "y for its own": (lambda case: {"out": mhc.Boundary(*Result(y=case.x[:2].clone()))}, ValueError, "out.y"),
    "an unwanted cast": (lambda case: {"out": mhc.Boundary(*Result(y_fp8=case.x))}, ValueError, "out.y_fp8"),
    "no output": (lambda case: {"return_y": False}, ValueError, "return_y"),
}


@pytest.mark.parametrize("recorded", [False, True], ids=["inference", "recorded"])
@pytest.mark.parametrize("what", REFUSALS)
def test_a_wrong_call_is_refused_by_name_and_counted_once(make_group, what, recorded):
    change, kind, name = REFUSALS[what]
    shards = make_shards("cpu", [2, 3], 128)
    shards.case.fn.requires_grad_(recorded)

    def body(comm):
        if comm.rank == 0:
            with pytest.raises(kind, match=f"^{name}: "):
                shards.run(comm, **change(shards.cases[0]))
        shards.run(comm)

    assert_errors(make_group("cpu", 2).attempt(body), "after 1 empty or refused")


def test_an_empty_batch_counts_as_one_empty_call(make_group, device):
    empty, shards = (make_shards(device, sizes, 1024) for sizes in ([0, 0], [2, 0]))
    outcomes = make_group(device, 2).attempt(lambda c: [each.run(c) for each in (empty, shards)[c.rank :]])
    assert_errors(outcomes, "after 1 empty")


DIFFERENT_OUTPUTS = {
    "a cast": ({}, CASTS[0]),
    "y": (CASTS[0], CASTS[0] | {"return_y": False}),
    "groups": (CASTS[1], CASTS[2]),
    "format": (CASTS[0], CASTS[2]),
    "scales of one size": (CASTS[0], CASTS[1]),
}


@each_width
@pytest.mark.parametrize("what", DIFFERENT_OUTPUTS)
def test_ranks_that_ask_for_different_outputs(make_group, device, hidden, what):
    shards, options = make_shards(device, [2, 0, 3], hidden), DIFFERENT_OUTPUTS[what]
    outcomes = make_group(device, 3).attempt(lambda comm: shards.run(comm, **options[comm.rank == 1]))
    assert_errors(outcomes, "ranks disagree")


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [7168, 1008], ids=["tuned", "portable"])
@pytest.mark.parametrize("sizes", [[4, 4], [0, 9, 1], [8] * 8], ids=str)
def test_it_is_one_launch_at_decoding_sizes(make_group, sizes, hidden):
    group, shards = make_group("cuda", len(sizes)), make_shards("cuda", sizes, hidden)
    tier = "sm90" if hidden % 256 == 0 and has_tuned_boundary() else "portable"
    if tier == "sm90":
        need_hopper_kernels()  # Blackwell takes steps
    for comm, options in itertools.product(group.comms[:2], ({}, CASTS[0])):
        (name,) = launches_of(functools.partial(shards.run, comm, **options))
        assert name.startswith(f"comm_post_pre_sharded_{tier if sizes[comm.rank] else 'idle'}")


@pytest.mark.gpu
@pytest.mark.parametrize("way", [*SHARDED_KERNELS, "launches"])
def test_ranks_with_unequal_sms(make_group, way):
    second_half = disjoint_streams(gpu_streams()[0].device, 2)[1]
    group, form = (
        make_group("cuda", 2, streams=[gpu_streams()[0], second_half]),
        Form("cuda", "post_pre_sharded", way),
    )
    for sizes in ([90, 10], [3, 120], [0, 40], [40, 0]):
        with form.forced():
            check(group, form.make(sizes), quant="1x128")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["sm90_pair", "sm90_push", "sm90_pull"])
def test_a_row_too_long_for_shared_memory(make_group, kernel):
    shards = make_shards("cuda", [2, 1], 32768)
    right, group = shards.expected(quant="1x32"), make_group("cuda", 2)
    with sharded_kernel(kernel):
        assert_same_bits(group.run(lambda comm: shards.run(comm, quant="1x32")), right)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["sm90_pair", "sm90_push", "sm90_pull"])
def test_blocks_that_get_no_sm_until_others_have_left(make_group, kernel):
    """Each has a token that the peer waits for, so those that wait for the peer's must make room."""
    streams = disjoint_streams(gpu_streams()[0].device, 2)
    group, shards = make_group("cuda", 2, streams=streams, timeout=0.2), make_shards("cuda", [70, 70], 2048)
    right, others = shards.expected(quant="1x128"), [torch.cuda.Stream() for _ in range(8)]
    torch.cuda._sleep(1)  # loads its kernel

    def body(comm):
        return [shards.run(comm, quant="1x128") for _ in range(3)]

    with sharded_kernel(kernel):
        graphs, outputs = group.capture(body)
    for stream in others:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)  # one thread leaves its SM too few registers for a block
    group.replay(graphs)
    torch.cuda.current_stream().synchronize()
    assert not any(stream.query() for stream in others)
    group.run(lambda comm: None)
    assert_same_bits(outputs, [[own] * 3 for own in right])
