"""`linear` on each kernel, its launches, and its neighbours on a stream."""

import functools
import itertools

import pytest
import torch

from mhc.cases import bits
from mhc.gpu import capture, copy_late, green_stream, launches_of, need_hopper_kernels
from sennit import fp8, pack

from .cases import activations, assert_same_bits, every_value, l2_error, name_of, poisoned
from .kernels import PRODUCT, check_with, each_kernel_of_a_layer
from .layers import (
    E8M0,
    SCALE_TYPES,
    WEIGHT_BLOCKS,
    assert_layer_is_exact,
    each_form,
    each_scale_type,
    each_weight_block,
    exact_layer,
    layers_of,
    random_layer,
)

pytestmark = pytest.mark.gpu

BLOCKS = WEIGHT_BLOCKS[2:]
each_block = pytest.mark.parametrize("block", BLOCKS, ids=name_of)


def pair_of(x, layer):
    scale_format = "ue8m0" if layer.scale.dtype == E8M0 else "f32"
    return fp8.quantize(x, layer.x_block, scale_format=scale_format)


@functools.cache
def exact_layers():
    shapes = [(5, 264, 2192), (137, 150, 656), (17, 19, 131)]
    parts = (
        layers_of("cuda", block, shapes, batched) for block in WEIGHT_BLOCKS for batched in (False, True)
    )
    layers = list(itertools.chain(*parts))
    # Scales that lie as the fastest ways to load them want, with several tiles for a block or a split K.
    for block, types, (x_shape, n) in itertools.product(
        BLOCKS, zip(SCALE_TYPES, SCALE_TYPES, strict=True), [((300, 4, 1024), 2056), ((45, 2, 7168), 136)]
    ):
        layers += [
            exact_layer("cuda", x_shape, n, block, (1, block[1]), types, form) for form in (False, True)
        ]
    return layers


@each_kernel_of_a_layer()
def test_every_layout_on_each_kernel(kernel):
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.bfloat16])
    check_with(
        PRODUCT,
        kernel,
        [functools.partial(assert_layer_is_exact, each, next(dtypes)) for each in exact_layers()],
    )


@functools.cache
def wide_inputs():
    # The edges of eight tokens and of tiles; a ragged K, a split one, and several tiles for a block.
    sizes = [
        (1, 136, 4240),
        (8, 70, 16),
        (9, 200, 7168),
        (16, 20_000, 400),
        (17, 136, 2048),
        (32, 64, 1296),
        (45, 72, 528),
    ]
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.bfloat16, torch.bfloat16, torch.float32])
    return [
        random_layer("cuda", (m, 2, k) if batched else (m, k), n, block, scale_type, batched, next(dtypes))
        for (m, n, k), block, scale_type, batched in itertools.product(
            sizes, BLOCKS, SCALE_TYPES, (False, True)
        )
    ]


def check_cast(x, layer):
    expected = layer.run(pair_of(x, layer), out_dtype=torch.float32)
    assert l2_error(expected, layer.values()) <= 3e-3, str(layer)
    assert_same_bits(layer.run(x, out_dtype=torch.float32), expected, layer)


@each_kernel_of_a_layer()
def test_each_kernel_gives_a_wide_x_the_bits_of_its_pair(kernel):
    check_with(PRODUCT, kernel, [functools.partial(check_cast, *each) for each in wide_inputs()])


@each_scale_type
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("side", [128, 32])
def test_the_cast_inside_a_launch_on_every_value(dtype, side, scale_type):
    """Through an identity, in groups of neighbouring values and in groups of any."""
    weight = torch.eye(256, device="cuda").to(fp8.e4m3("cuda"))
    scale = torch.ones(256 // side, 256 // side, device="cuda").to(scale_type)
    scale_format = "ue8m0" if scale_type == E8M0 else "f32"
    values = every_value(dtype, "cuda")
    finite = values[values.isfinite()]
    shuffled = finite[torch.randperm(len(finite), generator=torch.Generator().manual_seed(0))]
    for x in torch.cat([values, shuffled[: len(shuffled) // 4096 * 4096]]).view(-1, 16, 256):
        pair = fp8.quantize(x, (1, side), scale_format=scale_format)
        got, expected = (fp8.linear(each, weight, scale, out_dtype=torch.float32) for each in (x, pair))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@each_block
@each_scale_type
@each_form
@pytest.mark.parametrize("m", [1, 16])
def test_a_layer_at_decoding_sizes_is_one_launch(block, scale_type, batched, m):
    need_hopper_kernels()
    x, layer = random_layer("cuda", (m, 8, 1024) if batched else (m, 4096), 1536, block, scale_type, batched)
    layer.run(x)
    (kernel,) = launches_of(lambda: layer.run(x))
    assert kernel.startswith("fp8_sm90_16x64")


@each_weight_block
@each_scale_type
@each_form
@pytest.mark.parametrize("m", [4, 600])
def test_a_pair_is_one_launch_whatever_its_scales(block, scale_type, batched, m):
    _, layer = random_layer("cuda", (m, 8, 1024), 264, block, scale_type, batched)
    layer.run()
    assert len(launches_of(layer.run)) == 1


@each_block
def test_e8m0_scales_keep_the_kernel_that_fp32_ones_get(block):
    x, layer = random_layer("cuda", (512, 1024), 4096, block, E8M0)
    kernels = set()
    for each in (layer, layer.replace(scale=layer.scale.float(), x_scale=layer.x_scale.float())):
        mm = functools.partial(fp8.scaled_mm, each.q, each.weight.t(), each.x_scale, each.scale.t())
        for call in (each.run, functools.partial(each.run, x), mm):
            call()
            kernels.add(pack.last_kernel())
        assert len(launches_of(mm)) == 1
    assert len(kernels) == 1


def check_replays(block, batched, m):
    x, layer = random_layer("cuda", (m, 2, 1024), 264, block, E8M0, batched)
    graph, result = capture(lambda: layer.run(x))
    for seed in range(5):
        x.copy_(activations("cuda", 2 * m, 1024, seed=seed).view_as(x))
        graph.replay()
        assert_same_bits(result, layer.run(x))


@each_weight_block
@each_form
@pytest.mark.parametrize("m", [4, 64])
def test_each_replay_is_a_fresh_run(block, batched, m):
    check_replays(block, batched, m)


@each_kernel_of_a_layer()
def test_each_kernel_replays(kernel):
    checks = [functools.partial(check_replays, block, False, m) for block in BLOCKS for m in (4, 600)]
    check_with(PRODUCT, kernel, checks)


@each_block
@pytest.mark.parametrize("m", [4, 64, 300])
def test_a_layer_waits_for_the_kernel_before_it(block, m):
    """That kernel lets the layer start, and only then writes an input or scribbles on the output."""
    x, layer = random_layer("cuda", (m, 4096), 256, block, E8M0)
    inputs = {"x": x, "weight": layer.weight, "scale": layer.scale, "bias": torch.ones(256, device="cuda")}
    expected = fp8.linear(**inputs)
    for name, source in inputs.items():
        late, out = torch.empty_like(source), torch.empty_like(expected)
        bits(late).fill_(-1)
        copy_late(late, source)
        assert_same_bits(fp8.linear(**inputs | {name: late}, out=out), expected, name)
    copy_late(out, poisoned(out.shape, out.dtype, "cuda"))
    assert_same_bits(fp8.linear(**inputs, out=out), expected, "out")


@pytest.mark.parametrize("m", [1, 16, 64, 300])
def test_a_chain_of_layers_that_start_early(m):
    """Each reads what the last one wrote, and under capture they share their workspaces' memory."""
    x, layer = random_layer("cuda", (m, 2048), 2048, (128, 128), torch.float32)
    layer = layer.replace(scale=layer.scale / 16)

    def chain(between=lambda: None):
        y = x
        for _ in range(8):
            y = layer.run(y)
            between()
        return y

    graph, result = capture(chain)
    for _ in range(20):
        x.normal_()
        graph.replay()
        expected = chain(torch.cuda.synchronize)
        assert 0 < expected.abs().max() < torch.inf
        assert_same_bits(result, expected)


def test_on_a_partition_of_8_sms():
    cases = wide_inputs()[::5]
    stream = green_stream(8)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for x, layer in cases:
            check_cast(x, layer)
