"""A boundary whose x is the terms of a sum. The emulator runs `check` too."""

import re

import pytest
import torch

from sennit import mhc, moe

from . import abi
from .cases import PER_TOKEN, Result, each_dtype, each_form, each_tier, make_case
from .checks import assert_same_bits, assert_untouched, differs
from .gpu import capture
from .test_compile import opcheck
from .test_in_place import run_into

each_op = pytest.mark.parametrize("op", ["post_pre", "post"])


def make_terms(case, count):
    """A third are skipped and hold NaNs, as are all of a second token's."""
    generator = torch.Generator().manual_seed(count)
    tokens, hidden = case.x.shape
    values = torch.randn(min(tokens, 131), count, hidden, generator=generator).bfloat16()
    values = values.to(case.x.device)[torch.arange(tokens) % 131]
    shares = torch.randn(tokens, count, generator=generator)
    shares[torch.rand(tokens, count, generator=generator) < 1 / 3] = 0
    shares[1:2] = -0.0
    shares = shares.to(case.x.device)
    return moe.Terms(values.masked_fill((shares == 0)[..., None], torch.nan), shares)


def sum_of(terms, dtype):
    """float64 holds each product exactly, and each sum unless it is too lopsided to lie near a tie."""
    total = terms.values.new_zeros(terms.values[..., 0, :].shape, dtype=torch.float32)
    for values, share in zip(terms.values.unbind(-2), terms.shares[..., None].unbind(-2), strict=True):
        total = torch.where(share == 0, total, (total.double() + share.double() * values.double()).float())
    return total.to(dtype)


def check(case, count, op="post_pre", **options):
    terms = make_terms(case, count)
    expected = case.run(op, x=sum_of(terms, case.x.dtype), **options)
    assert_same_bits(case.run(op, x=terms, **options), expected)
    assert_same_bits(run_into(case.but(x=terms), op, case.residual, **options), expected)


@each_op
@each_tier
@each_form
def test_the_bits_are_those_of_the_sum(device, op, hidden, shifted):
    for tokens in (0, 1, 7, 16, 67, *((1025,) if device == "cuda" else ())):
        check(make_case(device, tokens, hidden, shifted=shifted), 7, op)


@each_tier
@pytest.mark.parametrize("count", [1, 8, 9, 33])
def test_any_number_of_terms(device, hidden, count):
    check(make_case(device, 3, hidden), count, quant="1x128")


@each_op
@each_dtype
@pytest.mark.parametrize(("hidden", "streams"), [(7168, 4), (1029, 3), (1, 1)])
def test_every_type_and_shape(device, op, dtype, hidden, streams):
    check(make_case(device, 5, hidden, streams, dtype), 9, op)


def test_each_step_of_the_sum_is_fused(device):
    """A product that was rounded first would cancel the first term."""
    case = make_case(device, 1, 40, 1, torch.float32)
    values = torch.tensor([1.0, 3.0]).bfloat16()[None, :, None].expand(1, 2, 40)
    terms = values.to(device), torch.tensor([[-1, 1 / 3]], device=device)
    got = mhc.post(terms, case.residual, torch.ones_like(case.post_mix), torch.zeros_like(case.comb_mix))
    assert got.eq(2.0**-25).all()


@each_op
def test_leading_dimensions_and_strides(device, op):
    case = make_case(device, 6, 264)
    values, shares = (tensor.unflatten(0, (2, 3)) for tensor in make_terms(case, 3))
    case = case.map(lambda tensor: tensor.unflatten(0, (2, 3)), PER_TOKEN)
    expected = case.run(op, x=sum_of(moe.Terms(values, shares), case.x.dtype))
    assert_same_bits(case.run(op, x=(values.mT.contiguous().mT, shares.mT.contiguous().mT)), expected)


@each_op
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda v, s: (v,), ValueError, "x: expected a tensor or a pair (values, shares), got 1 entries"),
        (lambda v, s: (v, None), TypeError, "x[1]: expected a tensor"),
        (lambda v, s: (v.half(), s), TypeError, "x.values: expected bfloat16, got float16"),
        (lambda v, s: (v, s.bfloat16()), TypeError, "x.shares: expected float32, got bfloat16"),
        (lambda v, s: (v[:, 0], s), ValueError, "x.values: expected shape [..., k, 64] with k from 1 to 33"),
        (lambda v, s: (v[0, 0, 0], s), ValueError, "x.values: expected shape"),
        (lambda v, s: (v[1:], s[1:]), ValueError, "x.values: expected shape"),
        (lambda v, s: (v[:, :0], s[:, :0]), ValueError, "x.values: expected shape"),
        (lambda v, s: (v.repeat(1, 17, 1), s.repeat(1, 17)), ValueError, "x.values: expected shape"),
        (lambda v, s: (v, s[:, :1]), ValueError, "x.shares: expected shape [3, 2], got [3, 1]"),
        (lambda v, s: (v, s.to("cpu" if s.is_cuda else "meta")), ValueError, "x.shares: expected it on"),
    ],
)
def test_wrong_terms(device, op, change, error, message):
    case = make_case(device, 3, 64)
    wrong, blank = case.but(x=change(*make_terms(case, 2))), case.run(op).blank()
    for call in (lambda: wrong.run(op), lambda: run_into(wrong, op, blank.residual)):
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call()
    assert_untouched(blank)


@each_op
def test_an_output_on_top_of_the_terms(device, op):
    case = make_case(device, 3, 64)
    terms = make_terms(case, 4)
    with pytest.raises(ValueError, match=r"overlaps x\.values"):
        run_into(case.but(x=terms), op, terms.values)


@each_op
@pytest.mark.parametrize("name", ["values", "shares", "residual"])
def test_a_gradient_is_refused(device, op, name):
    case = make_case(device, 3, 64)
    terms = make_terms(case, 2)
    getattr(case if name == "residual" else terms, name).requires_grad_()
    result = case.run(op, x=terms).residual
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        result.sum().backward()


@each_op
@each_tier
def test_in_c_the_workspace_is_enough_and_is_needed(device, op, hidden):
    case = make_case(device, 67, hidden)
    terms = make_terms(case, 3)
    expected = case.run(op, x=terms)
    out = expected.blank()
    tensors = case.arguments(op) | {"x": terms.values, "x_shares": terms.shares, "y": out.y}
    tensors |= {f"new_{name}": getattr(out, name) for name in Result._fields[:4]}
    size = abi.workspace_size(case.x.device, case.x.dtype, 67, 4, hidden, terms=True)
    memory = torch.full((size + 4096,), 255, dtype=torch.uint8, device=device)
    if device == "cuda":
        status, message = abi.call(op, tensors, memory[: case.x.nbytes - 1])
        assert (status, message.partition(":")[0]) == (abi.INVALID_VALUE, "workspace_bytes")
        assert_untouched(out)
    assert abi.call(op, tensors, memory[:size]) == (abi.OK, "")
    assert_same_bits(out, expected)
    assert memory[size:].eq(255).all()


def test_in_c_no_other_op_takes_terms():
    case, nothing = make_case("cpu", 3, 64), torch.empty(0)
    terms = make_terms(case, 2)
    given = {"x": terms.values, "x_shares": terms.shares, "new_residual": case.residual.clone()}
    for status, message in (
        abi.call("expand_pre", case.arguments("expand_pre") | given, nothing),
        abi.backward("post_pre", case.arguments("post_pre") | given, {}, nothing),
    ):
        assert (status, message.partition(",")[0]) == (abi.INVALID_VALUE, "x_shares: expected none")


@pytest.mark.compile
@each_op
def test_opcheck(op):
    case = make_case("cpu", 5, 64, dtype=torch.float16)
    values, shares = make_terms(case, 3)
    case = case.but(x=(values.nan_to_num(), shares))
    opcheck(lambda: case.run(op))
    opcheck(lambda: run_into(case, op, torch.zeros_like(case.residual)))


@pytest.mark.gpu
@each_op
@each_tier
@pytest.mark.parametrize("tokens", [1, 16, 200])
def test_replays(op, hidden, tokens):
    case = make_case("cuda", tokens, hidden)
    terms = make_terms(case, 7)
    graph, replayed = capture(lambda: case.run(op, x=terms))
    mismatches = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(50):
        case.redraw()
        terms.values.normal_()
        terms.shares.normal_().relu_()
        graph.replay()
        mismatches += differs(replayed, case.run(op, x=sum_of(terms, case.x.dtype)))
    assert mismatches.item() == 0
