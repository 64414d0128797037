"""The residual updated in place. The emulator runs `check` too."""

import pytest
import torch

from sennit import mhc

from . import abi
from .cases import Result, each_dtype, each_form, each_tier, make_case
from .checks import assert_same_bits, assert_untouched, differs
from .gpu import capture, green_stream

each_op = pytest.mark.parametrize("op", ["post_pre", "post"])


def run_into(case, op, residual, /, **options):
    if op == "post":
        return Result(residual=mhc.post(**case.arguments(op) | options, out=residual))
    return case.run(out=Result(residual=residual), **options)


def check(case, op="post_pre", **options):
    expected = case.run(op, **options)
    got = run_into(case, op, case.residual, **options)
    assert got.residual is case.residual
    assert_same_bits(got, expected)


@each_op
@each_tier
@each_form
def test_the_bits_are_those_of_a_new_tensor(device, op, hidden, shifted):
    for tokens in (0, 1, 7, 16, 67, *((300, 4099) if device == "cuda" else ())):
        check(make_case(device, tokens, hidden, shifted=shifted), op)


@each_op
@each_dtype
@pytest.mark.parametrize(("hidden", "streams"), [(7168, 4), (301, 4), (37, 8), (8, 1)])
def test_every_type_and_shape(device, op, dtype, hidden, streams):
    check(make_case(device, 19, hidden, streams, dtype), op)


@each_tier
def test_with_a_cast_and_no_y(device, hidden):
    check(make_case(device, 9, hidden), quant="1x128", return_y=False)


@each_op
def test_a_residual_that_needs_a_copy(device, op):
    case = make_case(device, 5, 264)
    wide = case.residual.repeat(1, 1, 2)
    check(case.but(residual=wide[..., :264]), op)
    assert torch.equal(wide[..., 264:], case.residual)


@each_op
def test_another_view_of_the_same_memory(device, op):
    case = make_case(device, 5, 264)
    expected = case.run(op)
    assert_same_bits(run_into(case, op, case.residual[:]), expected)


@each_op
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_any_other_overlap_is_refused(device, op, step):
    case = make_case(device, 4, 64)
    memory = case.residual.repeat(2, 1, step)[..., ::step]
    before, residual = memory.clone(), memory[:4]
    for out in (memory[1:5], residual.transpose(0, 1)):
        with pytest.raises(ValueError, match=r"^out(\.residual)?: overlaps residual"):
            run_into(case.but(residual=residual), op, out)
    with pytest.raises(ValueError, match=r"^out(\.residual)?: overlaps x"):
        run_into(case.but(residual=residual, x=residual[:, 0]), op, residual)
    assert torch.equal(memory, before)


@each_op
@pytest.mark.parametrize("name", ["x", "residual", "comb_mix"])
def test_it_is_refused_while_autograd_records(device, op, name):
    case = make_case(device, 3, 64).map(lambda tensor: tensor.requires_grad_().clone(), [name])
    before = case.residual.detach().clone()
    with pytest.raises(ValueError, match=r"^out(\.residual)?: .* autograd"):
        run_into(case, op, case.residual)
    assert torch.equal(case.residual, before)
    with torch.no_grad():
        check(case, op)


def test_autograd_learns_that_the_residual_has_changed(device):
    case = make_case(device, 3, 64)
    saved = case.residual * torch.ones_like(case.residual, requires_grad=True)
    run_into(case, "post_pre", case.residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@each_op
def test_the_backward_pass_in_c_refuses_it(op):
    case = make_case("cpu", 3, 64)
    blank = Result(y=case.x).blank()
    forward = case.arguments(op) | {"new_residual": case.residual}
    status, message = abi.backward(op, forward, {"grad_x": blank.y}, torch.empty(0))
    assert status == abi.INVALID_VALUE
    assert message.startswith("new_residual: overlaps residual")
    assert_untouched(blank)


def layers(case, residual, in_place):
    """Inductor's own kernels read the residual before, between and after the updates."""
    seen = [-residual]
    for op in ("post_pre", "post", "post_pre"):
        result = run_into(case, op, residual if in_place else None, residual=residual)
        residual = result.residual
        seen.append(-residual)
    return Result(*result[:5], y_fp8=torch.stack(seen))


@pytest.mark.compile
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("is_input", [True, False], ids=["input", "intermediate"])
def test_under_compile(device, backend, is_input):
    def function(case):
        return layers(case, case.residual if is_input else case.residual.clone(), True)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=True)
    for tokens in (7, 13):
        case = make_case(device, tokens, 1024)
        expected, before = layers(case, case.residual, False), case.residual.clone()
        assert_same_bits(compiled(case), expected)
        assert torch.equal(case.residual, expected.residual if is_input else before)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [(16, 4096), (2051, 7168), (300, 16384), (9, 65536)])
def test_on_few_sms_and_with_rows_that_shared_memory_cannot_hold(tokens, hidden):
    case = make_case("cuda", tokens, hidden)
    check(case)
    torch.cuda.synchronize()
    with torch.cuda.stream(green_stream(8)):
        check(case)


@pytest.mark.gpu
@each_op
@each_tier
@pytest.mark.parametrize("tokens", [1, 16, 200, 4096])
def test_replays(op, hidden, tokens):
    case = make_case("cuda", tokens, hidden)
    graph, replayed = capture(lambda: run_into(case, op, case.residual))
    mismatches = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(50):
        case.redraw()
        expected = case.run(op)
        graph.replay()
        mismatches += differs(replayed, expected)
    assert mismatches.item() == 0
