"""The backward pass as autograd, torch.compile, autocast, checkpointing and CUDA graphs drive it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from sennit import mhc

from .cases import (
    BOUNDARY_OPS,
    OPS,
    PER_TOKEN,
    PORTABLE,
    TUNED,
    WEIGHTS,
    Result,
    each_form,
    each_half,
    each_tier,
    make_case,
)
from .gpu import capture, green_stream, launches_of, need_tuned_boundary
from .gradients import assert_same_gradients, gradients, inputs_of, make_upstream
from .test_compile import SennitCalls, _fresh_compiler, with_dynamic_tokens  # noqa: F401 (a fixture)
from .test_layouts import each_layout

each_op = pytest.mark.parametrize("op", OPS)
pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")


def trainable(case):
    return case.map(lambda tensor: tensor.detach().requires_grad_())


@each_op
@each_form
def test_only_inputs_and_outputs_are_saved(op, shifted):
    case = trainable(make_case("cpu", 7, 64, shifted=shifted))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), id):
        result = case.run(op)
    known = [*(getattr(case, name) for name in inputs_of(case, op)), *filter(torch.is_tensor, result)]
    assert saved
    assert set(saved) <= {tensor.data_ptr() for tensor in known}


@each_tier
@each_layout
def test_strided_and_misaligned_tensors(device, layout, hidden):
    def laid_out(tensor):
        return layout(tensor).copy_(tensor)

    case = make_case(device, 5, hidden, shifted=True)
    upstream = make_upstream(case, "post_pre")
    got = gradients(case.map(laid_out), "post_pre", {name: laid_out(g) for name, g in upstream.items()})
    assert_same_gradients(got, gradients(case, "post_pre", upstream))


@each_op
@each_tier
def test_the_broadcast_gradient_of_a_sum(device, op, hidden):
    case = make_case(device, 5, hidden)
    ones = {name: g.new_ones(()).expand_as(g) for name, g in make_upstream(case, op).items()}
    expected = gradients(case, op, {name: g.contiguous() for name, g in ones.items()})
    assert_same_gradients(gradients(case, op, ones), expected)


@each_op
@pytest.mark.parametrize("leading", [(), (2, 1, 3)], ids=str)
def test_leading_dimensions_and_mixes_as_columns(device, op, leading):
    def unflatten(tensor):
        return tensor.reshape(*leading, *tensor.shape[1:])

    case = make_case(device, torch.Size(leading).numel(), TUNED, shifted=True)
    upstream = make_upstream(case, op)
    expected = gradients(case, op, upstream)
    case = case.map(unflatten, PER_TOKEN).map(lambda mix: mix[..., None], ("pre_mix", "post_mix"))
    got = gradients(case, op, {name: unflatten(g) for name, g in upstream.items()})
    assert all(gradient.shape == getattr(case, name).shape for name, gradient in got.items())
    assert_same_gradients({name: g.view_as(expected[name]) for name, g in got.items()}, expected)


@each_op
def test_an_empty_batch_gives_the_weights_zeros(device, op):
    case = make_case(device, 0, TUNED)
    for name, gradient in gradients(case, op, make_upstream(case, op)).items():
        assert gradient.shape == getattr(case, name).shape
        assert not gradient.any()


@pytest.mark.parametrize(("quant", "scale_format"), [("1x128", None), ("1x32", None), ("1x128", "ue8m0")])
@pytest.mark.parametrize("return_y", [False, True])
@pytest.mark.parametrize("op", BOUNDARY_OPS)
def test_fp8_outputs_carry_no_gradient(device, op, return_y, quant, scale_format):
    def run(case, op):
        result = case.run(op, quant=quant, scale_format=scale_format, return_y=return_y)
        assert result.y_fp8.requires_grad
        return result

    case = make_case(device, 5, TUNED)
    upstream = make_upstream(case, op, ["post_mix", "y"] if return_y else ["post_mix"])
    assert_same_gradients(gradients(case, op, upstream, run=run), gradients(case, op, upstream))


def test_a_second_derivative_is_refused():
    case = trainable(make_case("cpu", 3, 64))
    (first,) = torch.autograd.grad(case.run().y.sum(), case.x, create_graph=True)
    with pytest.raises(NotImplementedError, match="cannot be differentiated again"):
        first.sum().backward()


def test_a_residual_changed_in_place_is_noticed():
    result = trainable(make_case("cpu", 3, 64)).run()
    result.residual.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.y.sum().backward()


@pytest.mark.parametrize("op", ["post_pre", "post"])
def test_autocast_widens_x_to_the_streams_type(device, op):
    def run(case, op):
        with torch.autocast(device, torch.bfloat16):
            return case.run(op)

    case = make_case(device, 5, 200, dtype=torch.float32)
    narrow = case.but(x=case.x.bfloat16())
    upstream = make_upstream(case, op)
    expected = gradients(case.but(x=narrow.x.float()), op, upstream)
    expected["x"] = expected["x"].bfloat16()
    assert_same_gradients(gradients(narrow, op, upstream, run=run), expected)
    with pytest.raises(TypeError, match=r"^(x|residual): "):
        narrow.run(op)


@each_op
def test_autocast_changes_no_bit(device, op):
    case = make_case(device, 5, TUNED)
    upstream = make_upstream(case, op)
    with torch.autocast(device, torch.float16):
        got = gradients(case, op, upstream)
    assert_same_gradients(got, gradients(case, op, upstream))


def model(case, _op=None):
    """Every op. Each input has one use, so that no sum of gradients depends on an order."""
    weights = (case.fn, case.scale, case.base, case.norm_weight)
    frozen = fn, scale, base, norm_weight = [weight.detach() for weight in weights]
    b = mhc.post_pre(case.x, case.residual, case.post_mix, case.comb_mix, *weights, pre_mix=case.pre_mix)
    b = mhc.post_pre(-b.y, b.residual, b.post_mix, b.comb_mix, *frozen, pre_mix=b.pre_mix, quant="1x32")
    b = mhc.pre(mhc.post(b.y, b.residual, b.post_mix, b.comb_mix), *frozen)
    b = mhc.expand_pre(b.y, *frozen)
    return Result(y=mhc.head(b.residual, fn[:4], scale[:1], base[:4], norm_weight))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant):
    names = PER_TOKEN + WEIGHTS
    case = make_case(device, 9, TUNED, shifted=True)
    upstream = make_upstream(case, "head")
    leaves = trainable(case)
    checkpoint(
        lambda *tensors: model(case.but(**dict(zip(names, tensors, strict=True)))).y,
        *(getattr(leaves, name) for name in names),
        use_reentrant=reentrant,
    ).backward(upstream["y"])
    got = {name: getattr(leaves, name).grad for name in names}
    assert_same_gradients(got, gradients(case, "post_pre", upstream, run=model))


@pytest.mark.compile
def test_a_compiled_model_with_a_dynamic_batch(device):
    """On the CPU, Inductor would spend most of a minute in the C++ compiler."""
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for tokens in (5, 67):
        case = make_case(device, tokens, 1024, shifted=True)
        upstream = make_upstream(case, "head")
        got = gradients(case, "post_pre", upstream, run=lambda case, _: compiled(with_dynamic_tokens(case)))
        assert_same_gradients(got, gradients(case, "post_pre", upstream, run=model))
    assert counter.frame_count == 1


@pytest.mark.compile
@each_op
def test_opcheck_with_gradients(op):
    case = make_case("cpu", 5, 64, shifted=True)
    with SennitCalls() as mode:
        gradients(case, op, make_upstream(case, op))
    (forward, arguments, _), backward = mode.calls
    leaves = [value.detach().requires_grad_() if torch.is_tensor(value) else value for value in arguments]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    tests = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(*backward, test_utils=tests).values()) == {"SUCCESS"}


@pytest.mark.gpu
@each_half
@each_op
@pytest.mark.parametrize(
    ("tokens", "hidden", "streams"), [(1, 4096, 4), (1025, 7168, 4), (67, PORTABLE, 4), (67, PORTABLE, 7)]
)
def test_replays_of_both_passes_equal_eager_calls(op, tokens, hidden, streams, dtype):
    case = make_case("cuda", tokens, hidden, streams, dtype)
    upstream = make_upstream(case, op)
    graph, replayed = capture(lambda: gradients(case, op, upstream))
    for _ in range(5):
        case.redraw()
        graph.replay()
        assert_same_gradients(replayed, gradients(case, op, upstream))


@pytest.mark.gpu
@each_tier
def test_the_number_of_sms_changes_no_bit(hidden):
    case = make_case("cuda", 700, hidden)
    upstream = make_upstream(case, "post_pre")
    expected = gradients(case, "post_pre", upstream)
    with torch.cuda.stream(green_stream(8)):
        torch.cuda.synchronize()
        assert_same_gradients(gradients(case, "post_pre", upstream), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "wanted", "launches"),
    [
        ("post_pre", None, {"sums", "n4", "rows", "totals"}),
        ("post_pre", ["x"], {"sums", "n4", "rows"}),
        ("post_pre", ["base"], {"sums", "n4", "totals"}),
        ("post", ["x", "residual"], {"rows"}),
    ],
)
def test_launches_that_no_gradient_needs_are_skipped(op, wanted, launches):
    need_tuned_boundary()
    case = make_case("cuda", 9, TUNED)
    upstream = make_upstream(case, op)
    _forward, *names = sorted(launches_of(lambda: gradients(case, op, upstream, wanted)), reverse=True)
    assert sorted(name.rpartition("_")[2] for name in names) == sorted(launches)
