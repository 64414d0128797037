"""The dense GEMM's producers, main loop and epilogue serve tiles that depend on counts on the device."""

import subprocess
from pathlib import Path

import pytest
import torch

from mhc.gpu import capture, launch_in_place_of, need_hopper_kernels
from pack.tools import nvcc
from sennit import fp8, pack
from sennit._runtime.native import PREFIX

KERNEL = "fp8_sm90_128x128"
GROUP_OF_TILE = [0, 2, 2, 2, 3, 3]  # as grouped.cu has it


@pytest.fixture(scope="module")
def cubin(tmp_path_factory):
    (plan,) = pack.plan("sm_90a", tables=[])["targets"]
    (job,) = (job for job in plan["jobs"] if job["kernels"][0]["name"] == KERNEL)
    path = tmp_path_factory.mktemp("grouped") / "grouped.cubin"
    flags = ["-std=c++20", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", f"-I{PREFIX}/share/sennit/src"]
    defines = [f"-D{define}" for define in job["defines"]]
    subprocess.run([nvcc(), *flags, *defines, Path(__file__).with_name("grouped.cu"), "-o", path], check=True)
    return path


def test_it_compiles_to_the_same_instructions(cubin):
    report = pack.audit([cubin], "sm_90a")
    (entry,) = report["objects"][0]["entries"]
    assert report["findings"] == []
    assert {"wgmma", "tma"} <= set(entry["features"])


@pytest.mark.gpu
def test_each_group_gets_the_dense_products_bits_and_no_more(cubin):
    need_hopper_kernels()
    torch.manual_seed(0)
    width = 128 * 30  # of a group, so that some blocks take two tiles
    a, a_scale = fp8.quantize(torch.randn(128 * len(GROUP_OF_TILE), 640, device="cuda"), (1, 128))
    w, w_scale = fp8.quantize(torch.randn(4 * width, 640, device="cuda"), (128, 128))
    out = torch.zeros(len(a), len(w), dtype=torch.bfloat16, device="cuda")

    def dense():
        fp8.scaled_mm(a, w.t(), a_scale, w_scale.t(), out=out, batch_invariant=True)

    with pack.force("fp8.scaled_mm", KERNEL):
        dense()
        graph, _ = capture(dense, keep=True)
    own = torch.tensor(GROUP_OF_TILE).repeat_interleave(128)[:, None] == torch.arange(len(w)) // width
    expected = torch.where(own.cuda(), out, 7)
    out.fill_(7)
    launch_in_place_of(graph, cubin, "grouped")
    assert torch.equal(out, expected)
