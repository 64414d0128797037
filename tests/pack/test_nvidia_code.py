"""The shipped NVIDIA kernels, by their instructions and the attributes that ptxas leaves in a cubin."""

import collections
import re
import struct

import pytest

from .test_amd_code import SHIPPED, llvm, packed
from .tools import KERNEL, compile_object

_SIZED = 4  # the format of a record that has a kernel's index and a value
STACK_BYTES, REGISTERS = 0x12, 0x2F  # spilled registers lie on the stack
# Tensor-core products, loads of tiles, exponentials and hardware barriers.
_STEPS = {0x03C: "HMMA", 0x1B4: "UTMALDG", 0x108: "MUFU", 0x11D: "BAR"}

each_target = pytest.mark.parametrize("target", ["sm_90a", "sm_100f", "sm_120f"])


def section(path, name):
    return bytes.fromhex("".join(re.findall(r"^0x\w+ (.{35})", llvm("readelf", "-x", name, path), re.M)))


def offsets_of_steps(path, kernel, opcodes=_STEPS):
    found = collections.defaultdict(list)
    for index, (low, high) in enumerate(struct.iter_unpack("<QQ", section(path, f".text.{kernel}"))):
        step = opcodes.get(low & 0x1FF)
        if step and (step != "MUFU" or high >> 10 & 0xF == 2):  # MUFU.EX2
            found[step].append(16 * index)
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


def hopper_object(kernel):
    (entry,) = (own for own in packed("sm_90a")["objects"] if kernel in own["kernels"])
    return SHIPPED / entry["file"]


@pytest.mark.parametrize(
    "kernel",
    [
        "moe_sm90_decode",
        *(f"fp8_sm90_{tile}" for tile in ("16x64", "32x64", "64x64", "16x64_k32", "64x64_k32")),
    ],
)
def test_a_launch_prefetches_the_whole_of_a_decode_steps_product(kernel):
    assert 0 < len(section(hopper_object(kernel), f".text.{kernel}")) <= 64 << 10


@pytest.mark.parametrize("tile", ["64x96", "64x128", "128x64", "128x128", "128x128_pair_m", "128x64_k32"])
def test_a_launch_prefetches_the_large_gemms_producers_and_its_usual_consumers(tile):
    """The stores of tiles are in two epilogues alike, of which the first is the usual types'."""
    kernel = f"fp8_sm90_{tile}"
    steps = offsets_of_steps(hopper_object(kernel), kernel, {0x1B4: "UTMALDG", 0x1B5: "UTMASTG"})
    loads, stores = steps["UTMALDG"], steps["UTMASTG"]
    assert max(loads) < min(stores)
    assert stores[len(stores) // 2 - 1] < 64 << 10


def test_a_planted_stack_is_seen(tmp_path):
    source = f"{KERNEL} planted(int* p) {{ volatile int a[64]; a[p[0]] = 1; *p = a[p[1]]; }}\n"
    assert of_each_kernel(compile_object(tmp_path / "planted.cubin", "sm_90a", source), STACK_BYTES) == [256]
