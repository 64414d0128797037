"""`eps_outside_sqrt`, forward and backward. The emulator runs the checks too."""

import pytest
import torch

from .cases import EPS_OUTSIDE, OPS, each_tier, make_case
from .checks import assert_accurate, assert_same_bits
from .gradients import assert_gradients_accurate, assert_same_gradients, gradients, make_upstream

each_op = pytest.mark.parametrize("op", [op for op in OPS if op != "post"])


def case_with_a_token_of_zeros(device, tokens, hidden, *shape):
    case = make_case(device, tokens, hidden, *shape, norm=False, magnitude=1e-3, numbers=EPS_OUTSIDE)
    case.x[1] = case.residual[1] = 0
    return case


def check_forward(device, op, *shape):
    case = make_case(device, *shape, magnitude=1e-3, numbers=EPS_OUTSIDE)
    assert_accurate(case, case.run(op), op)
    zeros = case_with_a_token_of_zeros(device, *shape).rows([1])
    assert_same_bits(zeros.run(op), zeros.run(op, eps_outside_sqrt=False))


def check_backward(device, op, *shape):
    """Without a norm, whose own eps would let the token of zeros hide the others."""
    case = case_with_a_token_of_zeros(device, *shape)
    upstream = make_upstream(case, op)
    assert_gradients_accurate(case, op, upstream, gradients(case, op, upstream))


@each_tier
@each_op
@pytest.mark.parametrize("tokens", [2, 16, 300])
def test_forward(device, op, tokens, hidden):
    check_forward(device, op, tokens, hidden)


@each_tier
@each_op
def test_backward(device, op, hidden):
    check_backward(device, op, 37, hidden)


@each_op
def test_other_streams_in_fp32(device, op):
    check_forward(device, op, 9, 301, 6, torch.float32)
    check_backward(device, op, 9, 301, 6, torch.float32)


def test_a_token_whose_squares_underflow_has_a_finite_gradient(device):
    case = make_case(device, 4, 256, dtype=torch.float32, magnitude=1e-25, numbers=EPS_OUTSIDE)
    upstream = make_upstream(case, "pre")
    assert_gradients_accurate(case, "pre", upstream, gradients(case, "pre", upstream, ["residual"]))


@pytest.mark.compile
def test_both_passes_compile(device):
    case = make_case(device, 5, 256, magnitude=1e-3, numbers=EPS_OUTSIDE)
    upstream = make_upstream(case, "post_pre")
    run = torch.compile(lambda case, op: case.run(op), fullgraph=True, backend="aot_eager")
    assert_same_bits(run(case, "head"), case.run("head"))
    assert_same_gradients(
        gradients(case, "post_pre", upstream, run=run), gradients(case, "post_pre", upstream)
    )
