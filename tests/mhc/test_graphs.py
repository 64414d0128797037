"""A replay is a fresh run, whatever else has been captured, run or destroyed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .cases import BOUNDARY_OPS, OPS, PORTABLE, TUNED, each_form, each_half, each_tier, make_case
from .checks import assert_accurate, assert_same_bits, differs
from .gpu import capture, has_tuned_boundary, launches_of

pytestmark = pytest.mark.gpu


def mismatches_in_replays(case, body, replays):
    graph, replayed = capture(body)
    mismatches = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(replays):
        case.redraw()
        graph.replay()
        mismatches += differs(replayed, body())
    return mismatches.item(), replayed


@each_half
@each_form
@pytest.mark.parametrize("hidden", [4096, 7168])
@pytest.mark.parametrize("tokens", [1, 64, 200, 1025, 4096])
def test_500_replays_equal_eager_calls(tokens, hidden, shifted, dtype):
    case = make_case("cuda", tokens, hidden, dtype=dtype, shifted=shifted)
    mismatches, last = mismatches_in_replays(case, case.run, 500)
    assert mismatches == 0
    assert_accurate(case, last)


@each_half
@each_tier
@pytest.mark.parametrize("op", OPS)
def test_every_op_replays(op, hidden, dtype):
    case = make_case("cuda", 67, hidden, dtype=dtype)
    options = {"quant": "1x128"} if op in BOUNDARY_OPS else {}
    mismatches, last = mismatches_in_replays(case, lambda: case.run(op, **options), 20)
    assert mismatches == 0
    assert_accurate(case, last, op)


@each_form
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7168), (64, 4096), (1025, 7168), (64, PORTABLE)])
def test_a_chain_of_calls_that_feed_each_other(tokens, hidden, shifted):
    """Each launch overlaps its predecessor's end, and reuses memory that the one before freed."""
    case = make_case("cuda", tokens, hidden, shifted=shifted)

    def model(between=lambda: None):
        state = case.run("expand_pre")
        for _ in range(8):
            between()
            state = case.but(
                x=state.y,
                residual=state.residual,
                post_mix=state.post_mix,
                comb_mix=state.comb_mix,
                pre_mix=state.pre_mix if shifted else None,
            ).run()
        between()
        return case.but(residual=state.residual).run("head")._replace(comb_mix=state.comb_mix)

    mismatches, last = mismatches_in_replays(case, model, 20)
    assert mismatches == 0
    assert last.y.isfinite().all()
    assert_same_bits(last, model(between=torch.cuda.synchronize))


def capture_in_a_fresh_process():
    cases = [make_case("cuda", 65, hidden) for hidden in (TUNED, PORTABLE)]
    graph, results = capture(lambda: [(case, op, case.run(op)) for case in cases for op in OPS])
    for _ in range(2):
        for case in cases:
            case.redraw()
        graph.replay()
        for case, op, result in results:
            assert_same_bits(result, case.run(op))


def test_capture_as_the_first_call_of_a_process():
    root = str(Path(__file__).parents[__name__.count(".")])
    script = f"import sys; sys.path.append({root!r}); import {__name__} as t; t.capture_in_a_fresh_process()"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("second", ["graph", "eager"])
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 4096), (8, 7168), (200, 4096), (1025, 7168), (64, PORTABLE)]
)
def test_two_at_once_on_two_streams(tokens, hidden, second):
    """Both graphs are captured on one stream. The eager calls then run on that very stream."""
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    cases = [make_case("cuda", tokens, hidden, seed=seed) for seed in (1, 2)]
    graphs, results = zip(
        *(capture(lambda case=case: [case.run() for _ in range(4)], streams[1]) for case in cases),
        strict=True,
    )
    main = torch.cuda.current_stream()
    mismatches = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(25):
        for case in cases:
            case.redraw()
        torch.cuda._sleep(1_000_000)  # both streams wait behind this, and so start together
        for stream in streams:
            stream.wait_stream(main)
        with torch.cuda.stream(streams[0]):
            graphs[0].replay()
        with torch.cuda.stream(streams[1]):
            if second == "graph":
                graphs[1].replay()
            else:
                for out in results[1]:
                    cases[1].run(out=out)
        for stream in streams:
            main.wait_stream(stream)
        for case, four in zip(cases, results, strict=True):
            expected = case.run()
            for result in four:
                mismatches += differs(result, expected)
    assert mismatches.item() == 0


def test_parallel_branches_of_one_graph():
    cases = [make_case("cuda", 8, 4096, seed=seed) for seed in range(3)]
    outs = [case.run().poison() for case in cases]
    branches = [torch.cuda.Stream() for _ in cases]

    def fork_and_join():
        trunk = torch.cuda.current_stream()
        for case, out, branch in zip(cases, outs, branches, strict=True):
            branch.wait_stream(trunk)
            with torch.cuda.stream(branch):
                case.run(out=out)
        for branch in branches:
            trunk.wait_stream(branch)

    graph, _ = capture(fork_and_join, torch.cuda.Stream())
    for _ in range(20):
        for case in cases:
            case.redraw()
        graph.replay()
        assert not torch.stack(
            [differs(out, case.run()) for case, out in zip(cases, outs, strict=True)]
        ).any()


@each_tier
def test_a_small_graph_survives_a_large_call(hidden):
    small = make_case("cuda", 8, hidden)
    graph, replayed = capture(small.run)
    large = make_case("cuda", 16384, hidden, seed=1)
    before = large.run()
    torch.cuda.empty_cache()
    bystanders = [torch.full((1 << size,), 7, dtype=torch.uint8, device="cuda") for size in range(9, 25)]
    small.redraw()
    graph.replay()
    assert_same_bits(replayed, small.run())
    assert_same_bits(large.run(), before)
    assert all(bool((tensor == 7).all()) for tensor in bystanders)


def test_states_of_destroyed_graphs_are_reused_by_other_shapes():
    """Each round leases more barrier states than one of the library's allocations holds."""
    shapes = [(1, 1024), (200, 7168), (9, 4096), (65, 9216), (130, 2048)]
    cases = [make_case("cuda", *shape) for shape in shapes]
    expected = [case.run() for case in cases]
    survivor, survived = capture(cases[1].run)

    def many_calls(first):
        mismatches = torch.zeros((), dtype=torch.long, device="cuda")
        for i in range(first, first + 500):
            which = i % len(cases)
            result = cases[which].run()
            mismatches += (result.comb_mix != expected[which].comb_mix).sum()
        return mismatches

    for first in range(3):
        graph, mismatches = capture(lambda first=first: many_calls(first))
        for _ in range(2):
            graph.replay()
            assert mismatches.item() == 0
        del graph, mismatches
        survived.poison()
        survivor.replay()
        assert_same_bits(survived, expected[1])


@pytest.mark.parametrize("tokens", [1, 16, 65, 1025, 4096, 32768])
def test_the_tuned_call_is_one_kernel_and_no_memset(tokens):
    shifted = make_case("cuda", tokens, 4096, shifted=True)
    normal = shifted.but(pre_mix=None)
    tier = "mhc_sm90" if has_tuned_boundary() else "mhc_portable"
    for body in (
        normal.run,
        shifted.run,
        lambda: normal.run(quant="1x128"),
        lambda: normal.run(quant="1x32"),
    ):
        launches = launches_of(body)
        assert len(launches) == 1, launches
        assert launches[0].startswith(tier)


@each_tier
@pytest.mark.parametrize("op", OPS)
def test_every_op_is_one_kernel(op, hidden):
    case = make_case("cuda", 33, hidden)
    tuned = hidden == TUNED and has_tuned_boundary()
    launches = launches_of(lambda: case.run(op))
    assert len(launches) == 1, launches
    assert launches[0].startswith("mhc_sm90" if tuned else "mhc_portable")


@each_tier
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_empty_batch_launches_nothing(hidden):
    case = make_case("cuda", 0, hidden)
    assert launches_of(lambda: [case.run(op) for op in OPS]) == []
