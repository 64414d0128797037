"""The shipped NVIDIA kernels, by their instructions and the attributes that ptxas leaves in a cubin."""

import collections
import re
import struct

import pytest

from .test_amd_code import SHIPPED, llvm, packed
from .tools import KERNEL, compile_object

_SIZED = 4  # the format of a record that has a kernel's index and a value
STACK_BYTES, REGISTERS = 0x12, 0x2F  # spilled registers lie on the stack
each_target = pytest.mark.parametrize("target", ["sm_90a", "sm_100f", "sm_120f"])


def section(path, name):
    return bytes.fromhex("".join(re.findall(r"^0x\w+ (.{35})", llvm("readelf", "-x", name, path), re.M)))


def instructions(path, kernel):
    """Each one's offset, opcode and upper half."""
    halves = struct.iter_unpack("<QQ", section(path, f".text.{kernel}"))
    return [(16 * index, low & 0x1FF, high) for index, (low, high) in enumerate(halves)]


def offsets_of_steps(path, kernel):
    """Of the tensor-core products, loads of tiles, exponentials and hardware barriers."""
    found = collections.defaultdict(list)
    for offset, opcode, high in instructions(path, kernel):
        step = {0x03C: "HMMA", 0x1B4: "UTMALDG", 0x108: "MUFU", 0x11D: "BAR"}.get(opcode)
        if step and (step != "MUFU" or high >> 10 & 0xF == 2):  # MUFU.EX2
            found[step].append(offset)
    return found


def of_each_kernel(path, wanted):
    records, found = section(path, ".nv.info"), []
    while records:
        form, attribute, size = struct.unpack_from("<BBH", records)
        if (form, attribute) == (_SIZED, wanted):
            found.append(struct.unpack_from("<II", records, 4)[1])
        records = records[4 + size * (form == _SIZED) :]
    return found


@each_target
def test_the_tuned_boundary_and_its_backward_pass_do_not_spill(target):
    objects = [own for own in packed(target)["objects"] if re.match(r"ops/mhc\w*/sm90/", own["source"])]
    assert len(objects) == 8  # four sources in two types
    for entry in objects:
        assert set(of_each_kernel(SHIPPED / entry["file"], STACK_BYTES)) == {0}, entry["kernels"]


@each_target
def test_the_boundary_starts_with_all_the_registers_that_its_warps_share_out(target):
    """With fewer, the consumers would wait for theirs for ever."""
    objects = [own for own in packed(target)["objects"] if own["source"] == "ops/mhc/sm90/boundary.cu"]
    assert [set(of_each_kernel(SHIPPED / own["file"], REGISTERS)) for own in objects] == [{128}, {128}]


@each_target
@pytest.mark.parametrize("source", ["boundary", "decode"])
def test_a_launch_prefetches_the_roles_that_every_token_waits_for(target, source):
    """An H100 fetches the first 64 KiB. The compiler chooses the order, and has no way to be told."""
    objects = [own for own in packed(target)["objects"] if own["source"] == f"ops/mhc/sm90/{source}.cu"]
    assert len(objects) == 2
    for path in (SHIPPED / own["file"] for own in objects):
        kernels = re.findall(r" \.text\.(\w+)", llvm("readelf", "-SW", path))
        assert kernels
        for kernel in kernels:
            steps = offsets_of_steps(path, kernel)
            barriers = steps.pop("BAR")
            assert len(steps) == (3 if source == "boundary" else 2), kernel
            end = max(map(max, steps.values()))
            assert end < 48 << 10, kernel
            if re.search("mix_s3|decode", kernel):  # where a small batch's epilogue starts on y
                assert min(each for each in barriers if each > end) < 64 << 10, kernel


@pytest.mark.parametrize(
    "kernel",
    [
        "moe_portable_sort",
        "moe_sm90_decode",
        *(
            f"fp8_sm90_{tile}"
            for tile in (
                "16x64",
                "32x64",
                "64x64",
                "16x64_k32",
                "64x64_k32",
                "16x64_columns_k32",
                "64x64_columns_k32",
            )
        ),
    ],
)
def test_a_launch_prefetches_the_whole_of_a_decode_steps_kernel(kernel):
    (entry,) = (own for own in packed("sm_90a")["objects"] if kernel in own["kernels"])
    assert 0 < len(section(SHIPPED / entry["file"], f".text.{kernel}")) <= 64 << 10


def test_the_large_gemm_has_its_producers_first_and_e5m2_last():
    objects = [own for own in packed("sm_90a")["objects"] if own["source"] == "ops/gemm/sm90/large/gemm.cu"]
    assert objects
    for own in objects:
        (kernel,) = own["kernels"]
        steps = []
        for _, opcode, high in instructions(SHIPPED / own["file"], kernel):
            product = "e5m2" if high >> 12 & 3 else "e4m3"
            if step := {0x1B4: "load", 0x1F3: product, 0x1B5: "store"}.get(opcode):  # UTMALDG, QGMMA, UTMASTG
                steps.append(step)
        assert list(dict.fromkeys(steps)) == ["load", "e4m3", "store", "e5m2"], kernel
        assert steps.count("load") == steps.index("e4m3"), kernel


def test_a_planted_stack_is_seen(tmp_path):
    source = f"{KERNEL} planted(int* p) {{ volatile int a[64]; a[p[0]] = 1; *p = a[p[1]]; }}\n"
    assert of_each_kernel(compile_object(tmp_path / "planted.cubin", "sm_90a", source), STACK_BYTES) == [256]
