"""Small calls that reach every kernel, for compute-sanitizer.

Inputs and the reference stay on the CPU, so that Sennit's are the only kernels to instrument. Turn
PyTorch's caching allocator off (PYTORCH_NO_CUDA_MEMORY_CACHING=1), or it hides reads past a tensor.
"""

import pytest
import torch

from sennit import pack

from .cases import BOUNDARY_OPS, OPS, each_dtype, each_half, make_case, sm_count
from .checks import assert_accurate, assert_fp8_is_cast_of_y
from .gpu import has_hopper_kernels
from .gradients import assert_gradients_accurate, gradients, make_upstream, run_on

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


def check_on_gpu(case, op, quant=None, scale_format=None):
    options = {"quant": quant, "scale_format": scale_format} if quant and op in BOUNDARY_OPS else {}
    result = case.map(torch.Tensor.cuda).run(op, **options).map(torch.Tensor.cpu)
    assert_accurate(case, result, op)
    if options:
        assert_fp8_is_cast_of_y(result, quant, scale_format=scale_format)


@pytest.mark.parametrize("op", OPS)
def test_tuned_kernels(op):
    check_on_gpu(make_case("cpu", 11, 1024), op, "1x128")
    check_on_gpu(make_case("cpu", 3, 2048, shifted=True, norm=False), op, "1x32")
    check_on_gpu(make_case("cpu", 3, 4096), op, "1x128", "ue8m0")


@each_half
@pytest.mark.parametrize("hidden", [64, 320])
def test_tuned_kernels_with_a_short_last_slice(hidden, dtype):
    for op in OPS:
        check_on_gpu(make_case("cpu", 11, hidden, dtype=dtype), op, "1x32")
        check_backward_on_gpu(make_case("cpu", 11, hidden, dtype=dtype), op)
        check_on_gpu(make_case("cpu", 8 * sm_count("cuda") + 5, hidden, dtype=dtype), op, "1x128")


def test_tuned_kernel_with_a_row_that_it_reads_twice():
    check_on_gpu(make_case("cpu", 9, 14336, norm=torch.float32), "post_pre", "1x32")


def test_tuned_kernel_with_enough_tiles_to_reuse_its_stages():
    groups = max(1, sm_count("cuda") // 28)
    check_on_gpu(make_case("cpu", 7 * 8 * groups + 3, 7168), "post_pre")


@pytest.mark.parametrize("tokens_a_block", [2, 3], ids=["two passes", "one pass"])
def test_tuned_kernel_with_enough_tokens_to_reuse_its_slots(tokens_a_block):
    check_on_gpu(make_case("cpu", tokens_a_block * sm_count("cuda") + 5, 2048), "post_pre", "1x128")


@each_dtype
def test_portable_kernels(dtype):
    for op in OPS:
        check_on_gpu(make_case("cpu", 3, 301, 3, dtype), op, "1x32")
    check_on_gpu(make_case("cpu", 3, 301, 3, dtype), "post_pre", "1x128", "ue8m0")
    check_on_gpu(make_case("cpu", 2, 136, 8, dtype, shifted=True), "post_pre", "1x128")
    check_on_gpu(make_case("cpu", 4 * sm_count("cuda") + 1, 40, 2, dtype), "post_pre", "1x128")
    check_on_gpu(make_case("cpu", 19, 264, 4, dtype), "post_pre", "1x32")


def kernels_in_the_pack(op):
    """Those that a rule or a row of the tables in use picks. Every pack has the portable ones of sm_90."""
    (spec,) = (spec for spec in pack.describe()["ops"] if spec["name"] == f"mhc.{op}")
    (target,) = pack.plan("sm_90a" if has_hopper_kernels() else "sm_90")["targets"]
    built = {kernel["name"] for job in target["jobs"] for kernel in job["kernels"]}
    return [name for name in spec["kernels"] if name in built]


@pytest.mark.parametrize("op", OPS)
def test_every_kernel_in_the_pack(op):
    names = kernels_in_the_pack(op)
    assert names
    for name in names:
        dtype = torch.float16 if "fp16" in name else torch.float32 if "fp32" in name else torch.bfloat16
        with pack.force(f"mhc.{op}", name):
            for scale_format in ("f32", "ue8m0"):
                check_on_gpu(make_case("cpu", 5, 1024, dtype=dtype), op, "1x128", scale_format)
        assert pack.last_kernel() == name


def check_backward_on_gpu(case, op, names=None):
    upstream = make_upstream(case, op, names)
    got = gradients(case, op, upstream, run=run_on("cuda"))
    assert_gradients_accurate(case, op, upstream, got)


@pytest.mark.parametrize("op", OPS)
def test_tuned_backward_kernels(op):
    check_backward_on_gpu(make_case("cpu", 11, 1024), op)
    check_backward_on_gpu(make_case("cpu", 3, 256, shifted=True, norm=False), op)


def test_tuned_backward_kernels_with_absent_gradients():
    check_backward_on_gpu(
        make_case("cpu", 11, 1024, norm=torch.float32), "post_pre", ["post_mix", "comb_mix"]
    )


def test_tuned_backward_kernels_with_enough_tiles_to_reuse_their_stages():
    check_backward_on_gpu(make_case("cpu", 5 * 16 + 3, 17408), "post_pre")


@each_dtype
def test_portable_backward_kernels(dtype):
    for op in OPS:
        check_backward_on_gpu(make_case("cpu", 19, 301, 3, dtype), op)
    check_backward_on_gpu(make_case("cpu", 9, 520, 8, dtype, shifted=True), "post_pre")
