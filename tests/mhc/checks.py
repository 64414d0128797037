"""The promised accuracy, and equality of bits."""

import torch

from sennit import fp8

from . import reference
from .cases import Result, bits

MIX_TOLERANCE = 1e-4
CHUNK_ELEMENTS = 1 << 26  # of float64 at a time
CPU_ROWS = 192  # beyond this many tokens, the CPU's slow reference checks a sample


def l2_bound(name, dtype, values):
    if dtype == torch.float32:
        return 1e-5
    large, small = {"residual": (2e-3, 4e-3), "y": (3e-3, 1.2e-2)}[name]
    return (large if values >= 4096 else small) / (8 if dtype == torch.float16 else 1)


def assert_close_in_l2(name, got, expected, by_row=None):
    """Holds each token to the bound as well as the whole, so that one wrong row cannot hide.

    `by_row`, if given, is what each token is held to.
    """
    assert got.shape == expected.shape, name
    by_row = expected if by_row is None else by_row
    errors = (got.double() - by_row).flatten(1).norm(dim=1)
    sizes = by_row.flatten(1).norm(dim=1)
    whole = (got.double() - expected).norm() / expected.norm()
    whole, worst = torch.stack([whole, (errors / sizes).max()]).tolist()
    assert whole <= l2_bound(name, got.dtype, got.numel()), f"{name}: relative L2 error"
    assert worst <= l2_bound(name, got.dtype, got[0].numel()), f"{name}: row {(errors / sizes).argmax()}"


def assert_mix_close(name, got, expected):
    assert (got.shape, got.dtype) == (expected.shape, torch.float32), name
    error = (got.double() - expected).abs().max().item()
    assert error <= MIX_TOLERANCE, name


def _assert_rows_accurate(case, op, result):
    numbers = reference.Numbers(**case.numbers)
    rows = case.residual if op == "head" else result.residual
    if op in ("post_pre", "post"):
        expected = reference.post(case.x, case.residual, case.post_mix, case.comb_mix)
        assert_close_in_l2("residual", rows, expected)
    else:
        assert torch.equal(rows, case.x[:, None].expand_as(rows) if op == "expand_pre" else case.residual)
    if op == "post":
        return
    rows = rows.double()
    if op == "head":
        given = case.arguments(op)
        weights = reference.head_mix(rows, given["fn"], given["scale"], given["base"], numbers)
    else:
        mixes = reference.mixes(rows, case.fn, case.scale, case.base, numbers)
        for name, expected in zip(("pre_mix", "post_mix", "comb_mix"), mixes, strict=True):
            assert_mix_close(name, getattr(result, name), expected)
        weights = mixes[0] if case.pre_mix is None else case.pre_mix
    # With equal streams u is a multiple of x, so that its prescribed rounding does not average out in a row.
    rounded = reference.collapse(rows, weights, case.norm_weight, numbers, result.y.dtype)
    assert_close_in_l2("y", result.y, reference.collapse(rows, weights, case.norm_weight, numbers), rounded)


def _rows_to_check(case):
    tokens = len(case.x)
    if case.x.is_cpu and tokens > CPU_ROWS:
        third = CPU_ROWS // 3
        middle = torch.randint(tokens, (third,), generator=torch.Generator().manual_seed(tokens))
        return [torch.cat([torch.arange(third), middle, torch.arange(tokens - third, tokens)])]
    step = max(1, CHUNK_ELEMENTS // case.residual.shape[1:].numel())
    return [slice(start, start + step) for start in range(0, tokens, step)]


def assert_accurate(case, result, op="post_pre"):
    for tensor, like in ((result.residual, case.residual), (result.y, case.x)):
        if tensor is not None:
            assert (tensor.shape, tensor.dtype, tensor.device) == (like.shape, like.dtype, like.device)
    for index in _rows_to_check(case):
        _assert_rows_accurate(case.rows(index), op, result.rows(index))


def assert_same_bits(got, expected):
    for name, ours, theirs in zip(Result._fields, got, expected, strict=True):
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
            if not torch.equal(bits(ours), bits(theirs)):
                places = (bits(ours) != bits(theirs)).nonzero()
                raise AssertionError(f"{name}: {len(places)} elements differ, first {places[0].tolist()}")


def differs(got, expected):
    """Whether any bit differs, as a tensor: asking does not wait for the GPU."""
    pairs = zip(got, expected, strict=True)
    return torch.stack([(bits(a) != bits(b)).any() for a, b in pairs if a is not None]).any()


def assert_fp8_is_cast_of_y(result, quant, dtype=None, scale_format=None):
    dtype = dtype or fp8.e4m3(result.y.device)
    values, scales = reference.cast_to_fp8(result.y, quant, dtype, scale_format=scale_format)
    got = Result(y_fp8=result.y_fp8, y_scale=result.y_scale)
    assert_same_bits(got, Result(y_fp8=values, y_scale=scales))


def assert_untouched(poisoned):
    for name, tensor in poisoned._asdict().items():
        assert tensor is None or bool((bits(tensor) == -1).all()), f"{name} was written"
