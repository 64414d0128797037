"""Runs checks on one kernel of the catalog."""

import pytest

from mhc.gpu import has_hopper_kernels
from sennit import pack

CAST, BOTH_CASTS, PRODUCT = "fp8.quantize", "fp8.quantize_both", "fp8.scaled_mm"


def each_kernel(op, keep=lambda kernel: True):
    (spec,) = (spec for spec in pack.describe()["ops"] if spec["name"] == op)
    return pytest.mark.parametrize("kernel", list(filter(keep, spec["kernels"])))


def each_kernel_of_a_layer():
    """No layer has 1x128 scales on both sides."""
    return each_kernel(PRODUCT, keep=lambda kernel: not kernel.endswith("_columns"))


def check_with(op, kernel, checks):
    """Makes each of `checks` that the kernel can serve. With Hopper's pack, all but AMD's must serve some."""
    served, refusal = 0, None
    with pack.force(op, kernel):
        for check in checks:
            try:
                check()
            except RuntimeError as error:
                if not str(error).startswith("the forced kernel"):
                    raise
                refusal = str(error)
            else:
                assert pack.last_kernel() == kernel
                served += 1
    if not served and (not has_hopper_kernels() or "is only for gfx" in refusal):
        pytest.skip(refusal)
    assert served, refusal
