"""The ops under opcheck and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fp8.cases import assert_same_bits
from fp8.groups import exact_groups
from mhc.test_compile import _fresh_compiler, opcheck  # noqa: F401
from sennit import moe

from .cases import random_case, random_layers

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")]


def test_opcheck(monkeypatch):
    # opcheck looks for a changed input with allclose, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.float(), b.float(), **options))
    logits = torch.randn(2, 3, 8)
    out = moe.route(logits, top_k=2)
    opcheck(lambda: moe.logits(logits.bfloat16(), logits[0].bfloat16()))
    opcheck(lambda: moe.route(logits, logits[0, 0], top_k=2, out=out))
    opcheck(lambda: moe.route(logits, top_k=2, padding=logits[..., 0] > 0))
    opcheck(lambda: moe.route(logits, top_k=2, ids=out[0].long()))
    arguments = random_case("128x128-fp32", 4).arguments()
    opcheck(lambda: moe.experts(**arguments))
    opcheck(exact_groups("cpu", [2, 0, 3], 8, 32, (1, 128), (128, 128)).run)


def test_one_graph_serves_any_batch_and_routing(device):
    case = random_case("mxfp4", 40, 8)
    weights, shared = case.layers.prepare(device), random_layers("128x128-e8m0", 1, 160, 32).prepare(device)

    def layer(x):
        ids, shares = moe.route(2 * x[:, :8], top_k=3, scaling=1.5)
        return 2 * moe.experts(x, weights, ids, shares, swiglu_limit=10.0, shared=shared)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for tokens in (5, 40):
        x = case.x[:tokens].to(device, copy=True)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same_bits(compiled(x), layer(x))
    assert counter.frame_count == 1
