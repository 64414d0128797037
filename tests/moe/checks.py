"""What every back end must do. Each check takes a device and its e4m3, so the emulator runs them too."""

import itertools

import torch

from fp8.cases import WIDE_TYPES, assert_equal, assert_same_bits, is_poisoned, l2_error, poisoned
from fp8.layers import E8M0
from mhc import checks as mhc_checks
from mhc.cases import make_case
from sennit import fp8, moe, pack

from .cases import FORMATS, Case, Layers, Weight, pack_codes, random_case, random_layers, scores_of, seeded

SCORINGS = ("sqrtsoftplus", "sigmoid", "softmax")

# Against float64 with the same casts. Two roundings to bf16 give 2.4e-3. In one token, a value of h that lies
# between two of FP8 may also go the other way.
BOUND, TOKEN_BOUND = 4e-3, 3e-2


def assert_is_right(case, device, units=1):
    """`units` are the sizes of the output's columns."""

    def results(case):
        out = poisoned(case.x.shape, case.x.dtype, device)
        return case.run(device, out=out).double() / units, case.values() / units

    got, expected = results(case)
    if expected.any():
        exact = case.values(casts=False) / units
        assert l2_error(got, exact) <= 1.15 * l2_error(expected, exact)
    if device == "cuda" and "sm90" in pack.last_kernel():
        # A wgmma sums in 14 bits, which sends many values of h the other way unless its sums are exact.
        got, expected = results(case.with_few_bits())
    assert ((got - expected).norm(dim=-1) <= TOKEN_BOUND * expected.norm(dim=-1)).all()
    assert not expected.any() or l2_error(got, expected) <= BOUND


def each_format(device, e4m3):
    """Ragged tiles, steps and groups."""
    for name, dtype, limit in zip(
        FORMATS, itertools.cycle(WIDE_TYPES), itertools.cycle([None, 1.5]), strict=False
    ):
        hidden, width = (288, 160) if name == "mxfp4" else (272, 144)
        assert_is_right(random_case(name, 9, 2, hidden, width, 2, dtype, e4m3, swiglu_limit=limit), device)


def a_width_of_288(device, e4m3):
    for name in ("mxfp4", "32x32-e8m0", "128x128-fp32"):
        assert_is_right(random_case(name, 7, 2, 64, 288, e4m3=e4m3, swiglu_limit=10), device)


def exponents_that_lie_far_apart(device, e4m3):
    """Small weights meet large x, and small rows of down are judged in their own units, so that all count."""
    for name in ("mxfp4", "128x128-e8m0", "32x32-fp32"):
        case = random_case(name, 6, 2, 256, 128, dtype=torch.float32, e4m3=e4m3)
        lines, depth = FORMATS[name].block
        sizes = torch.tensor([2.0**-10, 2.0**10]).repeat_interleave(128)
        gate_up, down = case.layers
        layers = Layers(gate_up.times(sizes[::depth]), down.times(sizes[::lines, None]))
        assert_is_right(case.replace(x=case.x / sizes, layers=layers), device, units=sizes)


def small_blocks_beside_large_ones_in_a_row(device, e4m3):
    """x is zero under the large ones."""
    case = random_case("mxfp4", 6, 2, 256, 64, e4m3=e4m3)
    is_large = torch.arange(256) // 32 % 3 == 0
    layers = case.layers._replace(gate_up=case.layers.gate_up.times(1 + (2**20 - 1) * is_large[::32]))
    assert_is_right(case.replace(x=case.x * ~is_large, layers=layers), device)


def assert_down_comes_out_unchanged(exponents, device, e4m3):
    """Token t has an h of 32 at t alone, so its result is column t of a down with these scales."""
    (hidden, groups), form = exponents.shape, FORMATS["mxfp4"]
    width = 32 * groups
    one, four = 2, 6  # as codes
    codes = torch.cat([torch.full((width, hidden), four), one * torch.eye(width, hidden, dtype=torch.int64)])
    scale = torch.tensor([8.0, 1.0]).repeat_interleave(width)[:, None].expand(-1, hidden // 32)
    down = Weight(
        pack_codes(torch.randint(16, (1, hidden, width), generator=seeded(1))),
        (2.0 ** exponents[None]).to(E8M0),
        form,
    )
    layers = Layers(Weight(pack_codes(codes)[None], scale[None].to(E8M0), form), down)
    ids, shares = torch.zeros(width, 1).long(), torch.full((width, 1), 1 / 32)
    case = Case(torch.eye(width, hidden), layers, ids, shares, e4m3=e4m3)
    assert_equal(case.run(device).double(), down.values()[0].T)


def every_mxfp4_value_comes_out_unchanged(device, e4m3):
    assert_down_comes_out_unchanged(torch.randint(-60, 60, (64, 2), generator=seeded(0)), device, e4m3)


def other_ranks_ids_are_skipped_and_unread(device, e4m3):
    case = random_case("128x128-fp32", 12, 3, top_k=4, e4m3=e4m3, first_expert=5)
    # The last would be this rank's in 32 bits. Expert 6 gets no token.
    choices = torch.tensor([-1, 0, 4, 5, 7, 8, -(2**63), 2**32 + 5])
    ids = choices[torch.randint(len(choices), case.ids.shape, generator=seeded(2))]
    ids[:2] = torch.tensor([[-1] * 4, [5] * 4])
    case = case.replace(ids=ids)
    assert_is_right(case, device)

    is_held = (ids == 5) | (ids == 7)
    unused = torch.tensor([1, torch.nan, 1])[:, None, None]
    spoiled = case.replace(
        x=case.x.masked_fill(~is_held.any(1, keepdim=True), torch.nan),
        shares=case.shares.masked_fill(~is_held, torch.nan),
        layers=Layers(*(weight.times(unused) for weight in case.layers)),
    )
    assert_same_bits(spoiled.run(device), case.run(device))


def one_expert_gets_every_token_or_none_gets_any(device, e4m3):
    case = random_case("mxfp4", 70, 3, 64, 32, e4m3=e4m3)
    for chosen in (1, -1):
        assert_is_right(case.replace(ids=torch.full_like(case.ids, chosen)), device)
    assert_is_right(case.replace(ids=case.ids[:, :0], shares=case.shares[:, :0]), device)
    assert_is_right(case.replace(layers=case.layers.part(slice(0))), device)


def more_experts_than_a_block_has_threads(device, e4m3):
    case = random_case("32x32-e8m0", 5, 300, 32, 16, e4m3=e4m3)
    assert_is_right(
        case.replace(ids=torch.tensor([[0, 299], [255, 256], [256, 1], [299, 257], [3, 3]])), device
    )


def more_ids_than_a_block_sorts_at_once(device, e4m3):
    """Few are this rank's."""
    for tokens in (9, 33, 270):
        case = random_case(
            "row-fp32", tokens, 3, 32, 16, 32, e4m3=e4m3, shared=random_layers("row-fp32", 1, 32, 16, 1, e4m3)
        )
        assert_is_right(case.replace(ids=torch.randint(100, case.ids.shape, generator=seeded(3))), device)


def a_shared_expert_of_another_width_and_format(device, e4m3):
    for name, other, width in (("mxfp4", "128x128-e8m0", 160), ("32x32-fp32", "mxfp4", 32)):
        case = random_case(name, 6, e4m3=e4m3, shared=random_layers(other, 1, 160, width, 1, e4m3))
        case.ids[0] = -1
        assert_is_right(case, device)


def a_pair_gives_the_bits_of_its_wide_x(device, e4m3):
    for name in ("mxfp4", "128x128-fp32", "32x32-e8m0"):
        case = random_case(name, 5, e4m3=e4m3)
        block, scale_format = FORMATS[name].cast
        pair = fp8.quantize(case.x.to(device), block, scale_format=scale_format, dtype=e4m3)
        assert_same_bits(case.run(device, x=pair), case.run(device), name)


def scale_format_decides_both_casts(device, e4m3):
    for name in ("128x128-fp32", "32x32-fp32", "128x128-e8m0", "mxfp4"):
        block, own = FORMATS[name].cast
        other = "f32" if own == "ue8m0" else "ue8m0"
        case = random_case(name, 5, e4m3=e4m3, shared=random_layers(name, 1, 160, 32, 1, e4m3))
        assert_same_bits(case.run(device, scale_format=own), case.run(device), name)
        case = case.replace(scale_format=other)
        assert_is_right(case, device)
        pair = fp8.quantize(case.x.to(device), block, scale_format=other, dtype=e4m3)
        assert_same_bits(case.run(device, x=pair), case.run(device), name)


def a_token_has_the_same_bits_in_any_batch(device, e4m3):
    case = random_case("mxfp4", 70, 2, 288, 64, 3, torch.float32, e4m3)
    whole = case.run(device, batch_invariant=True)
    for index in (slice(69, 70), torch.randperm(70, generator=seeded(0))[:20]):
        assert_same_bits(case.tokens(index).run(device, batch_invariant=True), whole[index])


def the_sum_runs_in_the_order_of_the_ids(device, e4m3):
    """The small term is lost exactly where a large one is in the sum."""
    case = random_case("mxfp4", 1, 2, 64, 32, dtype=torch.float32, e4m3=e4m3)

    def run(*slots):
        ids, shares = zip(*slots, strict=True)
        return case.replace(ids=torch.tensor([ids]), shares=torch.tensor([shares])).run(device)

    large, opposite, small = (0, 2.0**60), (0, -(2.0**60)), (1, 1.0)
    assert run(small).all()
    assert_equal(run(large, opposite, small), run(small))
    assert not run(small, large, opposite).any()


def assert_terms_are_those_of_the_sum(case, device):
    arguments, (tokens, hidden) = case.arguments(device), case.x.shape
    boundary = make_case(device, tokens, hidden, dtype=case.x.dtype)
    mhc_checks.assert_same_bits(
        *(boundary.run(x=moe.experts(**arguments, summed=each)) for each in (False, True))
    )
    is_held = (case.ids >= case.first_expert) & (case.ids < case.first_expert + len(case.layers.down.data))
    shares = torch.cat([case.shares.where(is_held, 0), torch.ones(tokens, int(case.shared is not None))], 1)
    values = poisoned((*shares.shape, hidden), torch.bfloat16, device)
    out = moe.Terms(values, poisoned(shares.shape, torch.float32, device))
    terms = moe.experts(**arguments, summed=False, out=out)
    assert_same_bits(terms.shares.cpu(), shares)
    assert is_poisoned(terms.values.cpu()[shares == 0])


def the_boundary_of_the_terms_is_that_of_the_sum(device, e4m3):
    """On both sides of where the sum, and then the sort, change their ways."""
    shared = random_layers("128x128-e8m0", 1, 64, 32, 1, e4m3)
    for name, tokens, top_k, dtype, fields in (
        ("mxfp4", 5, 32, torch.bfloat16, {"shared": shared}),
        ("128x128-fp32", 9, 3, torch.float32, {}),
        ("mxfp4", 70, 2, torch.float16, {"shared": shared}),
        ("32x32-e8m0", 260, 1, torch.bfloat16, {}),
    ):
        case = random_case(name, tokens, 3, 64, 32, top_k, dtype, e4m3, first_expert=1, **fields)
        case.ids[0] = -1
        case.shares[case.ids < 1] = torch.nan
        assert_terms_are_those_of_the_sum(case, device)


def a_nan_reaches_its_own_token_alone(device, e4m3):
    case = random_case("128x128-e8m0", 5, e4m3=e4m3, swiglu_limit=10)
    x = case.x.clone()
    x[2, 7] = torch.nan
    got, others = case.replace(x=x).run(device), [0, 1, 3, 4]
    assert got[2].isnan().all()
    assert_same_bits(got[others], case.run(device)[others])


def router_inputs(device, tokens, experts, hidden):
    values = torch.randn(tokens + experts, hidden, generator=seeded(hidden)).bfloat16()
    return [part.to(device, copy=True) for part in values.split([tokens, experts])]


def logits_are_as_exact_as_fp32(device, e4m3):
    for sizes in ((1, 256, 4096), (1, 1, 8), (19, 37, 2088), (3, 384, 520), (16, 256, 5120), (70, 260, 264)):
        x, weight = router_inputs(device, *sizes)
        got, exact = moe.logits(x, weight), x.double() @ weight.double().T
        assert got.dtype == torch.float32
        assert (got - exact).abs().max() <= 4e-6 * x.shape[1] ** 0.5


def a_nan_reaches_its_own_tokens_logits_alone(device, e4m3):
    for tokens in (2, 5, 35):
        x, weight = router_inputs(device, tokens, 24, 2560)
        clean = moe.logits(x, weight)
        x[-1, -1] = torch.nan
        spoilt = moe.logits(x, weight)
        assert spoilt[-1].isnan().all()
        assert_same_bits(spoilt[:-1], clean[:-1])


def route_on(device, logits, bias=None, ids=None, **options):
    bias, ids = (None if tensor is None else tensor.to(device) for tensor in (bias, ids))
    return [result.cpu() for result in moe.route(logits.to(device), bias, ids=ids, **options)]


def each_scoring(device, e4m3):
    sizes = [(5, 256, 6), (3, 1, 1), (9, 37, 32), (2, 1024, 8)]
    for scoring, ((tokens, experts, top_k), dtype) in itertools.product(
        SCORINGS, zip(sizes, itertools.cycle(WIDE_TYPES), strict=False)
    ):
        logits = (3 * torch.randn(tokens, experts, generator=seeded(0))).to(dtype)
        scores = scores_of(logits, scoring)
        bias = (scores.std() * torch.randn(experts, generator=seeded(1))).to(dtype)
        expected = (scores + bias).argsort(descending=True, stable=True)[:, :top_k]
        for normalize, scaling in ((True, 1.5), (False, 1)):
            ids, shares = route_on(
                device, logits, bias, top_k=top_k, scoring=scoring, normalize=normalize, scaling=scaling
            )
            assert_equal(ids, expected.int())
            chosen = scores.gather(1, expected)
            wanted = scaling * chosen / (chosen.sum(1, keepdim=True) if normalize else 1)
            torch.testing.assert_close(shares, wanted.float(), rtol=3e-6, atol=0)


def scores_keep_their_precision_at_both_ends(device, e4m3):
    logits = torch.linspace(-80, 80, 161)[:, None]
    for scoring in SCORINGS[:2]:
        _, shares = route_on(device, logits, top_k=1, scoring=scoring, normalize=False)
        torch.testing.assert_close(shares, scores_of(logits, scoring).float(), rtol=1e-6, atol=0)


def the_lower_id_wins_a_tie_and_a_nan_wins_all(device, e4m3):
    logits = torch.zeros(4, 200)
    logits[1, [130, 2, 66, 199]] = 1
    logits[2] = -torch.inf
    logits[3, 150] = torch.nan
    ids, shares = route_on(device, logits, top_k=5)
    assert ids.tolist() == [[0, 1, 2, 3, 4], [2, 66, 130, 199, 0], [0, 1, 2, 3, 4], [150, 0, 1, 2, 3]]
    assert not shares[2].any()
    assert shares[3].isnan().all()
    masked, _ = route_on(device, logits[:1, :4], torch.tensor([-torch.inf, -5, -torch.inf, -3]), top_k=4)
    assert masked.tolist() == [[3, 1, 0, 2]]
    ids, shares = route_on(device, logits[:1, :3], torch.tensor([0, torch.nan, 0]), top_k=2)
    assert ids.tolist() == [[1, 0]]
    assert shares.isnan().all()


def given_ids_get_their_shares(device, e4m3):
    logits = torch.randn(2, 40, generator=seeded(0))
    for scoring, (dtype, far) in itertools.product(SCORINGS, [(torch.int32, 40), (torch.int64, 2**32 + 1)]):
        given = torch.tensor([[39, 0, 0], [-1, 7, far]], dtype=dtype)
        ids, shares = route_on(device, logits, torch.ones(40), given, top_k=3, scoring=scoring, scaling=2)
        assert_same_bits(ids, given)
        scores = scores_of(logits, scoring)[0, given[0]]
        torch.testing.assert_close(
            shares, torch.stack([2 * scores / scores.sum(), torch.tensor([0, 2, 0])]).float()
        )


def padding_tokens_get_no_expert_and_no_share(device, e4m3):
    logits = torch.randn(2, 3, 300, generator=seeded(0))
    padding = torch.tensor([[False, True, False], [True, False, True]])
    logits[0, 1] = torch.nan
    for given in (None, torch.randint(300, (2, 3, 6), generator=seeded(1))):
        options = {"ids": given, "top_k": 6, "scaling": -1.5}
        ids, shares = route_on(device, logits, **options)
        got = route_on(device, logits, padding=padding.to(device), **options)
        assert_same_bits(got[0], ids.masked_fill(padding[..., None], -1))
        assert_same_bits(got[1], shares.masked_fill(padding[..., None], 0))


OF_EXPERTS = (
    each_format,
    a_width_of_288,
    exponents_that_lie_far_apart,
    small_blocks_beside_large_ones_in_a_row,
    every_mxfp4_value_comes_out_unchanged,
    other_ranks_ids_are_skipped_and_unread,
    one_expert_gets_every_token_or_none_gets_any,
    more_experts_than_a_block_has_threads,
    more_ids_than_a_block_sorts_at_once,
    a_shared_expert_of_another_width_and_format,
    a_pair_gives_the_bits_of_its_wide_x,
    scale_format_decides_both_casts,
    a_token_has_the_same_bits_in_any_batch,
    the_sum_runs_in_the_order_of_the_ids,
    the_boundary_of_the_terms_is_that_of_the_sum,
    a_nan_reaches_its_own_token_alone,
)
OF_LOGITS = (logits_are_as_exact_as_fp32, a_nan_reaches_its_own_tokens_logits_alone)
OF_ROUTE = (
    each_scoring,
    scores_keep_their_precision_at_both_ends,
    the_lower_id_wins_a_tie_and_a_nan_wins_all,
    given_ids_get_their_shares,
    padding_tokens_get_no_expert_and_no_share,
)
