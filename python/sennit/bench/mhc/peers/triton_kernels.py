"""The Triton kernels of the three-launch baseline, for bf16 and four streams."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from sennit.bench.mhc import problem as mhc_problem

STREAMS = tl.constexpr(mhc_problem.STREAMS)
MIXES = tl.constexpr(mhc_problem.MIXES)
PADDED_MIXES = tl.constexpr(32)
EPS = tl.constexpr(mhc_problem.EPS)
POST_SCALE = tl.constexpr(mhc_problem.POST_SCALE)
SINKHORN_ITERS = tl.constexpr(mhc_problem.SINKHORN_ITERS)
LEAST_AMAX = tl.constexpr(mhc_problem.LEAST_AMAX)


@triton.jit
def post(x, residual, post_mix, comb_mix, new_residual, hidden, BLOCK: tl.constexpr):
    """Step 1. A program owns BLOCK columns of one token's streams."""
    blocks = tl.cdiv(hidden, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < hidden
    first = token * STREAMS * hidden + columns
    update = tl.load(x + token * hidden + columns, inside).to(tl.float32)
    r0, r1, r2, r3 = _load_streams(residual + first, hidden, inside)
    for j in tl.static_range(STREAMS):
        weights = comb_mix + token * STREAMS * STREAMS + j
        mixed = tl.load(post_mix + token * STREAMS + j) * update
        mixed += tl.load(weights) * r0 + tl.load(weights + STREAMS) * r1
        mixed += tl.load(weights + 2 * STREAMS) * r2 + tl.load(weights + 3 * STREAMS) * r3
        tl.store(new_residual + first + j * hidden, mixed, inside)


@triton.jit
def _load_streams(first, hidden, inside):
    return (
        tl.load(first, inside, 0.0),
        tl.load(first + hidden, inside, 0.0),
        tl.load(first + 2 * hidden, inside, 0.0),
        tl.load(first + 3 * hidden, inside, 0.0),
    )


@triton.jit(do_not_specialize=["tokens"])
def project(rows, fn, products, squares, tokens, width, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """One split of rows @ fn.T in TF32, and of the rows' squares. DEPTH divides `width`."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    mix = tl.arange(0, PADDED_MIXES)
    steps = width // DEPTH
    product = tl.zeros((ROWS, PADDED_MIXES), tl.float32)
    square = tl.zeros((ROWS, DEPTH), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = tl.load(rows + token[:, None] * width + k[None, :], token[:, None] < tokens, 0.0)
        b = tl.load(fn + mix[None, :] * width + k[:, None], mix[None, :] < MIXES, 0.0)
        a = a.to(tl.float32)
        product = tl.dot(a, b, product, input_precision="tf32")
        square += a * a
    slot = split * tokens + token
    tl.store(
        products + slot[:, None] * MIXES + mix[None, :],
        product,
        (token[:, None] < tokens) & (mix[None, :] < MIXES),
    )
    tl.store(squares + slot, tl.sum(square, 1), token < tokens)


@triton.jit(do_not_specialize=["tokens", "splits", "scale_stride"])
def finish(
    residual,
    products,
    squares,
    scale,
    base,
    norm_weight,
    given_pre_mix,
    pre_mix,
    post_mix,
    comb_mix,
    y,
    y_fp8,
    y_scale,
    tokens,
    splits,
    scale_stride,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Steps 2 to 6 from the splits' sums.

    The first programs each make the new mixes of TILE tokens, and the rest each make one token's y, so
    that Sinkhorn's latency is not on the way to y.
    """
    sums = (products, squares, base, tokens, splits)
    tiles = tl.cdiv(tokens, TILE)
    if tl.program_id(0) < tiles:
        tile = tl.program_id(0) * TILE + tl.arange(0, TILE)
        _store_mixes(sums, scale, pre_mix, post_mix, comb_mix, tile, tokens, HIDDEN, SPLITS, TILE)
    else:
        token = (tl.program_id(0) - tiles).to(tl.int64)
        columns = tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        r0, r1, r2, r3 = _load_streams(residual + token * STREAMS * HIDDEN + columns, HIDDEN, inside)
        gain = tl.load(norm_weight + columns, inside, 0.0)
        if given_pre_mix is None:
            one = token + tl.arange(0, 1)
            weights = tl.sigmoid(_logits(sums, scale, one, 0, STREAMS, HIDDEN, SPLITS)) + EPS
        else:
            weights = tl.load(given_pre_mix + token * STREAMS + tl.arange(0, STREAMS)[None, :])
        u = _pick(weights, 0) * r0 + _pick(weights, 1) * r1 + _pick(weights, 2) * r2 + _pick(weights, 3) * r3
        normed = (u * tl.rsqrt(tl.sum(u * u) / HIDDEN + EPS) * gain).to(tl.bfloat16)
        tl.store(y + token * HIDDEN + columns, normed, inside)
        if GROUP > 0:
            _store_fp8(normed, y_fp8, y_scale, token, scale_stride, HIDDEN, BLOCK, GROUP)


@triton.jit
def _pick(weights, j: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, STREAMS)[None, :] == j, weights, 0.0))


@triton.jit
def _logits(
    sums, scale, tile, FIRST: tl.constexpr, COUNT: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr
):
    """Entries FIRST to FIRST + COUNT of m, for each token of `tile`."""
    products, squares, base, tokens, splits = sums
    split = tl.arange(0, SPLITS)[:, None]
    slot = split * tokens + tile[None, :]
    present = (split < splits) & (tile[None, :] < tokens)
    mix = FIRST + tl.arange(0, COUNT)
    square = tl.load(squares + slot, present, 0.0)
    product = tl.load(products + slot[:, :, None] * MIXES + mix[None, None, :], present[:, :, None], 0.0)
    factor, bias = tl.load(scale), tl.load(base + mix)
    inverse_rms = tl.rsqrt(tl.sum(square, 0) / (STREAMS * HIDDEN) + EPS)
    return tl.sum(product, 0) * inverse_rms[:, None] * factor + bias[None, :]


@triton.jit
def _store_mixes(
    sums,
    scale,
    pre_mix,
    post_mix,
    comb_mix,
    tile,
    tokens,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
):
    pre = _logits(sums, scale, tile, 0, STREAMS, HIDDEN, SPLITS)
    new_post = _logits(sums, scale + 1, tile, STREAMS, STREAMS, HIDDEN, SPLITS)
    comb = _logits(sums, scale + 2, tile, 2 * STREAMS, STREAMS * STREAMS, HIDDEN, SPLITS)
    row = tile[:, None] * STREAMS + tl.arange(0, STREAMS)[None, :]
    present = tile[:, None] < tokens
    tl.store(pre_mix + row, tl.sigmoid(pre) + EPS, present)
    tl.store(post_mix + row, tl.sigmoid(new_post) * POST_SCALE, present)

    comb = tl.reshape(comb, (TILE, STREAMS, STREAMS))
    comb = tl.exp(comb - tl.max(comb, 2, keep_dims=True))
    comb = comb / tl.sum(comb, 2, keep_dims=True) + EPS
    comb /= tl.sum(comb, 1, keep_dims=True) + EPS
    for _ in range(SINKHORN_ITERS - 1):
        comb /= tl.sum(comb, 2, keep_dims=True) + EPS
        comb /= tl.sum(comb, 1, keep_dims=True) + EPS
    tl.store(
        comb_mix + row[:, :, None] * STREAMS + tl.arange(0, STREAMS)[None, None, :], comb, present[:, :, None]
    )


@triton.jit
def _store_fp8(
    normed,
    y_fp8,
    y_scale,
    token,
    scale_stride,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
):
    values = tl.reshape(normed.to(tl.float32), (BLOCK // GROUP, GROUP))
    e4m3: tl.constexpr = y_fp8.dtype.element_ty
    largest: tl.constexpr = 448.0 if e4m3.is_fp8e4nv() else 240.0  # the other kind is fnuz
    scales = tl.maximum(tl.max(tl.abs(values), 1), LEAST_AMAX) / largest
    group = tl.arange(0, BLOCK // GROUP)
    inside = group < HIDDEN // GROUP
    if GROUP == 32:
        exponents = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23  # rounds up to a power of two
        scales = (exponents << 23).to(tl.float32, bitcast=True)
        tl.store(y_scale + token * (HIDDEN // GROUP) + group, exponents.to(tl.uint8), inside)
    else:
        tl.store(y_scale + token + group * scale_stride, scales, inside)
    columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(y_fp8 + token * HIDDEN + columns, (values * (1 / scales)[:, None]).to(e4m3), inside[:, None])


@triton.jit
def norm(rows, weight, y, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """The RMS norm of one row, for peers that leave it out."""
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    first = tl.program_id(0).to(tl.int64) * HIDDEN
    u = tl.load(rows + first + columns, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0)
    tl.store(y + first + columns, u * tl.rsqrt(tl.sum(u * u) / HIDDEN + EPS) * gain, inside)
