"""Gathers and scatters of parts that differ in length."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .groups import Group
from .reference import DTYPES, assert_errors, assert_same_bits, each_kernel
from .shards import Uneven, each_split


def check(group, call):
    for forced in each_kernel(group.device, call.name):
        with forced:
            outputs = group.run(call.run)
        assert_same_bits(outputs, call.expected(), f"{call.name} of {call.xs[0].shape} in {call.sizes}")


@each_split
@pytest.mark.parametrize("world", range(1, 9))
def test_every_world_size_with_idle_ranks_anywhere(make_group, device, name, world):
    group = make_group(device, world)
    patterns = ([5, 0, 1, 9, 0, 0, 2, 33][:world], [0] * (world - 1) + [7], range(1, world + 1))
    for index, sizes in enumerate(patterns):
        for shape in ((None,), (None, 1024), (3, None, 7)):
            check(group, Uneven(device, name, sizes, shape, DTYPES[index]))


@settings(max_examples=40)
@given(
    name=st.sampled_from(["all_gather", "reduce_scatter"]),
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    before=st.lists(st.integers(0, 5), max_size=2),
    after=st.lists(st.integers(0, 9), max_size=2),
    dtype=st.sampled_from(DTYPES),
    from_the_back=st.booleans(),
)
def test_any_shape_and_dimension(device, name, sizes, before, after, dtype, from_the_back):
    call = Uneven(device, name, sizes, (*before, None, *after), dtype)
    call.dim -= call.xs[0].dim() * from_the_back
    with Group(device, len(sizes)) as group:
        check(group, call)


@each_split
@pytest.mark.parametrize("registered", [False, True], ids=["copied", "registered"])
def test_large_parts(make_group, device, name, registered):
    group, call = make_group(device, 4), Uneven(device, name, [150, 0, 1, 90], (None, 7168))
    for comm, x in zip(group.comms, call.xs, strict=True):
        assert not registered or comm.register(x) == (x.numel() > 0)
    assert_same_bits(group.run(call.run), call.expected())


@pytest.mark.parametrize("dtype", ["bool", "int64", "float8_e8m0fnu", "complex128"])
def test_a_gather_moves_any_type(make_group, device, dtype):
    dtype, sizes = getattr(torch, dtype), [2, 0, 5]
    raw = torch.randint(2 if dtype == torch.bool else 256, (7, 3 * dtype.itemsize), dtype=torch.uint8)
    xs = raw.to(device).view(dtype).split(sizes)
    outputs = make_group(device, 3).run(lambda comm: comm.all_gather(xs[comm.rank], sizes=sizes))
    assert_same_bits(outputs, [raw.view(dtype)] * 3)


@each_split
def test_strided_tensors(make_group, device, name):
    for sizes in ([4], [4, 0, 3]):  # a lone rank loads the kernels that copy
        call = Uneven(device, name, sizes, (6, None))
        call.xs = [x.T.contiguous().T for x in call.xs]
        right = call.expected()
        wide = [tensor.new_zeros(*tensor.shape, 2) for tensor in right]
        make_group(device, len(sizes)).run(
            lambda c, call=call, wide=wide: call.run(c, out=wide[c.rank][..., 0])
        )
        assert_same_bits([tensor[..., 0] for tensor in wide], right)
        assert not any(tensor[..., 1].any() for tensor in wide)


@each_split
def test_equal_sizes_are_the_plain_call(make_group, device, name):
    call = Uneven(device, name, [2, 2, 2], (None, 5))
    outputs = make_group(device, 3).run(lambda comm: call.run(comm, sizes=call.sizes if comm.rank else None))
    assert_same_bits(outputs, call.expected())


@each_split
def test_any_sequence_of_integers(make_group, device, name):
    call = Uneven(device, name, range(5), (None, 3))
    kinds = (tuple(range(5)), range(5), torch.Size(range(5)), np.arange(5), list(np.arange(5, dtype="uint8")))
    outputs = make_group(device, 5).run(lambda comm: call.run(comm, sizes=kinds[comm.rank]))
    assert_same_bits(outputs, call.expected())


@each_split
@pytest.mark.parametrize(("sizes", "width"), [([0, 0], 4), ([1, 2], 0)], ids=["no rows", "no columns"])
def test_only_a_call_that_is_empty_on_all_ranks_needs_no_peer(make_group, device, name, sizes, width):
    group, empty = make_group(device, 2), Uneven(device, name, sizes, (None, width))
    assert_same_bits(empty.run(group.comms[0]), empty.expected()[0])
    assert_errors(group.attempt(Uneven(device, name, [1, 0], (None, 4)).run), "after 1 empty")


@each_split
def test_max_bytes_bounds_the_largest_input_on_every_rank(make_group, device, name):
    group = make_group(device, 2, max_bytes=1000)
    fits, past = [[5, 0], [6, 0]] if name == "all_gather" else [[2, 3], [2, 4]]
    check(group, Uneven(device, name, fits, (None, 100)))
    assert_errors(group.attempt(Uneven(device, name, past, (None, 100)).run), "max_bytes")
