"""Each way of asking the public functions for a derivative gives the right one, or a refusal."""

import itertools
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mhc.cases import BOUNDARY_OPS, OPS, make_case
from sennit import fp8, mhc
from sennit.comm import Communicator

BACKENDS = [
    None,
    *(pytest.param(name, marks=pytest.mark.compile) for name in ("eager", "aot_eager")),
]


def compiled(function, backend):
    torch._dynamo.reset()
    return function if backend is None else torch.compile(function, backend=backend, fullgraph=True)


def small(device):
    return make_case(device, 3, 128, dtype=torch.float32)


def main_output(case, op, rows):
    """As a function of the op's first tensor."""
    name = next(iter(case.arguments(op)))
    result = case.but(**{name: rows}).run(op)
    return result.residual if op == "post" else result.y


def first_input(case, op):
    return next(iter(case.arguments(op).values()))


def readme_loop(x, fn, scale, base, norm, w, w_scale):
    b = mhc.expand_pre(x, fn, scale, base, norm, quant="1x128")
    for _ in range(2):
        x = fp8.scaled_mm(b.y_fp8, w.t(), b.y_scale, w_scale.t())
        b = mhc.post_pre(x, b.residual, b.post_mix, b.comb_mix, fn, scale, base, norm, quant="1x128")
    return b.y


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_readmes_loop_runs_forward_and_refuses_backward(device, backend):
    case = make_case(device, 4, 256)
    weights = (case.fn, case.scale, case.base, case.norm_weight)
    weights += fp8.quantize(torch.randn(256, 256, device=device) / 16, (128, 128))
    y = compiled(readme_loop, backend)(case.x.clone().requires_grad_(), *weights)
    assert torch.equal(y, readme_loop(case.x, *weights))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        y.float().square().mean().backward()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("op", "quant"), [*((op, "1x128") for op in BOUNDARY_OPS), ("post_pre", "1x32")])
def test_fp8_outputs_refuse_a_gradient_and_do_not_hinder_the_others(device, op, quant, backend):
    case = small(device)
    arguments = case.arguments(op) | {"fn": case.fn.clone().requires_grad_()}
    run = compiled(lambda: getattr(mhc, op)(**arguments, quant=quant), backend)
    (right,) = torch.autograd.grad(getattr(mhc, op)(**arguments).y.square().sum(), arguments["fn"])
    assert torch.equal(torch.autograd.grad(run().y.square().sum(), arguments["fn"])[0], right)
    for field in ("y_fp8", "y_scale"):
        with pytest.raises(NotImplementedError, match="reached y_fp8 or y_scale"):
            getattr(run(), field).float().sum().backward()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_too_small_for_fp8_is_refused_too(backend):
    case = small("cpu")
    weights = (case.fn, case.scale, case.base)

    def beside_y(x):
        b = mhc.expand_pre(x, *weights, quant="1x128")
        return b.y.sum() + 1e-9 * b.y_fp8.float().square().sum()

    for loss in (
        lambda x: 1e-9 * mhc.expand_pre(x, *weights, quant="1x128").y_fp8.float().sum(),
        lambda x: 1e-9 * fp8.quantize(x)[0].float().sum(),
        beside_y,
    ):
        total = compiled(loss, backend)(case.x.clone().requires_grad_())
        with pytest.raises(NotImplementedError, match="no backward pass"):
            total.backward()


@pytest.mark.parametrize("quant", ["1x128", "1x32"])
def test_zeros_that_checkpointing_sends_to_the_fp8_outputs_are_no_gradient(device, quant):
    case = small(device)
    x, same = case.x.clone().requires_grad_(), case.x.clone().requires_grad_()
    outputs = checkpoint(lambda x: tuple(case.run(x=x, quant=quant)), x, use_reentrant=True)
    (outputs[4].square().sum() + case.run(x=same).y.square().sum()).backward()
    assert torch.equal(x.grad, same.grad)


@pytest.mark.compile
def test_compiled_autograd_gives_the_gradient_or_the_refusal():
    case = small("cpu")
    x = case.x.clone().requires_grad_()
    (right,) = torch.autograd.grad(case.run(x=x).y.square().sum(), x)
    losses = case.run(x=x).y.square().sum(), fp8.quantize(x)[1].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        losses[0].backward()
        assert torch.equal(x.grad, right)
        with pytest.raises(NotImplementedError, match="no backward pass"):
            losses[1].backward()


def product(bias, **options):
    ones = torch.ones(4, 16, device=bias.device).to(fp8.e4m3(bias.device))
    return fp8.scaled_mm(ones, ones.t(), bias=bias, **options)


def amax_of(bias, shape):
    amax = bias.new_zeros(shape)
    product(bias, amax_out=amax)
    return amax


def listed(bias):
    ones = torch.ones(4, 16, device=bias.device).to(fp8.e4m3(bias.device))
    return fp8.scaled_mm_list(ones, [ones.t()] * 2, bias=[None, bias], out_dtype=ones.dtype)[1]


def through_the_base_of_out(bias):
    base = bias.new_zeros(2, 4, 4)
    product(bias, out=base[1])
    return base


WITHOUT_BACKWARD = {
    "quantize": lambda x: fp8.quantize(x)[0],
    "FP8 result": lambda x: product(x, out_dtype=fp8.e4m3(x.device)),
    "FP8 out": lambda x: product(x, out=x.new_empty((4, 4), dtype=fp8.e4m3(x.device))),
    "FP8 list": listed,
    "amax of no dimension": lambda x: amax_of(x, ()),
    "amax": lambda x: amax_of(x, (1,)),
    "base of out": through_the_base_of_out,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", WITHOUT_BACKWARD)
def test_no_form_of_output_drops_its_gradient(device, form, backend):
    x = torch.ones(4, device=device, requires_grad=True)
    total = compiled(lambda x: WITHOUT_BACKWARD[form](x).float().sum() + x.sum(), backend)(x)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        total.backward()


def test_a_buffer_that_is_filled_again_lets_go_of_the_last_steps_graph():
    out, weight, saved = torch.empty(4, 4), torch.ones(4, requires_grad=True), []
    for _ in range(3):
        factor = torch.ones(4)
        product(weight * factor, out=out)
        saved.append(weakref.ref(factor.untyped_storage()))
    assert [storage() is None for storage in saved] == [True, True, False]
    with Communicator.local(["cpu"])[0] as comm:
        comm.all_reduce(out, out=out)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("dtype", "fills"),
    [(torch.float32, True), *itertools.product([torch.float8_e4m3fnuz, torch.complex64], [False, True])],
    ids=str,
)
def test_a_gather_that_has_no_adjoint_refuses_a_gradient(dtype, fills):
    x = torch.ones(4, dtype=dtype, requires_grad=True)
    with Communicator.local(["cpu"])[0] as comm:
        result = comm.all_gather(x, out=torch.empty(4, dtype=dtype) if fills else None)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.backward(torch.ones_like(result))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_filling_a_tensor_that_autograd_has_saved_is_noticed(device, backend, mode):
    case = small(device)
    out, weight = torch.ones_like(case.residual), torch.ones((), device=device, requires_grad=True)
    loss = (out * weight).sum()
    with mode():
        compiled(lambda: mhc.post(**case.arguments("post"), out=out), backend)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", OPS)
def test_forward_mode_is_refused(device, op):
    case = small(device)
    rows = first_input(case, op)
    with pytest.raises(NotImplementedError, match=f"mhc_{op} has no forward-mode derivative"):
        torch.func.jvp(lambda x: main_output(case, op, x), (rows,), (rows,))
    with forward_ad.dual_level(), torch.no_grad():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            main_output(case, op, forward_ad.make_dual(rows, rows))
        assert main_output(case, op, rows).isfinite().all()


@pytest.mark.parametrize("op", OPS)
def test_torch_func_gives_autograds_gradients_for_each_sample(device, op):
    case = small(device)
    rows = torch.stack([first_input(case, op) * factor for factor in (1, -2)])

    def loss(x):
        return main_output(case, op, x).sin().sum()

    right = torch.stack(
        [torch.autograd.grad(loss(x), x)[0] for x in (r.clone().requires_grad_() for r in rows)]
    )
    assert torch.equal(torch.func.grad(loss)(rows[0]), right[0])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(rows), right)
    torch.testing.assert_close(torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(rows), right)


def test_a_jacobian_and_no_second_derivative():
    case = make_case("cpu", 1, 8, dtype=torch.float32)

    def y(x):
        return main_output(case, "post_pre", x)

    assert torch.equal(torch.func.jacrev(y)(case.x), torch.autograd.functional.jacobian(y, case.x))
    first = torch.func.grad(lambda x: y(x).sum())
    with pytest.raises(NotImplementedError, match="cannot be differentiated again"):
        torch.func.grad(lambda x: first(x).sum())(case.x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.hessian(lambda x: y(x).sum())(case.x)


def test_torch_func_cannot_lose_a_gradient_in_a_tensor_from_outside():
    case = small("cpu")
    out = torch.empty_like(case.residual)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        torch.func.grad(lambda x: mhc.post(**case.but(x=x).arguments("post"), out=out).sum())(case.x)


def test_vmap_over_weights_and_over_products(device):
    case = small(device)
    fns = torch.stack([case.fn, -case.fn], 1)
    got = torch.vmap(lambda fn: case.run("pre", fn=fn, quant="1x128")[1:], in_dims=1)(fns)
    for entry in range(2):
        right = case.run("pre", fn=fns[:, entry], quant="1x128")[1:]
        assert all(
            torch.equal(ours[entry].float(), one.float()) for ours, one in zip(got, right, strict=True)
        )
    biases = torch.randn(3, 4, device=device)
    assert torch.equal(torch.vmap(product)(biases), torch.stack([product(bias) for bias in biases]))


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_trace_is_right_or_refused():
    case = small("cpu")
    for op in BOUNDARY_OPS:
        with pytest.raises(NotImplementedError, match=f"mhc_{op} cannot be recorded by torch.jit.trace"):
            torch.jit.trace(lambda x, op=op: main_output(case, op, x), first_input(case, op))
    served = {
        "head": lambda x: main_output(case, "head", case.residual * x[0]),
        "out": lambda x: mhc.post(**case.but(x=case.x * x[0]).arguments("post"), out=torch.empty(3, 4, 128)),
        "product": product,
        **WITHOUT_BACKWARD,
    }
    first, second = torch.ones(4), torch.tensor([2.0, -1, 3, 4])
    with pytest.raises(NotImplementedError, match="cannot be recorded"):
        torch.jit.trace(served.pop("FP8 list"), first)
    for name, function in served.items():
        traced = torch.jit.trace(lambda x, function=function: function(x).float(), first)
        assert torch.equal(traced(second), function(second).float()), name


@pytest.mark.gpu
def test_a_captured_backward_pass_gives_nans_for_a_gradient_that_it_lacks():
    upstream = torch.zeros(8, device="cuda")
    torch.ops.sennit._missing_gradient([upstream], "", [3], torch.float32, False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradient = torch.ops.sennit._missing_gradient([upstream], "", [3], torch.float32, False)
    graph.replay()
    assert gradient.eq(0).all()
    upstream[5] = 1
    graph.replay()
    assert gradient.isnan().all()
