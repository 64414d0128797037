"""A token's bits depend on that token and the weights alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sennit import pack

from .cases import BOUNDARY_OPS, OPS, PER_TOKEN, each_dtype, each_form, each_tier, make_case, sm_count
from .checks import assert_accurate, assert_same_bits, differs


def thresholds(device, hidden):
    """Batch sizes on both sides of each point where the division of work changes."""
    sms = sm_count(device)
    one_tile_a_group = 8 * max(1, sms // max(1, hidden // 256))
    edges = {2, 4, 8, 16, 32, 64, sms, 4 * sms, one_tile_a_group, 2 * one_tile_a_group}
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


SHAPES = pytest.mark.parametrize(
    ("dtype", "streams", "hidden"),
    [
        pytest.param(torch.bfloat16, 4, 1024, id="tuned-1024"),
        pytest.param(torch.bfloat16, 4, 7168, id="tuned-7168"),
        pytest.param(torch.bfloat16, 4, 1000, id="bf16"),
        pytest.param(torch.float16, 3, 333, id="fp16"),
        pytest.param(torch.float32, 8, 520, id="fp32"),
    ],
)


@SHAPES
@each_form
def test_one_token_gives_the_same_bits_in_every_row_of_every_batch(device, shifted, dtype, streams, hidden):
    token = make_case(device, 1, hidden, streams, dtype, shifted=shifted)
    alone = token.run(quant="1x128")
    assert_accurate(token, alone)
    for tokens in thresholds(device, hidden):
        copies = torch.zeros(tokens, dtype=torch.long, device=device)
        assert_same_bits(token.rows(copies).run(quant="1x128"), alone.rows(copies))


@SHAPES
@pytest.mark.parametrize("op", OPS)
def test_bits_depend_on_neither_the_batch_nor_the_neighbours(device, op, dtype, streams, hidden):
    sizes = thresholds(device, hidden)
    case = make_case(device, sizes[-1] + 50, hidden, streams, dtype)
    whole = case.run(op)
    assert_accurate(case, whole, op)
    generator = torch.Generator().manual_seed(0)
    for tokens in sizes:
        chosen = torch.randperm(len(case.x), generator=generator)[:tokens].to(device)
        assert_same_bits(case.rows(chosen).run(op), whole.rows(chosen))


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("hidden", [4096, 5120, 7168, 4104], ids=["4096", "5120", "7168", "portable"])
@pytest.mark.parametrize("op", OPS)
def test_bits_hold_from_one_token_to_thousands(op, hidden, shifted):
    """Every T up to 300 and a spread of larger ones, each from another place in the whole."""
    total = 8192 + 61
    case = make_case("cuda", total, hidden, shifted=shifted)
    options = {"quant": "1x128"} if op in BOUNDARY_OPS else {}
    whole = case.run(op, **options)
    sizes = [*range(1, 300), *range(300, 8192, 331), 1024, 1025, 4096, 8192]
    flags = []
    for tokens in sizes:
        first = 977 * tokens % (total - tokens)
        part = slice(first, first + tokens)
        flags.append(differs(case.rows(part).run(op, **options), whole.rows(part)))
    assert [tokens for tokens, flag in zip(sizes, torch.stack(flags).tolist(), strict=True) if flag] == []


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("op", OPS)
def test_both_forms_of_the_portable_kernel_give_the_same_bits(op, dtype):
    case, results = make_case("cuda", 700, 9000, dtype=dtype), []
    label = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype]
    for form in ("n4", "any"):
        with pack.force(f"mhc.{op}", f"mhc_portable_{label}_{form}"):
            results.append(case.run(op))
    assert_same_bits(*results)


@each_form
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7168), (65, 4096), (1025, 7168), (600, 1000)])
def test_thirty_repeats(device, tokens, hidden, shifted):
    case = make_case(device, tokens if device == "cuda" else min(tokens, 100), hidden, shifted=shifted)
    first = case.run(quant="1x32")
    out = first.blank()
    for _ in range(30):
        assert_same_bits(case.run(quant="1x32", out=out.poison()), first)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_bits_do_not_depend_on_the_thread_count(threads):
    case = make_case("cpu", 75, 4096)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = case.run()
        torch.set_num_threads(threads)
        assert_same_bits(case.run(out=alone.blank()), alone)
    finally:
        torch.set_num_threads(before)


@each_tier
def test_calls_from_several_threads(device, hidden):
    cases = [make_case(device, 30 + seed, hidden, seed=seed) for seed in range(4)]
    expected = [case.run() for case in cases]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: case.run(), cases * 10))
    for got, wanted in zip(results, expected * 10, strict=True):
        assert_same_bits(got, wanted)


@each_tier
@each_form
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("op", OPS)
def test_a_nan_stays_in_its_token(device, op, value, shifted, hidden):
    tokens = 4 * sm_count(device) + 5
    case = make_case(device, tokens, hidden, shifted=shifted)
    options = {"quant": "1x128"} if op in BOUNDARY_OPS else {}
    clean = case.run(op, **options)
    victims = [0, 7, 10, tokens - 1]
    others = torch.tensor([token for token in range(tokens) if token not in victims], device=device)
    for name in PER_TOKEN:
        if case.arguments(op).get(name) is None:
            continue
        spoilt = case.map(torch.clone, [name])
        getattr(spoilt, name).flatten(1)[victims, -1] = value
        result = spoilt.run(op, **options)
        assert_same_bits(result.rows(others), clean.rows(others))
        shown = result.residual if op == "post" else result.y
        assert not shown[victims].flatten(1).isfinite().all(1).any(), f"{name}: the fault vanished"
