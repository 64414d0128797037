"""Packages against eager mode and float64, loaded from C++ and from Python."""

import re
import subprocess
import zipfile

import pytest
import torch

from mhc.cases import Result, bits
from mhc.checks import assert_accurate
from sennit._runtime.native import PREFIX
from sennit._runtime.ops import DECLARED

from .cases import BOUNDARIES, E4M3, LISTS, PRODUCTS, make_inputs, shim_symbol

pytestmark = pytest.mark.compile

L2_BOUNDS = {torch.bfloat16: 2.5e-3, torch.float16: 5e-4, torch.float32: 3e-4, E4M3: 4e-2}
FAST_BOUND = 5e-3


def output_of(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def library(package, tmp_path_factory):
    with zipfile.ZipFile(package.path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".so"))
        return archive.extract(name, tmp_path_factory.mktemp("unpacked"))


@pytest.fixture(scope="module")
def ran(package, target):
    """Inputs, and what the package makes of them when Python loads it."""
    inputs = make_inputs(target, 67)
    return inputs, torch._inductor.aoti_load_package(str(package.path))(*inputs)


def test_the_generated_code_calls_every_shim_and_nothing_else_computes(package, library, target):
    imported = set(output_of("nm", "-D", "-u", "--format=just-symbols", library).split())
    # PyTorch's own shims have this prefix too, so its _scaled_mm would show here.
    ops = {name for name in imported if re.match(rf"aoti_torch_{target}_(sennit|_scaled_mm)", name)}
    symbols = {shim_symbol(prototype) for op in DECLARED.values() for prototype in op.shims}
    assert ops == {symbol for symbol in symbols if symbol.startswith(f"aoti_torch_{target}_")}
    assert not [
        name for name in imported if re.match("aoti_torch_proxy_executor|.*_call_dispatcher|_?Py", name)
    ]
    assert package.routed == 4


def test_the_package_names_sennits_library_and_no_folder(library):
    dynamic_section = output_of("readelf", "-d", library)
    assert "[libsennit_torch.so]" in dynamic_section
    assert str(PREFIX) not in dynamic_section


def test_the_cpp_program_has_no_python_and_another_copy_of_sennit(runner_build):
    folder = runner_build.result()
    loaded = dict(re.findall(r"(\S+) => (\S+)", output_of("ldd", folder / "run")))
    assert not [name for name in loaded if "python" in name]
    for name in ("libsennit.so", "libsennit_torch.so"):
        assert loaded[name].startswith(str(folder / "moved"))


def test_every_call_gives_eager_modes_bits_from_cpp(package, target, run_from_cpp, tmp_path):
    samples = []
    for tokens in (0, 1, 5, 8, 200):
        inputs = make_inputs(target, tokens)
        results = package.model(*inputs)
        samples.append(tmp_path / f"tokens-{tokens}.pt")
        loadable = tuple(r.view(torch.uint8) if r.itemsize == 1 else r for r in results.values())
        torch.save((inputs, loadable), samples[-1])
    done = run_from_cpp(package.path, *samples)
    named = re.sub(r"result (\d+)", lambda match: list(results)[int(match[1])], done.stdout)
    assert done.returncode == 0, named + done.stderr
    assert done.stdout.count(f"all {len(results)} results have the same bits") == len(samples)


def test_python_loads_the_package_too(package, ran):
    inputs, results = ran
    expected = package.model(*inputs)
    assert list(results) == list(expected)
    assert [name for name in results if not torch.equal(bits(results[name]), bits(expected[name]))] == []


@pytest.mark.parametrize("name", [name for name in BOUNDARIES if not name.endswith("no y")])
def test_a_boundary_matches_float64(package, ran, name):
    inputs, results = ran
    op, changes, _ = BOUNDARIES[name]
    case = package.model.case(inputs).but(**changes)
    result = Result(*(results.get(f"{name}: {index}") for index in range(len(Result._fields))))
    assert_accurate(case, result._replace(residual=case.residual) if op == "pre" else result, op)


def dequantised(values, scale):
    if scale is None:
        return values.double()
    for dim, size in enumerate(scale.shape if scale.dim() == 2 else ()):
        scale = scale.repeat_interleave(values.shape[dim] // size, dim)
    return values.double() * scale.double()


def assert_matches_float64(
    got, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    expected = dequantised(a, scale_a) @ dequantised(b, scale_b)
    expected += 0 if bias is None else bias.double()
    expected *= 1 if scale_result is None else scale_result.double()
    assert got.dtype == (out_dtype or torch.bfloat16)
    bound = FAST_BOUND if use_fast_accum else L2_BOUNDS[got.dtype]
    assert (got.double() - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_matches_float64(package, ran, name):
    (x, *_), results = ran
    recipe, arguments = PRODUCTS[name]
    arguments = package.model.operands(x)[recipe] | package.model.resolved(arguments)
    assert_matches_float64(results[f"scaled_mm, {name}: 0"], **arguments)


@pytest.mark.parametrize("name", LISTS)
def test_each_product_of_a_list_matches_float64(package, ran, name):
    (x, *_), results = ran
    arguments = package.model.list_arguments(package.model.operands(x)["block"], name)
    for index in range(3):
        own = {key: value[index] if isinstance(value, list) else value for key, value in arguments.items()}
        assert_matches_float64(results[f"list, {name}: {index}"], **own)


def test_the_example_gives_eager_modes_bits_from_cpp(example_export, run_from_cpp):
    folder = example_export.result()
    done = run_from_cpp(folder / "model.pt2", *folder.glob("tokens-*.pt"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("all 4 results have the same bits") == 4


def test_cpp_sees_one_wrong_bit_and_gets_the_reason_for_a_refusal(example_export, run_from_cpp, tmp_path):
    folder = example_export.result()
    inputs, results = torch.load(folder / "tokens-7.pt")
    bits(results[0])[6, 5] ^= 1
    torch.save((inputs, results), tmp_path / "wrong-bit.pt")
    torch.save(((*inputs[:3], inputs[3].half()), results), tmp_path / "wrong-type.pt")
    done = run_from_cpp(folder / "model.pt2", tmp_path / "wrong-bit.pt", tmp_path / "wrong-type.pt")
    assert done.returncode == 1
    assert done.stdout == f"{tmp_path}/wrong-bit.pt: result 0 differs\n"
    assert re.search(r"^failed: sennit_mhc_post_pre: comb_mix: expected", done.stderr, re.M), done.stderr
