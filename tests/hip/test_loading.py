"""Finding HIP, and declaring it rightly. A process finds it once, so each case has its own."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .double import ROOT, library_path

CARDS = """
import ctypes, sys
from sennit._runtime import native
for library in sys.argv[1:]:
    ctypes.CDLL(library)
try:
    count = native.device_count(native.ROCM)
    print(*(native.describe(native.Device(native.ROCM, i)).target for i in range(count)))
except RuntimeError as error:
    print(error)
sys.stdout.writelines({line[line.index("/"):] for line in open("/proc/self/maps") if "libamdhip64" in line})
"""


def cards(*loaded, **settings):
    """What Sennit says of the cards, and the copies of HIP that its process then holds."""
    environment = {**os.environ, "HIP_DOUBLE_CARDS": "gfx950", **settings}
    output = subprocess.check_output([sys.executable, "-c", CARDS, *loaded], env=environment, text=True)
    said, *copies = output.splitlines()
    return said, [Path(copy) for copy in copies]


def copy_to(path):
    path.parent.mkdir(parents=True)
    return Path(shutil.copy(library_path(), path)).resolve()


@pytest.mark.parametrize("name", ["libamdhip64.so", "libamdhip64-0f1e2d3c.so.7"])
def test_the_copy_that_the_process_has_loaded_is_the_only_one(name, tmp_path):
    bundled = copy_to(tmp_path / "torch/lib" / name)
    copy_to(tmp_path / "rocm/lib/libamdhip64.so.7")
    assert cards(bundled, ROCM_PATH=str(tmp_path / "rocm")) == ("gfx950:sramecc+:xnack-", [bundled])


def test_otherwise_it_comes_from_rocm_path_and_then_the_loader(tmp_path):
    installed = copy_to(tmp_path / "lib/libamdhip64.so.7")
    search = str(library_path().parent)
    assert cards(ROCM_PATH=str(tmp_path), LD_LIBRARY_PATH=search)[1] == [installed]
    assert cards(ROCM_PATH="", LD_LIBRARY_PATH=search)[1] == [library_path()]


def test_an_old_hip_is_an_error_only_where_it_has_a_card():
    old = {"HIP_DOUBLE_VERSION": "60443483"}
    assert cards(library_path(), **old)[0] == "the HIP runtime is 6.4, and Sennit needs 7.1 or later"
    assert cards(library_path(), **old, HIP_DOUBLE_CARDS="")[0] == ""


def test_a_hip_that_fails_to_start_says_why():
    assert cards(library_path(), HIP_DOUBLE_CARDS="abacus")[0].startswith("hipGetDeviceCount failed")


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.version.hip is not None, reason="needs a PyTorch that sees no card"
)
def test_info_says_that_amds_cards_need_another_pytorch():
    environment = {**os.environ, "ROCM_PATH": "", "LD_LIBRARY_PATH": str(library_path().parent)}
    run = subprocess.run(
        [sys.executable, "-m", "sennit", "info"], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 1
    assert "need a ROCm build of PyTorch" in run.stdout


def header_folders():
    """An installed ROCm's, and the copy that Triton ships."""
    triton = importlib.util.find_spec("triton")
    folders = {"rocm": Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "include")}
    if triton:
        folders["triton"] = Path(triton.origin).parent / "backends/amd/include"
    return [pytest.param(path, id=name) for name, path in folders.items() if (path / "hip").is_dir()]


@pytest.mark.parametrize("headers", header_folders())
def test_every_declaration_is_as_in_rocms_header(headers, tmp_path):
    source, program = Path(__file__).with_name("declarations.cpp"), tmp_path / "declarations"
    subprocess.run(
        ["c++", "-std=c++20", "-I", ROOT / "src", "-isystem", headers, source, "-o", program], check=True
    )
    subprocess.run([program], check=True)
