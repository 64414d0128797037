"""The audit's reading of instructions, held to what the vendors' own assemblers make of their names."""

import pytest

from sennit import pack

from .tools import KERNEL, compile_object, needs_nvcc_12_9

TARGETS = {target["name"]: target for target in pack.describe()["targets"]}

PTX_REGISTERS = ".reg .b16 h; .reg .b32 r; .reg .b64 a; .reg .f32 f<4>; mov.b64 a, %0; ld.global.b32 r, [a];"
FOUR = "{f0, f1, f2, f3}"
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 " + FOUR + ", {r, r, r, r}, {r, r}, " + FOUR
KEEP = "st.global.f32 [a], f0;"
PTX_FEATURES = {
    "cp_async": "cp.async.ca.shared.global [r], [a], 4;",
    "mma_bf16": MMA.replace("TYPE", "bf16") + ";",
    "fp8_convert": "cvt.rn.satfinite.e4m3x2.f32 h, r, r; st.global.b16 [a + 8], h;",
    "pdl": "griddepcontrol.wait;",
    "tma": "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [a, {r}], [r];",
    "clusters": "barrier.cluster.arrive; barrier.cluster.wait;",
    "setmaxnreg": "setmaxnreg.dec.sync.aligned.u32 40;",
    "wgmma": "wgmma.fence.sync.aligned;"
    f"wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {FOUR}, a, a, 1, 1, 1;"
    "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
    "tcgen05": "tcgen05.st.sync.aligned.32x32b.x1.b32 [r], {r};",
}
PTX_PLAIN = {
    "mma_fp16": MMA.replace("TYPE", "f16") + ";",
    "bf16_convert": "cvt.rn.satfinite.bf16x2.f32 r, r, r; st.global.b32 [a + 8], r;",
}
CUDA_WORK = {
    "atomic": "atomicAdd(p, threadIdx.x);",
    "float_atomic": "atomicAdd((float*)p, 1.0f);",
    "swap": "atomicCAS(p, 1, 2);",
    "surface": "surf2Dwrite(1, (cudaSurfaceObject_t)p, 0, 0);",
    "called": "store(p);",
    "checked": "if (*p) __trap(); *p = 1;",
}
CUDA_HOLLOW = {
    "empty": "",
    "traps": "__trap();",
    "may_trap": "if (*p) __trap();",
    "complains": 'printf("wrong target %d", *p);',
    "always_traps": "*(volatile int*)p = 1; __trap();",
    "shared_only": "__shared__ volatile int s[32]; s[threadIdx.x] = *p;",
}


def read(path, target, bodies, prologue=""):
    kernels = (f"{KERNEL} {bounds}{name}(int* p) {{ {body} }}" for name, (bounds, body) in bodies.items())
    (found,) = pack.audit([compile_object(path, target, "\n".join([prologue, *kernels]))])["objects"]
    assert found["target"] == target
    return {entry["name"]: (entry["hollow"], entry["features"]) for entry in found["entries"]}


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("sm_")])
def test_cubins(tmp_path, target):
    features = [feature for feature in PTX_FEATURES if feature in TARGETS[target]["features"]]
    ptx = {**PTX_PLAIN, **{feature: PTX_FEATURES[feature] for feature in features}}
    bodies = {
        name: f'asm volatile("{{ {PTX_REGISTERS} {text} {KEEP} }}" :: "l"(p));' for name, text in ptx.items()
    }
    bodies = {
        name: ("__launch_bounds__(384, 1) ", body)
        for name, body in {**bodies, **CUDA_WORK, **CUDA_HOLLOW}.items()
    }
    prologue = "#include <cstdio>\nstatic __device__ __noinline__ void store(int* p) { *p = 1; }"
    expected = {name: (name in CUDA_HOLLOW, [name] if name in features else []) for name in bodies}
    assert read(tmp_path / "k.cubin", target, bodies, prologue) == expected


def test_the_stores_that_blackwell_adds(tmp_path):
    needs_nvcc_12_9()
    ptx = {
        "wide": "st.global.v4.b64 [%0], {%0, %0, %0, %0};",
        "released": "st.async.release.gpu.global.b32 [%0], 1;",
        "reduced": "red.async.release.gpu.global.add.u32 [%0], 1;",
        "wide_load": "{ .reg .b64 a<4>; ld.volatile.global.v4.b64 {a0, a1, a2, a3}, [%0]; }",
    }
    bodies = {name: ("", f'asm volatile("{text}" :: "l"(p));') for name, text in ptx.items()}
    assert read(tmp_path / "k.cubin", "sm_100", bodies) == {name: (name == "wide_load", []) for name in ptx}


# Each constant below would read as a store if the scan took it for an instruction.
GFX9_STORE, GFX12_STORE = "0xdc708000", "0xee068000"
GFX9 = {
    "writes": [
        "global_store_byte v0, v1, s[0:1]",
        "flat_atomic_add v[0:1], v2",
        "buffer_store_dwordx4 v[0:3], off, s[0:3], 0",
        "s_swappc_b64 s[0:1], s[2:3]",
        "s_call_b64 s[0:1], 64",
    ],
    "idle": [
        f"v_mov_b32 v0, {GFX9_STORE}",
        f"s_add_u32 s0, s1, {GFX9_STORE}",
        f"s_cmp_eq_u32 s0, {GFX9_STORE}",
        f"s_setreg_imm32_b32 hwreg(HW_REG_MODE), {GFX9_STORE}",
        "v_madak_f16 v0, v1, v2, 0x1234",
        "v_mov_b32_dpp v0, v1 row_shr:1",
        "v_mov_b32_sdwa v0, v1 dst_sel:BYTE_1",
        "global_load_dword v0, v1, s[0:1]",
        "scratch_store_dword off, v0, s0",
        "ds_write_b32 v0, v1",
        "v_accvgpr_read_b32 v0, a0",
        "v_pk_add_f32 v[0:1], v[0:1], v[0:1]",
    ],
}
GFX12 = {
    "writes": [
        "global_store_b8 v0, v1, s[0:1]",
        "global_atomic_add_f32 v0, v1, s[0:1]",
        "buffer_store_b32 v0, off, s[0:3], s0",
        "global_store_async_from_lds_b32 v0, v1, s[0:1]",
        "tensor_store_from_lds s[0:3], s[4:11]",
        "s_swap_pc_i64 s[0:1], s[2:3]",
        "s_call_i64 s[0:1], 64",
    ],
    "idle": [
        f"v_mov_b32 v0, {GFX12_STORE}",
        f"v_fmaak_f32 v0, v1, v2, {GFX12_STORE}",
        f"s_fmaak_f32 s0, s1, s2, {GFX12_STORE}",
        f"v_add3_u32 v0, v1, v2, {GFX12_STORE}",
        f"s_mov_b64 s[0:1], {GFX12_STORE}00000001",
        f"v_fmaak_f64 v[0:1], v[2:3], v[4:5], {GFX12_STORE}00000001",
        f"v_dual_mov_b32 v5, v6 :: v_dual_fmamk_f32 v0, v1, {GFX12_STORE}, v3",
        "v_dual_fma_f32 v238, v1, v2, v3 :: v_dual_mov_b32 v239, v6",
        "v_mov_b32_dpp v0, v1 dpp8:[0,4,2,3,0,4,3,7]",
        "global_load_b32 v0, v1, s[0:1]",
        "global_prefetch_b8 v0, s[0:1]",
        "global_wb",
        "global_wbinv",
        "scratch_store_b32 off, v0, s0",
    ],
}
MFMA = {"v_mfma_f32_16x16x16f16 v[0:3], v[0:1], v[0:1], v[0:3]": ["mfma"]}
FP8 = {"v_cvt_pk_fp8_f32 v0, v1, v2": ["fp8_convert"]}
MFMA_FP8 = {"v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[0:1], v[0:1], v[0:3]": ["mfma", "mfma_fp8"]}
SCALED = {"v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[0:7], v[0:7], v[0:3]": ["mfma", "mfma_scaled"]}
WMMA = {
    "v_wmma_f32_16x16x32_bf16 v[0:7], v[0:7], v[0:7], v[0:7]": ["wmma"],
    "v_wmma_f32_16x16x128_bf8_bf8 v[0:7], v[0:15], v[0:15], v[0:7]": ["wmma", "wmma_fp8_k128"],
    "v_wmma_f32_32x16x128_f4 v[0:15], v[0:15], v[0:7], v[0:15]": ["wmma", "wmma_fp4"],
    "v_wmma_scale_f32_16x16x128_f8f6f4 v[0:7], v[0:15], v[0:15], v[0:7], v1, v2": ["wmma", "wmma_scaled"],
}


@pytest.mark.parametrize(
    ("target", "isa", "features"),
    [
        ("gfx90a", GFX9, MFMA),
        ("gfx942", GFX9, MFMA | FP8 | MFMA_FP8),
        ("gfx950", GFX9, MFMA | FP8 | MFMA_FP8 | SCALED),
        ("gfx1250", GFX12, FP8 | WMMA),
    ],
    ids=["gfx90a", "gfx942", "gfx950", "gfx1250"],
)
def test_hsacos(tmp_path, target, isa, features):
    cases = [("", True, []), ("__builtin_trap();", True, []), ("if (*p) __builtin_trap();", True, [])]
    cases += [(f'asm volatile("{text}");', False, []) for text in isa["writes"]]
    for text, used in ({text: [] for text in isa["idle"]} | features).items():
        # A length that is read too long would swallow the store that follows.
        cases += [(f'asm volatile("{text}");', True, used)]
        cases += [(f'asm volatile("{text}\\n{isa["writes"][0]}");', False, used)]
    found = read(tmp_path / "k.hsaco", target, {f"k{i}": ("", case[0]) for i, case in enumerate(cases)})
    assert [(case[0], *found[f"k{i}"]) for i, case in enumerate(cases)] == cases
    assert {feature for used in features.values() for feature in used} == set(TARGETS[target]["features"])


@pytest.mark.parametrize(
    ("target", "store"),
    [
        ("sm_75", None),
        ("gfx908", "s_store_dword s0, s[0:1], 0"),
        ("gfx1030", "buffer_store_dword v0, off, s[0:3], 0"),
        ("gfx1100", "buffer_store_b32 v0, off, s[0:3], 0"),
        ("gfx1201", "buffer_store_b32 v0, off, s[0:3], s0"),
        ("gfx1201", "buffer_store_d16_hi_format_x v0, off, s[0:3], s0"),
        ("gfx12-generic", "image_store v0, v1, s[0:7] dmask:1 dim:SQ_RSRC_IMG_1D"),
    ],
)
def test_targets_outside_the_table_are_named_and_read(tmp_path, target, store):
    work = f'asm volatile("{store}");' if store else "*p = 1;"
    source = f"{KERNEL} hollow(int* p) {{}}\n{KERNEL} works(int* p) {{ {work} }}"
    (found,) = pack.audit([compile_object(tmp_path / "k.co", target, source)])["objects"]
    assert found["target"].split()[0] == target
    assert [entry["hollow"] for entry in found["entries"]] == [True, False]
