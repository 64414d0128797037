"""vLLM's and SGLang's functions against float64, each in its engine's order."""

import inspect

import pytest
import torch

from mhc import reference
from mhc.cases import EPS_OUTSIDE, bits
from mhc.checks import assert_close_in_l2, assert_mix_close
from sennit import fp8
from sennit.integrations import sglang, vllm

from . import calls
from .calls import check, norm, small_case, update, weights

each_norm = pytest.mark.parametrize("normed", [False, True, torch.float32])
MEGA_NUMBERS = ("rms_eps", "pre_eps", "norm_eps", "sinkhorn_iters")


@each_norm
@pytest.mark.parametrize("function", [vllm.mhc_pre_tilelang, sglang.mhc_pre])
def test_pre(device, function, normed):
    case = small_case(device, norm=normed)
    check(case, "pre", case.residual, *function(case.residual, *weights(case), **norm(case)))


@each_norm
@pytest.mark.parametrize(
    "name",
    ["mhc_fused_post_pre_tilelang", "mhc_fused_post_pre_tilelang_reuse_residual", "mhc_fused_post_pre"],
)
@pytest.mark.parametrize("tokens", [32, 33])
def test_fused_post_pre(device, name, normed, tokens):
    case = small_case(device, tokens, norm=normed)
    function = getattr(vllm if "tilelang" in name else sglang, name)
    given = case.map(torch.clone, ["residual"])
    results = function(*update(given), *weights(case), **norm(case))
    check(case, "post_pre", *results)
    in_place = name.endswith("reuse_residual") and tokens > 32
    assert (results[0] is given.residual) == in_place
    assert in_place or torch.equal(given.residual, case.residual)


@pytest.mark.parametrize("function", [vllm.mhc_post_tilelang, sglang.mhc_post])
def test_post(device, function):
    case = small_case(device)
    calls.check_post(case, function(*update(case)))


@pytest.mark.parametrize("function", [vllm.hc_head_fused_kernel_tilelang, sglang.fused_hc_head])
def test_head(device, function):
    case = small_case(device)
    calls.check_head(case, function(case.residual, *calls.head_weights(case)))


def test_sglangs_eps_outside_sqrt(device):
    case = small_case(device, numbers=calls.NUMBERS | EPS_OUTSIDE)
    returned = sglang.mhc_pre(case.residual, *weights(case), **norm(case), eps_outside_sqrt=True)
    check(case, "pre", case.residual, *returned)
    calls.check_head(case, sglang.fused_hc_head(case.residual, *calls.head_weights(case), True))


def test_broadcast(device):
    case = small_case(device)
    summed = case.fn.unflatten(1, (4, -1)).sum(1)
    returned = vllm.mhc_pre_broadcast_tilelang(case.x, *weights(case), **norm(case), fn_broadcast=summed)
    check(case, "expand_pre", *returned)


@each_norm
@pytest.mark.parametrize("shifted", [False, True])
def test_delayed_pre(device, shifted, normed):
    case = small_case(device, shifted=shifted, norm=normed)
    returned = vllm.mhc_pre_delayed_tilelang(case.residual, *weights(case), case.pre_mix, **norm(case))
    check(case if shifted else calls.first_stream(case), "pre", case.residual, *returned)


@pytest.mark.parametrize("shifted", [False, True])
def test_delayed_pre_projects_x_and_collapses_the_streams(device, shifted):
    case = small_case(device, shifted=shifted)
    case = case.but(fn=case.fn[:, :1024].contiguous())
    post, comb, y, pre = vllm.mhc_pre_delayed_tilelang(
        case.residual, *weights(case), case.pre_mix, case.x, **norm(case)
    )
    numbers = reference.Numbers(**case.numbers)
    expected = reference.mixes(case.x.unflatten(1, (4, -1)), case.fn, case.scale, case.base, numbers)
    for got, mix in zip((pre, post[..., 0], comb), expected, strict=True):
        assert_mix_close("mix", got, mix)
    pre_mix = (case if shifted else calls.first_stream(case)).pre_mix
    assert_close_in_l2("y", y, reference.collapse(case.residual, pre_mix, case.norm_weight, numbers))


@pytest.mark.parametrize("capture_aux", [False, True])
@pytest.mark.parametrize("shifted", [False, True])
def test_delayed_post_pre(device, shifted, capture_aux):
    case = small_case(device, shifted=shifted)
    *returned, aux = vllm.mhc_fused_post_pre_delayed_tilelang(
        *update(case), *weights(case), case.pre_mix, **norm(case), capture_aux=capture_aux
    )
    check(case if shifted else calls.first_stream(case), "post_pre", *returned)
    assert (aux.shape, aux.dtype) == ((5 * capture_aux, 1024), torch.bfloat16)
    if capture_aux:
        assert_close_in_l2("y", aux, returned[0].double().mean(1))


def mega(case, **outputs):
    tensors = (case.x, case.residual, case.pre_mix, case.post_mix, case.comb_mix, *weights(case)[:3])
    numbers = (case.numbers[name] for name in MEGA_NUMBERS)
    return sglang.mhc_mega_boundary(*tensors, case.norm_weight, *numbers, **outputs)


@pytest.mark.parametrize("cast", [None, "gemm", "moe"])
def test_mega_boundary(device, cast):
    case = small_case(device, shifted=True, numbers=calls.MODEL_NUMBERS)
    y_fp8 = torch.zeros(5, 1024, device=device).to(fp8.e4m3(device))
    by_row = torch.zeros(5, 8, dtype=torch.int32, device=device)
    by_column = torch.zeros(8, 128, dtype=torch.int32, device=device).T
    outputs = {
        None: {},
        "gemm": {"y_fp8": y_fp8, "y_gemm_sf": by_column[:5]},
        "moe": {"moe_input": (y_fp8, by_row, by_column[:5], 16)},
    }[cast]
    residual, y, (pre, post, comb) = mega(case, **outputs)
    assert pre.shape == post.shape == (5, 4)
    check(case, "post_pre", residual, post[..., None], comb, y, pre)
    if cast:
        values, scales = reference.cast_to_fp8(y, "1x32", fp8.e4m3(y.device))
        assert torch.equal(bits(y_fp8), bits(values))
        rows = [reference.shared_row(token, 16) if cast == "moe" else token for token in range(5)]
        assert torch.equal(by_column[rows], reference.pack_scales(scales))
        assert cast == "gemm" or torch.equal(by_row, by_column[rows])


def test_an_idle_rank_gets_empty_results(device):
    case = small_case(device, tokens=0)
    returned = vllm.mhc_fused_post_pre_delayed_tilelang(*update(case), *weights(case), capture_aux=True)
    shapes = [(0, 4, 1024), (0, 4, 1), (0, 4, 4), (0, 1024), (0, 4), (0, 1024)]
    assert [tensor.shape for tensor in returned] == shapes
    assert [tensor.shape for tensor in sglang.mhc_fused_post_pre(*update(case), *weights(case))] == shapes[:4]
    narrow = weights(case.but(fn=case.fn[:, :1024]))
    returned = vllm.mhc_pre_delayed_tilelang(case.residual, *narrow, x=case.x)
    assert [tensor.shape for tensor in returned] == shapes[1:5]


def test_a_norm_weight_of_another_type_is_served():
    case = small_case(norm=torch.float16)
    check(case, "pre", case.residual, *vllm.mhc_pre_tilelang(case.residual, *weights(case), **norm(case)))


@pytest.mark.gpu
def test_the_delayed_forms_can_be_captured():
    case = small_case("cuda")

    def run():
        narrow = weights(case.but(fn=case.fn[:, :1024]))
        first = vllm.mhc_pre_delayed_tilelang(case.residual, *narrow, x=case.x, **norm(case))
        return *first, *vllm.mhc_fused_post_pre_delayed_tilelang(*update(case), *weights(case))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    case.redraw()
    graph.replay()
    assert all(torch.equal(*pair) for pair in zip(captured, run(), strict=True))


def good_arguments(function):
    """By the names that either engine uses."""
    case = small_case(shifted=True)
    head = "head" in function.__name__
    fn, scale, base = (calls.head_weights if head else weights)(case)[:3]
    values = {
        "x": case.residual if head else case.x,
        "residual": case.x if "broadcast" in function.__name__ else case.residual,
        "hs_flat": case.residual,
        **dict.fromkeys(["pre", "post", "post_layer_mix"], case.post_mix),
        **dict.fromkeys(["comb", "comb_res_mix"], case.comb_mix),
        **dict.fromkeys(["fn", "hc_fn"], fn),
        **dict.fromkeys(["scale", "hc_scale"], scale),
        **dict.fromkeys(["base", "hc_base"], base),
        **dict.fromkeys(["sinkhorn_iters", "sinkhorn_repeat"], 3),
        "weight": case.norm_weight,
    }
    parameters = inspect.signature(function).parameters.values()
    return {each.name: values.get(each.name, 1e-6) for each in parameters if each.default is each.empty}


@pytest.mark.parametrize(
    ("engine", "name"), [(engine, name) for engine in (vllm, sglang) for name in engine.__all__]
)
def test_errors_use_the_engines_names(engine, name):
    function = getattr(engine, name)
    arguments = good_arguments(function)
    function(**arguments)
    for argument in arguments:
        with pytest.raises(TypeError, match=f"^{argument}: expected"):
            function(**arguments | {argument: "wrong"})


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (sglang.mhc_pre, {"norm_weight": torch.ones(1024)}, "^norm_eps: "),
        (sglang.mhc_mega_boundary, {"y_fp8": torch.ones(1), "moe_input": ()}, "^y_fp8: "),
        (vllm.mhc_pre_delayed_tilelang, {"x": torch.ones(5, 1023, dtype=torch.bfloat16)}, "^x: "),
        (vllm.mhc_pre_delayed_tilelang, {"x": torch.ones(6, 4096, dtype=torch.bfloat16)}, "^x: "),
    ],
)
def test_what_cannot_be_served_is_refused(function, changes, message):
    with pytest.raises(ValueError, match=message):
        function(**good_arguments(function) | changes)
