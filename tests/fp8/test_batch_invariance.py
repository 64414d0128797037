"""With `batch_invariant`, a row has the same bits whatever M is and wherever it sits."""

import contextlib
import functools

import pytest
import torch

from sennit import fp8, pack

from .cases import ALL_RECIPES, E4M3, E5M2, assert_same_bits, each_recipe, random_case
from .kernels import PRODUCT, check_with, each_kernel

# Where they start and how many there are: the edges of every tiling, at odd places.
BATCHES = [(0, 1), (77, 1), (3, 16), (5, 17), (100, 33), (1, 64), (9, 129), (40, 257)]


def rows_of(case, first, count):
    rows = slice(first, first + count)
    return case.replace(a=case.a[rows], scale_a=case.scale_a[rows] if case.scale_a.dim() else case.scale_a)


def check_batches(case, whole, **options):
    for first, count in BATCHES:
        part = rows_of(case, first, count).run(whole.dtype, batch_invariant=True, **options)
        assert_same_bits(part, whole[first : first + count], f"{count} rows from {first} of {case}")


@each_recipe
@pytest.mark.parametrize("k", [96, 3200, 1001])
def test_a_rows_bits_depend_on_neither_m_nor_its_place(device, recipe, k):
    m, n = (300, 136) if device == "cpu" else (4100, 1160)
    for types, dtype, fast in [
        ((E4M3, E4M3), torch.float32, False),
        ((E4M3, E4M3), torch.float32, True),
        ((E5M2, E4M3), torch.bfloat16, False),
    ]:
        case = random_case(device, recipe, m, n, k, types).replace(
            bias=torch.linspace(-1, 1, n, device=device)
        )
        check_batches(case, case.run(dtype, batch_invariant=True, use_fast_accum=fast), use_fast_accum=fast)


@pytest.mark.gpu
@each_kernel(PRODUCT)
def test_all_tuned_kernels_give_the_same_bits_and_so_do_those_of_each_other_kind(kernel):
    k = 7169 if "portable" in kernel else 7168  # which decides the kind that the rule picks
    cases = [random_case("cuda", recipe, 300, 264, k) for recipe in ALL_RECIPES]
    general = "fp8_general_16x16" + ("_amd" if torch.version.hip else "")  # no rule picks it for these calls
    with pack.force(PRODUCT, general) if "general" in kernel else contextlib.nullcontext():
        checks = [
            functools.partial(check_batches, c, c.run(torch.float32, batch_invariant=True)) for c in cases
        ]
    check_with(PRODUCT, kernel, checks)


def test_a_list_and_a_given_out(device):
    case = random_case(device, "block", 1100 if device == "cuda" else 20, 256, 7168)
    expected = case.run(torch.float32, batch_invariant=True)[7:8]
    row = rows_of(case, 7, 1)
    (listed,) = fp8.scaled_mm_list(
        row.a, [row.b], row.scale_a, [row.scale_b], out_dtype=torch.float32, batch_invariant=True
    )
    assert_same_bits(listed, expected)
    assert_same_bits(row.run(out=torch.empty_like(expected), batch_invariant=True), expected)


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant: expected True or False, got int"):
        random_case("cpu", "row", 1, 16, 16).run(batch_invariant=1)
