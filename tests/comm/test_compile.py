"""The collectives under torch.compile."""

import pytest
import torch
import torch.distributed as dist

from mhc.cases import UE8M0_1X128, make_case
from sennit import mhc
from sennit.comm import Communicator

from .processes import spawn
from .reference import assert_same_bits, draw

pytestmark = pytest.mark.compile


def layer(comm, case, x, total, y):
    comm.all_gather(x + comm.rank)  # its result is not used, but the peers are waiting for it
    comm.all_reduce(x, out=total)
    part = comm.reduce_scatter(comm.all_gather(x, -1) * 2, -1)
    out = mhc.Boundary(*[None] * 4, y, None, None)
    cast = comm.post_pre(part, *case, quant="1x128", scale_format="ue8m0")
    return *comm.post_pre(part, *case, quant="1x32", out=out), cast.y_fp8, cast.y_scale


def compiled_beside_eager(device, backend):
    """Rank 0 compiles and rank 1 does not, so a call that is dropped or moved is a disagreement."""
    function = (
        torch.compile(layer, fullgraph=True, dynamic=True, backend=backend) if dist.get_rank() == 0 else layer
    )
    routes = set()
    with Communicator(device=device, max_bytes=8192, timeout=100) as comm:
        for tokens in (3, 4, 40, 0):
            case = make_case(device, tokens, 256)
            others = (case.residual, case.post_mix, case.comb_mix, case.fn, case.scale, case.base)
            x = draw(2, case.x.shape, device=device)[comm.rank]
            ours, right = (torch.zeros(2, *x.shape, dtype=x.dtype, device=device) for _ in range(2))
            result = function(comm, others, x, ours[0].clone(), ours[1].clone())
            assert_same_bits(result, layer(comm, others, x, *right))
            routes.add(comm.route(x))
    return sorted(routes)


def test_both_routes_trace_with_no_graph_break():
    assert spawn(2, compiled_beside_eager, "cpu", "aot_eager") == [["direct", "distributed"]] * 2


def test_inductor_fills_e8m0_scales(make_group, device):
    (comm,), case = make_group(device, 1).comms, make_case(device, 5, 256)
    right = case.run(**UE8M0_1X128)

    @torch.compile(fullgraph=True)
    def fill(out):
        comm.post_pre(**case.arguments("post_pre"), **UE8M0_1X128, out=out)

    out = mhc.Boundary(*right.blank())
    fill(out)
    assert_same_bits(out, right)


@pytest.mark.gpu
def test_inductor_keeps_every_call_in_order(make_group):
    comms, x = make_group("cuda", 1).comms, torch.ones(4, 6, device="cuda")

    def body(x, out):
        comms[0].all_gather(x, 1)
        comms[0].all_reduce(x, out=out)
        return comms[0].reduce_scatter(x)

    out = torch.zeros_like(x)
    result, (code,) = torch._inductor.utils.run_and_get_code(torch.compile(body, fullgraph=True), x, out)
    assert_same_bits([result, out], [x, x])
    places = [code.index(f"= torch.ops.sennit.sennit_comm_{name}") for name in ("all_g", "all_r", "reduce_s")]
    assert places == sorted(places)
