"""`moe.experts(summed=False)`, beyond the check that every back end meets."""

import re

import pytest
import torch

from fp8.cases import is_poisoned, poisoned
from mhc.cases import make_case
from mhc.checks import assert_same_bits
from mhc.gpu import capture, launches_of
from mhc.test_in_place import run_into
from sennit import moe

from .cases import random_case, random_layers
from .checks import assert_terms_are_those_of_the_sum


@pytest.mark.parametrize("name", ["mxfp4", "128x128-fp32"])
def test_at_a_width_that_has_a_tuned_boundary(device, name):
    shared = random_layers("128x128-fp32", 1, 2048, 128, 1)
    for tokens in (1, 16, 65, *((2100,) if device == "cuda" else ())):
        assert_terms_are_those_of_the_sum(
            random_case(name, tokens, 4, 2048, 128, 6, first_expert=1, shared=shared), device
        )


@pytest.mark.parametrize(("leading", "top_k"), [((2, 3), 2), ((0,), 2), ((6,), 0)])
def test_shapes_and_types(device, leading, top_k):
    case = random_case("mxfp4", 0 if 0 in leading else 6, top_k=top_k, dtype=torch.float32)
    arguments = case.arguments(device)
    arguments |= {name: arguments[name].unflatten(0, leading) for name in ("x", "ids", "shares")}
    terms = moe.experts(**arguments, summed=False)
    assert isinstance(terms, moe.Terms)
    assert (terms.values.shape, terms.values.dtype) == ((*leading, top_k, 160), torch.bfloat16)
    assert torch.equal(terms.shares, arguments["shares"])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda v, s: {"summed": 0}, TypeError, "summed: expected True or False, got int"),
        (lambda v, s: {"summed": True}, TypeError, "out: expected a tensor, got Terms"),
        (lambda v, s: {"out_dtype": v.dtype}, ValueError, "out_dtype: expected None, because summed is"),
        (lambda v, s: {"out": v}, TypeError, "out: expected a pair (values, shares), got Tensor"),
        (lambda v, s: {"out": (v.half(), s)}, TypeError, "out.values: expected bfloat16, got float16"),
        (lambda v, s: {"out": (v[:, :1], s)}, ValueError, "out.values: expected shape [4, 2, 160], got"),
        (lambda v, s: {"out": (v, s.double())}, TypeError, "out.shares: expected float32, got float64"),
        (lambda v, s: {"out": (v, s[1:])}, ValueError, "out.shares: expected shape [4, 2], got [3, 2]"),
        (lambda v, s: {"shares": s}, ValueError, "out.shares: overlaps shares"),
        (lambda v, s: {"ids": s[0, 0].int(), "out": None}, ValueError, "ids: expected shape [..., k]"),
    ],
)
def test_wrong_arguments(device, changes, error, message):
    out = moe.Terms(poisoned((4, 2, 160), torch.bfloat16, device), poisoned((4, 2), torch.float32, device))
    arguments = random_case("mxfp4", 4).arguments(device) | {"summed": False, "out": out}
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        moe.experts(**arguments | changes(*out))
    assert all(map(is_poisoned, out))


def test_a_gradient_is_refused(device):
    arguments = random_case("mxfp4", 4).arguments(device)
    arguments["shares"].requires_grad_()
    for tensor in moe.experts(**arguments, summed=False):
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            tensor.sum().backward()


@pytest.mark.compile
def test_the_experts_and_an_update_in_place_compile_as_one_graph(device):
    def layer(arguments, boundary):
        terms = moe.experts(**arguments, summed=False)
        return run_into(boundary, "post_pre", boundary.residual, x=terms)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (5, 70):
        arguments = random_case("128x128-fp32", tokens, first_expert=1).arguments(device)
        boundary = make_case(device, tokens, 160)
        expected = boundary.run(x=moe.experts(**arguments))
        assert_same_bits(compiled(arguments, boundary), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 200])
def test_three_launches_that_replay_with_any_routing(tokens):
    arguments = random_case("mxfp4", tokens, 8, 2048, 128, 6).arguments("cuda")
    boundary = make_case("cuda", tokens, 2048)
    assert len(launches_of(lambda: moe.experts(**arguments, summed=False))) == 3
    graph, replayed = capture(lambda: boundary.run(x=moe.experts(**arguments, summed=False)))
    for _ in range(20):
        arguments["ids"].random_(-4, 8)
        arguments["x"].normal_()
        graph.replay()
        assert_same_bits(replayed, boundary.run(x=moe.experts(**arguments)))
