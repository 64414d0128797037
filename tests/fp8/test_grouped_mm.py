"""`fp8.grouped_mm`."""

import re

import pytest
import torch

from mhc.gpu import capture

from . import groups
from .cases import E4M3, E5M2, assert_same_bits, is_poisoned, poisoned
from .groups import assert_groups_are_exact, exact_groups


def by_rows(device):
    return exact_groups(device, [3, 0, 4], 40, 160, (1, None), (1, None))


@pytest.mark.parametrize("check", [groups.check_each_layout, groups.check_each_size_of_group])
def test_on_each_device(device, check):
    check(device, E4M3)


def test_scales_in_pytorchs_shapes(device):
    case = by_rows(device)
    assert_groups_are_exact(case._replace(scale_a=case.scale_a[:, 0], scale_b=case.scale_b[:, 0]))
    case = exact_groups(device, [3, 0, 4], 40, 160, (None, None), (None, None))
    assert_groups_are_exact(case._replace(scale_b=case.scale_b.flatten()))


def test_any_strides(device):
    case = exact_groups(device, [3, 0, 4], 200, 160, (1, 32), (32, 32))
    turned = {name: getattr(case, name).mT.contiguous().mT for name in ("a", "scale_a")}
    turned |= {name: getattr(case, name).contiguous() for name in ("b", "scale_b")}
    assert_groups_are_exact(case._replace(**turned, offsets=case.offsets.repeat_interleave(2)[::2]))
    assert case.run().dtype == torch.bfloat16


def test_no_rows_and_no_groups(device):
    case = by_rows(device)
    assert case._replace(a=case.a[:0], scale_a=case.scale_a[:0], offsets=0 * case.offsets).run().shape == (
        0,
        40,
    )
    none = {name: getattr(case, name)[:0] for name in ("b", "scale_b", "offsets")}
    assert_groups_are_exact(case._replace(**none, values=0 * case.values))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("a", lambda t: t.view(E5M2), TypeError, "a: expected float8_e4m3fn or float8_e4m3fnuz, got"),
        ("b", lambda t: t[0], ValueError, "b: expected shape [G, 160, N] to match a [7, 160], got [160, 40]"),
        (
            "b",
            lambda t: t.mT,
            ValueError,
            "b: expected shape [G, 160, N] to match a [7, 160], got [3, 40, 160]",
        ),
        (
            "scale_a",
            lambda t: t[1:],
            ValueError,
            "expected [7], one value, [7, 1], [7, 2] or [7, 5], got shape [6, 1]",
        ),
        (
            "scale_b",
            lambda t: t.mT,
            ValueError,
            "expected [3], [3, 40], one value, [3, 1, 40], [3, 2, 1], [3, 5, 2] or",
        ),
        ("scale_b", lambda t: None, TypeError, "scale_b: expected a tensor, got None"),
        ("offsets", lambda t: t.long(), TypeError, "offsets: expected int32, got int64"),
        ("offsets", lambda t: t[1:], ValueError, "offsets: expected shape [3], got [2]"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, name, change, error, message):
    case, out = by_rows(device), poisoned((7, 40), torch.bfloat16, device)
    with pytest.raises(error, match=re.escape(message)):
        case._replace(**{name: change(getattr(case, name))}).run(out=out)
    assert is_poisoned(out)


def test_a_ragged_k_is_refused(device):
    with pytest.raises(
        ValueError, match=re.escape("a: expected shape [M, K] with K a multiple of 16, got [1, 24]")
    ):
        exact_groups(device, [1], 8, 24, (1, None), (1, None)).run()


def test_the_cpu_refuses_unsound_offsets():
    case, out = by_rows("cpu"), poisoned((7, 40), torch.bfloat16, "cpu")
    for offsets, message in (
        ([3, 2, 7], "offsets[1]: expected 3 to 7"),
        ([3, 3, 8], "offsets[2]: expected 3 to 7"),
    ):
        with pytest.raises(ValueError, match=re.escape(message)):
            case._replace(offsets=case.offsets.new_tensor(offsets)).run(out=out)
    assert is_poisoned(out)


@pytest.mark.gpu
def test_a_gpu_gives_nan_for_unsound_offsets():
    groups.check_that_a_gpu_gives_nan_for_unsound_offsets("cuda", E4M3)


@pytest.mark.gpu
def test_one_graph_serves_any_offsets():
    case = exact_groups("cuda", [100, 100, 100], 264, 272, (1, 128), (128, 128))
    graph, result = capture(case.run)
    for offsets in ([0, 0, 300], [1, 130, 131], [0, 0, 0]):
        case.offsets.copy_(torch.tensor(offsets))
        graph.replay()
        assert_same_bits(result, case.run())
