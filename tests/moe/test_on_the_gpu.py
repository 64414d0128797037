"""Launches, graphs, partitions and the sanitizer."""

import pytest
import torch

from fp8.cases import E4M3, assert_same_bits
from fp8.groups import check_each_layout
from mhc.cases import bits
from mhc.gpu import capture, green_stream, launches_of
from sennit import moe

from . import checks
from .cases import random_case, random_layers

pytestmark = pytest.mark.gpu


def rank_of_a_layer(tokens):
    """Its x and logits, and a call that routes them and runs 8 of 16 experts and a shared one."""
    case = random_case("mxfp4", tokens, 8, 1024, 288, shared=random_layers("128x128-e8m0", 1, 1024, 256))
    arguments, logits = case.arguments("cuda"), torch.randn(tokens, 16, device="cuda")

    def run():
        ids, shares = moe.route(logits, top_k=6)
        return moe.experts(**arguments | {"ids": ids, "shares": shares, "first_expert": 8})

    return arguments["x"], logits, run


@pytest.mark.parametrize("tokens", [1, 64])
def test_routing_is_one_launch_and_the_experts_three(tokens):
    *_, run = rank_of_a_layer(tokens)
    run()
    assert len(launches_of(run)) == 4


@pytest.mark.parametrize(("tokens", "replays"), [(16, 10_000), (700, 200)])
def test_replays_with_changing_routing_match_eager_calls(tokens, replays):
    x, logits, run = rank_of_a_layer(tokens)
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


def test_on_a_partition_of_8_sms():
    *_, run = rank_of_a_layer(300)
    expected, stream = run(), green_stream(8)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert_same_bits(run(), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "check",
    [
        checks.each_scoring,
        checks.each_format,
        checks.a_shared_expert_of_another_width_and_format,
        check_each_layout,
    ],
    ids=lambda check: check.__name__,
)
def test_each_kernel_stays_within_its_tensors(check):
    check("cuda", E4M3)
