"""A call needs neither the whole card nor a quiet one."""

import time

import pytest
import torch

from .cases import OPS, PER_TOKEN, PORTABLE, WEIGHTS, each_form, make_case, sm_count
from .checks import assert_same_bits
from .gpu import capture, copy_late, green_stream, holding_sms

pytestmark = pytest.mark.gpu

SHAPES = pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 7168), (65, 1024), (200, 4096), (2051, 7168), (9, 65536), (100, PORTABLE)]
)


@SHAPES
@each_form
def test_a_green_context_of_8_sms_gives_the_same_bits(tokens, hidden, shifted):
    case = make_case("cuda", tokens, hidden, shifted=shifted)
    expected = {op: case.run(op) for op in OPS}
    stream = green_stream(8)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results = {op: case.run(op) for op in OPS}
    stream.synchronize()
    for op in OPS:
        assert_same_bits(results[op], expected[op])


def test_a_graph_captured_on_a_green_context():
    case = make_case("cuda", 200, 7168)
    stream = green_stream(8)
    graph, replayed = capture(case.run, stream)
    for _ in range(3):
        case.redraw()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.replay()
        stream.synchronize()
        assert_same_bits(replayed, case.run())


@SHAPES
@pytest.mark.parametrize("free", [1, 20, 64])
def test_a_call_finishes_while_another_stream_holds_sms(free, tokens, hidden):
    """The grid is sized for the whole card, but only `free` SMs will take its blocks."""
    shifted = make_case("cuda", tokens, hidden, shifted=True)
    cases = [shifted, shifted.but(pre_mix=None)]
    expected = [case.run() for case in cases]
    outs = [result.blank() for result in expected]
    neighbour, ours = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()

    def run_both():
        with torch.cuda.stream(ours):
            for case, out in zip(cases, outs, strict=True):
                case.run(out=out)
        ours.synchronize()

    run_both()  # so that nothing is loaded or allocated while the SMs are held
    for out in outs:
        out.poison()
    with holding_sms(max(1, sm_count("cuda") - free), neighbour):
        run_both()
    for out, result in zip(outs, expected, strict=True):
        assert_same_bits(out, result)


@pytest.mark.parametrize("held", [8, 40])
def test_a_call_finishes_when_held_sms_are_released_midway(held):
    """Some blocks have run far ahead by then, and the rest catch up."""
    case = make_case("cuda", 16384, 4096)
    expected = case.run()
    out = expected.blank()
    neighbour, ours = torch.cuda.Stream(), torch.cuda.Stream()
    for turn in range(40):
        out.poison()
        with holding_sms(min(held, sm_count("cuda") - 1), neighbour), torch.cuda.stream(ours):
            case.run(out=out)
            time.sleep(turn * 1e-5)
        ours.synchronize()
        assert_same_bits(out, expected)


@pytest.mark.parametrize("name", PER_TOKEN + WEIGHTS)
@pytest.mark.parametrize(("tokens", "hidden"), [(4, 7168), (200, 4096), (4, PORTABLE)])
def test_an_input_written_by_the_kernel_just_before(tokens, hidden, name):
    """As an optimizer step writes `fn`. The writer releases its dependents before it has written."""
    case = make_case("cuda", tokens, hidden, shifted=name == "pre_mix")
    target = getattr(case, name)
    source = target.clone()
    for op in OPS:
        expected = case.run(op)
        target.zero_()
        copy_late(target, source)
        assert_same_bits(case.run(op), expected)


@pytest.mark.parametrize("hidden", [4096, PORTABLE])
def test_an_output_read_by_the_kernel_just_before(hidden):
    case = make_case("cuda", 4, hidden)
    out = case.run()
    for name in ("residual", "comb_mix", "y"):
        tensor = getattr(out, name).fill_(1)
        saved = torch.zeros_like(tensor)
        copy_late(saved, tensor)
        case.run(out=out)
        assert (saved == 1).all(), name
