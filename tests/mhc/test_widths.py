"""The tuned kernels in both 16-bit types, at widths whose last slice is short or whose rows are."""

import pytest
import torch

from sennit import pack

from .cases import BOUNDARY_OPS, CASTS, OPS, PER_TOKEN, each_form, each_half, make_case
from .checks import assert_accurate, assert_fp8_is_cast_of_y, assert_same_bits
from .gpu import assert_few_sms_suffice, capture, launches_of, need_tuned_boundary
from .gradients import assert_gradients_accurate, assert_same_gradients, gradients, make_upstream
from .test_in_place import check as check_in_place
from .test_terms import make_terms

pytestmark = pytest.mark.gpu

SOURCES = {"post_pre": "mix", "pre": "residual", "head": "residual", "expand_pre": "expand"}

each_width = pytest.mark.parametrize("hidden", [64, 192, 320, 768, 1024, 2560, 2880, 3584, 4096, 16448])


@pytest.fixture(autouse=True)
def _tuned():
    need_tuned_boundary()


def run(form, case, op="post_pre", **options):
    if form.endswith("_solo") and torch.cuda.get_device_capability()[0] == 12:
        pytest.skip("sm_120 has no room for solo warps")
    suffix = "_fp16" if case.x.dtype == torch.float16 else ""
    with pack.force(f"mhc.{op}", f"mhc_sm90_{form}{suffix}"):
        return case.run(op, **options)


def assert_backward_accurate(case, op="post_pre", factor=1.0):
    upstream = {name: factor * gradient for name, gradient in make_upstream(case, op).items()}
    got = gradients(case, op, upstream)
    assert_gradients_accurate(case, op, upstream, got, returned=case.run().residual)


@each_half
@each_width
def test_every_op_is_tuned_and_accurate(hidden, dtype):
    for tokens, norm in ((3, torch.float32), (141, False), (1301, True)):
        case = make_case("cuda", tokens, hidden, dtype=dtype, norm=norm)
        for op in OPS:
            assert_accurate(case, case.run(op), op)
            assert pack.last_kernel().startswith("mhc_sm90")


@each_half
@each_width
def test_casts_end_with_the_row(hidden, dtype):
    for tokens in (3, 141, 1301):
        case = make_case("cuda", tokens, hidden, dtype=dtype, shifted=True)
        for op, options in zip(BOUNDARY_OPS * 2, (*CASTS, *CASTS[1:], CASTS[0]), strict=True):
            result = case.run(op, **options)
            assert_fp8_is_cast_of_y(result, **options)
            # Without y, the sums meet in a row of half the bytes.
            assert_same_bits(case.run(op, **options, return_y=False), result._replace(y=None))


@each_half
@each_width
def test_every_op_has_tuned_and_accurate_gradients(hidden, dtype):
    for tokens, ops in ((19, OPS), (1301, OPS[:1])):
        case = make_case("cuda", tokens, hidden, dtype=dtype)
        for op in ops:
            assert_backward_accurate(case.but(fn=case.fn * min(1, (7168 / hidden) ** 0.5)), op)
    shape = {"dtype": "bf16" if dtype == torch.bfloat16 else "fp16", "streams": 4, "hidden": hidden}
    for stage in ("sums", "rows"):
        call = pack.Call(f"mhc_backward.{stage}", shape | {"tokens": 19}, device=0)
        assert pack.explain(call)["kernel"].startswith("mhc_backward_sm90")


@each_half
@each_form
@pytest.mark.parametrize("hidden", [64, 320, 768, 1856, 2048])
def test_the_three_forms_give_the_same_bits(hidden, shifted, dtype):
    for tokens, norm in ((1, True), (9, False), (64, torch.float32), (700, True), (9001, torch.float32)):
        case = make_case("cuda", tokens, hidden, dtype=dtype, shifted=shifted, norm=norm)
        for options in ({}, *CASTS):
            expected = run("mix_s3", case, **options)
            for form in ("mix_solo", "decode_compact")[: 1 + (tokens <= 64)]:
                assert_same_bits(run(form, case, **options, out=expected.blank()), expected)


@each_half
@pytest.mark.parametrize("op", SOURCES)
@pytest.mark.parametrize("hidden", [64, 768, 1856])
def test_solo_warps_give_the_teams_bits_from_any_source(hidden, op, dtype):
    for tokens, norm in ((1, True), (700, False), (9001, torch.float32)):
        case = make_case("cuda", tokens, hidden, dtype=dtype, norm=norm)
        for options in ({}, *CASTS)[: None if op in BOUNDARY_OPS else 1]:
            both = (run(f"{SOURCES[op]}_{form}", case, op, **options) for form in ("solo", "s3"))
            assert_same_bits(*both)


@each_half
@pytest.mark.parametrize("op", ["post_pre", "expand_pre"])
@pytest.mark.parametrize("hidden", [2048, 2560, 2880, 5120])
def test_one_pass_over_a_row_gives_the_bits_of_two(hidden, op, dtype):
    case = make_case("cuda", 1301, hidden, dtype=dtype)
    assert_same_bits(case.run(op).rows(slice(200)), case.rows(slice(200)).run(op))


@each_half
@pytest.mark.parametrize("hidden", [320, 1024, 2880])
@pytest.mark.parametrize("tokens", [5, 2500])
def test_in_place(tokens, hidden, dtype):
    check_in_place(make_case("cuda", tokens, hidden, dtype=dtype))


@each_half
def test_terms_at_a_ragged_width(dtype):
    case = make_case("cuda", 8, 2880, dtype=dtype)
    terms = make_terms(case, 7)
    assert_same_bits(case.run(x=terms), run("mix_s3", case, x=terms))


@each_half
@pytest.mark.parametrize("hidden", [320, 2880])
def test_a_short_slice_reads_nothing_of_the_next_row(hidden, dtype):
    case = make_case("cuda", 700, hidden, dtype=dtype)
    upstream, even = make_upstream(case, "post_pre"), slice(None, None, 2)
    expected, clean = case.run().rows(even), gradients(case, "post_pre", upstream)
    for tensor in (case.x, case.residual, *upstream.values()):
        tensor[1::2] = float("nan")
    assert_same_bits(case.run().rows(even), expected)
    assert_same_bits(case.rows(slice(8)).run().rows(even), expected.rows(slice(4)))
    both = (gradients(case, "post_pre", upstream), clean)
    assert_same_gradients(*({name: g[name][even] for name in PER_TOKEN[:4]} for g in both))


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**24])
@pytest.mark.parametrize("tokens", [3, 300])
def test_weights_beyond_the_range_of_fp16(tokens, factor):
    case = make_case("cuda", tokens, 2880, dtype=torch.float16)
    case = case.but(fn=case.fn * factor, scale=case.scale / factor)
    assert_accurate(case, case.run())
    assert_backward_accurate(case)


@pytest.mark.parametrize(("magnitude", "factor"), [(2000.0, 1.0), (1.0, 256.0), (1e-2, 2.0**-6)])
def test_fp16_from_one_end_of_its_range_to_the_other(magnitude, factor):
    case = make_case("cuda", 77, 2880, dtype=torch.float16, magnitude=magnitude)
    assert_accurate(case, case.run())
    assert_backward_accurate(case, factor=factor)


@pytest.mark.parametrize("op", SOURCES)
def test_solo_warps_take_a_large_batch_of_short_rows_in_one_launch(op):
    case = make_case("cuda", 4096, 768)
    assert_same_bits(run(f"{SOURCES[op]}_solo", case, op), run(f"{SOURCES[op]}_s3", case, op))
    assert launches_of(lambda: case.run(op)) == [f"mhc_sm90_{SOURCES[op]}_solo"]


@each_half
@pytest.mark.parametrize("op", SOURCES)
@pytest.mark.parametrize(("form", "hidden"), [("solo", 64), ("solo", 768), ("solo", 2048), ("s3", 2880)])
def test_each_replay_of_a_large_batch_is_a_fresh_run(form, hidden, op, dtype):
    case, kernel = make_case("cuda", 3001, hidden, dtype=dtype), f"{SOURCES[op]}_{form}"
    run(kernel, case, op)  # which may skip
    graph, replayed = capture(lambda: run(kernel, case, op))
    for _ in range(100 if op == "post_pre" and dtype == torch.bfloat16 else 20):
        case.redraw()
        graph.replay()
        assert_same_bits(replayed, run(f"{SOURCES[op]}_s3", case, op))


def test_solo_warps_need_only_one_free_sm():
    case = make_case("cuda", 1500, 1856)
    assert_few_sms_suffice(lambda out: run("mix_solo", case, out=out), run("mix_s3", case))
