import json
import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import pack

from .tools import BARE_NVCC, KERNEL, Sources, compile_object, findings, nvcc, substitute


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    nvcc()
    folder = tmp_path_factory.mktemp("built")
    sources = Sources(folder / "src", "sm_80").folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*BARE_NVCC)
        pack.build("sm_80,sm_120", folder / "pack", tables=[], sources=sources, cache=folder / "cache")
    return folder / "pack"


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built, tmp_path / "pack")


def kinds(*paths, targets=None):
    return {finding.partition(":")[0] for finding in findings(*paths, targets=targets)}


def test_a_right_pack_for_several_targets_has_no_finding(sennit, built):
    assert sennit("pack", "audit", built, "--targets", "sm_120,sm_80")[0] == 0
    assert findings(f"{built}/") == []
    status, text = sennit("pack", "audit", built, "--json")
    assert status == 0
    assert {found["target"] for found in json.loads(text)["objects"]} == {"sm_80", "sm_120"}


def test_targets_must_be_those_asked_for(sennit, built):
    assert set(findings(built, targets="sm_80,sm_90a")) == {
        "target: is for sm_120, but sm_80,sm_90a was asked for",
        "missing: no object is for sm_90a",
    }
    assert sennit("pack", "audit", built, "--targets", "sm_80")[0] == 1


def test_missing_extra_and_altered_files(copy):
    first, second, *_ = sorted((copy / "objects").iterdir())
    first.rename(copy / "objects/other.cubin")
    assert kinds(copy) == {"missing", "extra"}
    (copy / "objects/other.cubin").rename(first)
    second.write_bytes(second.read_bytes() + b"\0")
    assert kinds(copy) == {"hash"}
    (copy / "manifest.json").unlink()
    assert kinds(copy) == {"missing"}


def test_a_listed_kernel_must_be_in_its_object(copy):
    substitute(copy, lambda data: data.replace(b"bf16_n4", b"bf16_n9"))
    assert findings(copy) == ["missing: has no entry point 'mhc_portable_bf16_n4'"]


def test_a_pack_that_the_loader_would_refuse(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["targets"][0]["layouts"]["mhc.pre"] = "0" * 64
    (copy / "manifest.json").write_text(json.dumps(manifest))
    (copy / "tuned.csv").write_text("not a table\n")
    assert kinds(copy) == {"layout", "corrupt"}


def test_an_outdated_op_is_a_problem_and_the_others_still_serve(copy, own_settings):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["targets"][0]["layouts"]["mhc.pre"] = "0" * 64
    (copy / "manifest.json").write_text(json.dumps(manifest))
    own_settings.setenv("SENNIT_PATH", str(copy))
    (problem,) = pack.describe()["problems"]
    assert f"{copy}: its mhc.pre kernels" in problem
    shape = {"dtype": "bf16", "streams": 4, "hidden": 4096, "tokens": 1}
    assert pack.explain(pack.Call("mhc.post", shape, target="sm_80", sm_count=108))["pack"] == str(copy)


def test_every_op_must_be_present(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    del manifest["targets"][0]["layouts"]["fp8.scaled_mm"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert findings(copy) == ["missing: has no fp8.scaled_mm for sm_80"]


def test_names_count_for_nothing(built, tmp_path):
    shutil.copy(next(built.glob("objects/sm_80-*")), tmp_path / "gfx942.hsaco")
    assert [found["target"] for found in pack.audit([tmp_path])["objects"]] == ["sm_80"]


def test_instructions_that_the_target_lacks(tmp_path):
    source = f'{KERNEL} k(int* p) {{ asm volatile("griddepcontrol.wait;"); *p = 1; }}'
    path = compile_object(tmp_path / "k.cubin", "sm_90", source)
    data = bytearray(path.read_bytes())
    data[data.index(90, 0x30)] = 80  # in e_flags
    path.write_bytes(data)
    assert findings(path) == ["instruction: 'k' uses pdl, which sm_80 lacks"]


def test_instructions_that_strict_silicon_lacks(tmp_path):
    wmma = "v_wmma_f32_16x16x128_fp8_fp8 v[0:7], v[0:15], v[0:15], v[0:7]"
    source = f'{KERNEL} k(int* p) {{ asm volatile("{wmma}"); *p = 1; }}'
    path = compile_object(tmp_path / "k.hsaco", "gfx1250", source)
    assert findings(path) == []
    data = bytearray(path.read_bytes())
    data[0x30] = 0xEB  # no compiler here knows the target, so its flags are patched in
    path.write_bytes(data)
    assert findings(path) == ["instruction: 'k' uses wmma_fp8_k128, which gfx1250-strict lacks"]


def without_arch_note(path):
    """As NVIDIA's own assembler leaves the cubins that FlashInfer ships."""
    path.write_bytes(path.read_bytes().replace(b"-arch sm_", b"-none sm_"))
    return path


def test_a_family_cubin_needs_no_note_of_its_target(tmp_path):
    ptx = 'asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%0};" :: "r"(*p));'
    path = compile_object(tmp_path / "k.cubin", "sm_100f", f"{KERNEL} k(int* p) {{ {ptx} *p = 1; }}")
    assert findings(without_arch_note(path), targets="sm_100f") == []
    assert "target: is for sm_100f, but sm_100 was asked for" in findings(path, targets="sm_100")

    path.write_bytes(path.read_bytes().replace(b"-none sm_100f", b"-arch sm_100 "))
    assert findings(path) == ["instruction: 'k' uses tcgen05, which sm_100 lacks"]


def test_a_cubin_that_could_be_for_two_targets_is_for_either(tmp_path):
    path = compile_object(tmp_path / "k.cubin", "sm_100f", f"{KERNEL} k(int* p) {{ *p = 1; }}")
    assert kinds(path, targets="sm_100") == {"target", "missing"}
    assert findings(without_arch_note(path), targets="sm_100,sm_100f") == []
    assert kinds(path, targets="sm_100a") == {"target", "missing"}


def test_cubs_empty_kernel_and_a_device_library_are_not_hollow(tmp_path):
    probe = (
        "template <class T> __global__ void EmptyKernel() {} template __global__ void EmptyKernel<void>();"
    )
    path = compile_object(tmp_path / "k.cubin", "sm_80", f"namespace cub {{ {probe} }} {probe}")
    assert findings(path) == ["hollow: entry point '_Z11EmptyKernelIvEvv' is hollow: it writes no memory"]

    (tmp_path / "f.cu").write_text("__device__ int twice(int x) { return 2 * x; }")
    for flags, expected in ((["-rdc=true"], []), ([], ["hollow: has no entry point"])):
        subprocess.run([nvcc(), "-cubin", "-arch=sm_80", *flags, "f.cu"], check=True)
        assert findings("f.cubin") == expected


def test_nothing_to_audit_is_a_finding(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo("pipe.cubin")
    with (tmp_path / "huge.cubin").open("wb") as huge:
        huge.truncate(1 << 36)
    assert findings("empty") == ["missing: holds no code object"]
    assert findings("absent") == ["missing: there is no such file or folder"]
    assert findings("pipe.cubin") == ["corrupt: is not a regular file"]
    assert findings("huge.cubin") == [f"corrupt: has {1 << 36} bytes, and the limit is 256 MiB"]
    assert "neither CUDA's" in findings("/bin/sh")[0]


def test_every_cut_of_an_object_is_a_finding(built, tmp_path):
    data = next(built.glob("objects/*")).read_bytes()
    for size in [*range(0, len(data), 97), len(data) - 1]:
        (tmp_path / "cut.cubin").write_bytes(data[:size])
        assert kinds("cut.cubin") == {"corrupt"}, size


@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_manifest_is_a_finding(built, copy, data):
    text = (built / "manifest.json").read_text()
    manifest = json.loads(text)
    target = manifest["targets"][0]
    holder = data.draw(st.sampled_from([manifest, target, target["objects"][0]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.sampled_from([None, 7, [[]], {"a": 1}]))
    for damaged in (json.dumps(manifest), text[: data.draw(st.integers(0, len(text) - 2))], "[" * 100_000):
        (copy / "manifest.json").write_text(damaged)
        assert kinds(copy) == {"corrupt"}
