"""Launches, graphs, partitions and the sanitizer."""

from functools import partial

import pytest
import torch

from fp8 import groups
from fp8.cases import E4M3, assert_same_bits
from fp8.kernels import check_with, each_kernel
from mhc.cases import bits
from mhc.gpu import capture, green_stream, launches_of
from sennit import moe

from . import checks
from .cases import random_case, random_layers

pytestmark = pytest.mark.gpu


def rank_of_a_layer(tokens, name="mxfp4", **options):
    """Its x and logits, and a call that routes them and runs 8 of 16 experts and a shared one."""
    case = random_case(name, tokens, 8, 2048, 288, shared=random_layers("128x128-e8m0", 1, 2048, 256))
    arguments, logits = case.arguments("cuda"), torch.randn(tokens, 16, device="cuda")

    def run():
        ids, shares = moe.route(logits, top_k=6)
        return moe.experts(**arguments | {"ids": ids, "shares": shares, "first_expert": 8}, **options)

    return arguments["x"], logits, run


@pytest.mark.parametrize("tokens", [1, 64])
def test_routing_is_one_launch_and_the_experts_three(tokens):
    *_, run = rank_of_a_layer(tokens)
    run()
    assert len(launches_of(run)) == 4


def check_replays(name, tokens, replays):
    x, logits, run = rank_of_a_layer(tokens, name)
    graph, result = capture(run)
    mismatches = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(replays):
        x.normal_()
        logits.normal_()
        graph.replay()
        mismatches += (bits(result) != bits(run())).sum()
    assert result.isfinite().all()
    assert result.any()
    assert mismatches.item() == 0


@pytest.mark.parametrize(("tokens", "replays"), [(1, 1000), (16, 10_000), (40, 1000), (700, 200)])
def test_replays_with_changing_routing_match_eager_calls(tokens, replays):
    check_replays("mxfp4", tokens, replays)


@each_kernel("moe.experts")
def test_each_kernel_of_the_experts_replays(kernel):
    check_with("moe.experts", kernel, [partial(check_replays, "128x128-fp32", each, 20) for each in (3, 200)])


@pytest.mark.parametrize("tokens", [2, 64, 300])
def test_on_a_partition_of_8_sms(tokens):
    *_, run = rank_of_a_layer(tokens, batch_invariant=True)
    expected, stream = run(), green_stream(8)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert_same_bits(run(), expected)


@each_kernel("moe.experts")
def test_each_kernel_of_the_experts(kernel):
    check_with("moe.experts", kernel, [partial(check, "cuda", E4M3) for check in checks.OF_EXPERTS])


@each_kernel("fp8.grouped_mm")
def test_each_kernel_of_the_grouped_product(kernel):
    of_groups = (
        groups.check_each_layout,
        groups.check_each_size_of_group,
        groups.check_that_a_gpu_gives_nan_for_unsound_offsets,
    )
    check_with("fp8.grouped_mm", kernel, [partial(check, "cuda", E4M3) for check in of_groups])


@pytest.mark.sanitize
@each_kernel("moe.experts")
def test_each_product_stays_within_its_tensors(kernel):
    cases = [random_case(name, 70, 3, 288, 160) for name in ("mxfp4", "128x128-fp32", "32x32-e8m0")]
    cases += [random_case("mxfp4", 3, 2, 1568, 32, shared=random_layers("128x128-e8m0", 1, 1568, 160))]
    check_with("moe.experts", kernel, [partial(checks.assert_is_right, case, "cuda") for case in cases])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "check", [checks.each_scoring, groups.check_each_layout], ids=lambda check: check.__name__
)
def test_the_other_kernels_stay_within_their_tensors(check):
    check("cuda", E4M3)
