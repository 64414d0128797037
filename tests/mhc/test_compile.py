"""The ops under opcheck and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from sennit import mhc
from sennit.compat.deep_gemm import mega_mhc

from .cases import BOUNDARY_OPS, OPS, PER_TOKEN, UE8M0_1X128, Result, make_case
from .checks import assert_same_bits
from .test_deep_gemm import arguments_for, moe_outputs, outputs_of

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Inductor's caches do not notice a changed op."""
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


class SennitCalls(TorchDispatchMode):
    """Records the ops behind a public call, so that no test spells out a schema."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sennit":
            self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})


def opcheck(body, **options):
    with SennitCalls() as mode:
        body()
    (call,) = mode.calls
    assert set(torch.library.opcheck(*call, **options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
@pytest.mark.parametrize("op", OPS)
def test_opcheck(device, op, into):
    case = make_case(device, 5, 1024, shifted=into)
    result = case.run(op)
    out = mhc.Boundary(*result) if op in BOUNDARY_OPS else result.residual if op == "post" else result.y
    opcheck(lambda: getattr(mhc, op)(**case.arguments(op), out=out if into else None))


@pytest.mark.parametrize(("quant", "scale_format"), [("1x128", None), ("1x32", None), ("1x128", "ue8m0")])
@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_opcheck_with_fp8(op, quant, scale_format):
    case = make_case("cpu", 6, 200, norm=False).map(lambda t: t.unflatten(0, (2, 3)), PER_TOKEN)
    opcheck(lambda: case.run(op, quant=quant, scale_format=scale_format, return_y=quant == "1x32"))


def two_layers(case):
    """Every op, with Inductor's own kernels between them."""
    weights = (case.fn, case.scale, case.base, case.norm_weight)
    first = mhc.expand_pre(case.x, *weights, quant="1x32")
    second = mhc.post_pre(
        first.y * 2, first.residual, first.post_mix, first.comb_mix, *weights, pre_mix=first.pre_mix
    )
    residual = mhc.post(-second.y, second.residual, second.post_mix, second.comb_mix)
    third = mhc.pre(residual, *weights, quant="1x128", return_y=False, norm_eps=1e-3)
    y = mhc.head(residual, case.fn[:4], case.scale[:1], case.base[:4], case.norm_weight)
    return Result(*third[:4], y, *third[5:]), Result(y_fp8=first.y_fp8, y_scale=first.y_scale)


def with_dynamic_tokens(case):
    for name in PER_TOKEN:
        if getattr(case, name) is not None:
            torch._dynamo.mark_dynamic(getattr(case, name), 0)
    return case


def test_a_full_graph_with_a_dynamic_batch(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(two_layers, fullgraph=True, backend=counter)
    for tokens in (5, 8, 2, 67, 200):
        case = with_dynamic_tokens(make_case(device, tokens, 1024))
        for got, expected in zip(compiled(case), two_layers(case), strict=True):
            assert_same_bits(got, expected)
            assert got.y_scale.stride() == expected.y_scale.stride()
    # PyTorch tells apart the batches whose 1x128 scales have padding and those whose scales have none.
    assert counter.frame_count <= 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_under_compile(backend):
    @torch.compile(fullgraph=True, backend=backend, dynamic=True)
    def fill(case, out):
        mhc.post_pre(**case.arguments("post_pre"), quant="1x128", out=out)

    for tokens in (7, 13, 66):
        case = make_case("cpu", tokens, 384, shifted=True)
        expected = case.run(quant="1x128")
        out = expected.blank()
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            fill(case, mhc.Boundary(*out))
        assert_same_bits(out, expected)


def test_ue8m0_scales_compile_once_for_every_batch(device):
    def run(case, y_scale):
        out = Result(y_scale=y_scale)
        return case.run("expand_pre", **UE8M0_1X128), case.run(**UE8M0_1X128, out=out)

    compiled = torch.compile(run, fullgraph=True)
    for tokens in (5, 8, 67):
        case = with_dynamic_tokens(make_case(device, tokens, 1024))
        expected = run(case, None)
        y_scale = expected[1].blank().y_scale
        torch._dynamo.mark_dynamic(y_scale, 0)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            made, filled = compiled(case, y_scale)
        assert_same_bits(made, expected[0])
        assert made.y_scale.is_contiguous()
        assert_same_bits(filled._replace(y_scale=y_scale), expected[1])


def test_mega_mhc_under_compile():
    """The shared scales lie past the end of their view, where a functionalised copy would lose them."""
    compiled = torch.compile(mega_mhc, fullgraph=True)
    for tokens in (9, 45):
        case = make_case("cpu", tokens, 384, shifted=True)
        runs = []
        for function in (mega_mhc, compiled):
            buffer, moe = moe_outputs(case, 32)
            arguments = arguments_for(case) | moe
            function(**arguments)
            runs.append(
                (outputs_of(arguments)._replace(y_fp8=moe["y_fp8"], y_scale=moe["y_routed_sf"]), buffer)
            )
        assert_same_bits(runs[1][0], runs[0][0])
        assert torch.equal(runs[1][1], runs[0][1])


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs():
    compiled = torch.compile(lambda case: case.run(), fullgraph=True, mode="reduce-overhead")
    case = make_case("cuda", 65, 4096)
    for _ in range(4):  # it warms up, records, and then replays
        case.redraw()
        assert_same_bits(compiled(case), case.run())
