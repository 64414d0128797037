"""Tensors whose memory does not hold their values, through the public functions."""

import pytest
import torch

from mhc.cases import OPS, make_case
from mhc.checks import assert_same_bits
from sennit import fp8
from sennit.comm import Communicator


def zero_rows(like):
    return torch._efficientzerotensor((len(like) + 4, *like.shape[1:]), dtype=like.dtype, device=like.device)[
        2:-2
    ]


@pytest.mark.parametrize("op", OPS)
def test_each_argument_of_the_boundary(device, op):
    case = make_case(device, 4, 128, dtype=torch.float32, shifted=True)
    for name, tensor in case.arguments(op).items():
        for lazy, plain in (
            (torch._neg_view(-tensor), tensor),
            (zero_rows(tensor), torch.zeros_like(tensor)),
        ):
            assert_same_bits(case.run(op, **{name: lazy}).map(torch.clone), case.run(op, **{name: plain}))


@pytest.mark.parametrize(
    ("name", "negated", "zero"), [("scale_b", -256, 0), ("bias", 126, 128), ("scale_result", -256, 0)]
)
def test_each_list_of_products(device, name, negated, zero):
    ones = torch.ones(128, 128, device=device).to(fp8.e4m3(device))
    lazy = torch.full((128 if name == "bias" else 1,), 2j, device=device).conj().imag
    for given, right in ((lazy, negated), (zero_rows(lazy), zero)):
        assert fp8.scaled_mm(ones, ones.t(), **{name: given}).eq(right).all()
        assert fp8.scaled_mm_list(ones, [ones.t()], **{name: [given]})[0].eq(right).all()


def test_a_gather_from_and_into_conjugated_views(device):
    x = torch.randn(6, dtype=torch.complex64, device=device)
    with Communicator.local([device])[0] as comm:
        assert torch.equal(comm.all_gather(x.conj()), x.conj())
        assert torch.equal(comm.all_gather(x, out=torch.empty_like(x).conj()), x)


def test_a_view_of_a_storage_that_was_freed_is_refused(device):
    """FSDP leaves its parameters so between their uses."""
    case = make_case(device, 4, 128)
    whole = torch.cat([case.fn, case.fn])
    fn = whole[24:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"fn: .* storage has been freed"):
        case.run(fn=fn)
