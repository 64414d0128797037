"""The declarations' shapes serve a compiler without tying it down, and leave nothing private in its graph."""

import subprocess
import sys

import pytest
import torch

from aoti.cases import Calling
from mhc.cases import make_case
from sennit import fp8, mhc
from sennit.comm import Communicator
from sennit.comm import _ops as comm_ops

pytestmark = pytest.mark.compile


def operands():
    a, b = (fp8.quantize(torch.randn(*shape), None)[0] for shape in ((3, 4, 32), (16, 32)))
    return a, b.t()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("op", ["quantize", "pre", "pre with out"])
def test_an_inner_size_may_depend_on_data(op, strict):
    case = make_case("cpu", 6, 128)
    out = {"out": mhc.Boundary(None, None, None, None)} if op == "pre with out" else {}

    def scales(rows, mask):
        if op == "quantize":
            return fp8.quantize(rows[:, mask], (1, 128))[1]
        return mhc.pre(rows[:, mask], case.fn, case.scale, case.base, quant="1x128", **out).y_scale

    rows = case.residual.unflatten(0, (2, 3))
    program = torch.export.export(Calling(scales), (rows, torch.tensor([True, False, True])), strict=strict)
    for mask in map(torch.tensor, ([True] * 3, [False, True, False], [False] * 3)):
        assert torch.equal(program.module()(rows, mask), scales(rows, mask))


def test_a_compiled_vmap_allocates_outputs():
    a, b = operands()
    mapped = torch.vmap(lambda one: fp8.scaled_mm_list(one, [b, b]))
    compiled = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(a), mapped(a), rtol=0, atol=0)


def test_an_exported_program_names_only_ops_of_the_abi():
    a, b = operands()
    program = torch.export.export(Calling(lambda a, b: fp8.scaled_mm_list(a, [b, b])), (a[0], b), strict=True)
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert {name for name in targets if not name.startswith("aten.")} == {
        "sennit.sennit_fp8_scaled_mm_list_out.default"
    }


def test_a_meta_tensor_of_a_type_that_cannot_be_summed_is_refused():
    (comm,) = Communicator.local(["cpu"])
    with comm, pytest.raises(TypeError, match="x: expected"):
        comm.all_reduce(torch.zeros(4, dtype=torch.int32, device="meta"))


def test_a_group_too_large_for_the_direct_route_has_shapes():
    assert comm_ops.output_shape(comm_ops.ALL_GATHER, torch.zeros(2, 3), -1, 64) == [2, 192]


def test_eager_use_does_not_wait_for_the_compiler_to_be_imported():
    program = "import sys; from sennit import comm, fp8, mhc, nn; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
