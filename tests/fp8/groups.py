"""Grouped products to test, and the checks that the emulator makes too."""

import itertools
from typing import NamedTuple

import torch

from sennit import fp8

from .cases import E4M3, WIDE_TYPES, assert_equal, cast, poisoned
from .layers import SCALE_TYPES, WEIGHT_BLOCKS, X_BLOCKS, dequantize, exact_layer


class Groups(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor
    scale_b: torch.Tensor
    offsets: torch.Tensor
    values: torch.Tensor  # in float64

    def run(self, **options):
        return fp8.grouped_mm(*self[:5], **options)


def exact_groups(device, counts, n, k, x_block, block, types=SCALE_TYPES[:1] * 2, spare=0, e4m3=E4M3):
    """`spare` rows of NaN follow the last group."""
    m = sum(counts)
    rows = exact_layer("cpu", (m + spare, k), 1, block, x_block, types, e4m3=e4m3)
    layer = exact_layer("cpu", (1, len(counts), k), n, block, x_block, types, batched=True, e4m3=e4m3)
    parts = dequantize(rows.q, rows.x_scale, x_block)[:m].split(counts)
    values = [x @ w.T for x, w in zip(parts, dequantize(layer.weight, layer.scale, block), strict=True)]
    rows.q[m:] = torch.nan
    offsets = torch.tensor(counts).cumsum(0).int()
    tensors = rows.q, layer.weight.mT, rows.x_scale, layer.scale.mT, offsets
    return Groups(*(tensor.to(device) for tensor in tensors), torch.cat([*values, torch.zeros(spare, n)]))


def assert_groups_are_exact(groups, dtype=torch.float32):
    out = poisoned(groups.values.shape, dtype, groups.a.device)
    assert groups.run(out=out) is out
    assert_equal(out.cpu(), cast(groups.values, dtype))


def check_each_layout(device, e4m3):
    shapes = itertools.cycle([([3, 0, 18], 264, 144), ([0, 1], 37, 272), ([5, 2, 0], 136, 48)])
    types = itertools.cycle(
        [SCALE_TYPES[:1] * 2, SCALE_TYPES, SCALE_TYPES[::-1], SCALE_TYPES[1:] * 2, SCALE_TYPES]
    )
    dtypes = itertools.cycle([*WIDE_TYPES, torch.float32, torch.float32])
    for block, x_block in itertools.product(WEIGHT_BLOCKS, X_BLOCKS):
        groups = exact_groups(device, *next(shapes), x_block, block, next(types), spare=2, e4m3=e4m3)
        assert_groups_are_exact(groups, next(dtypes))


def check_each_size_of_group(device, e4m3):
    many = [1 if group % 90 == 0 else 0 for group in range(600)]
    for counts, k, spare in (([64, 65, 0, 129], 32, 0), (many, 16, 70), ([0, 0], 16, 3), ([2, 1], 0, 1)):
        assert_groups_are_exact(exact_groups(device, counts, 8, k, (1, 32), (32, 32), spare=spare, e4m3=e4m3))


def check_that_a_gpu_gives_nan_for_unsound_offsets(device, e4m3):
    groups = exact_groups(device, [3, 70, 2], 24, 32, (1, None), (1, None), e4m3=e4m3)
    for offsets in ([3, 2, 75], [-1, 73, 75], [3, 73, 76], [2**31 - 1] * 3):
        assert groups._replace(offsets=groups.offsets.new_tensor(offsets)).run().isnan().all()
