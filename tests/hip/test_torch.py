"""The binding and the Python layer under a PyTorch that passes for a ROCm build."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .double import library_path

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    torch.version.cuda is None, reason="needs a CUDA build, to pass for a ROCm one"
)


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    libtorch_hip = tmp_path_factory.mktemp("rocm") / "libtorch_hip.so"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{libtorch_hip.name}"]
    subprocess.run(["cc", *flags, HERE / "torch_hip.c", "-o", libtorch_hip], check=True)
    settings = {"LD_PRELOAD": str(libtorch_hip), "HIP_DOUBLE_CARDS": "gfx942-mi300a,gfx950"}
    command = [sys.executable, HERE / "as_rocm.py", library_path(), libtorch_hip]
    return json.loads(subprocess.check_output(command, env={**os.environ, **settings}))


def test_info_lists_the_cards_under_pytorchs_names(facts):
    lines = [" ".join(line.split()) for line in facts["info"].splitlines()]
    assert "driver HIP 7.1" in lines
    assert any(
        line.startswith("cuda:0 Double of gfx942-mi300a (gfx942:sramecc+:xnack+, 228 CUs)") for line in lines
    )


def test_each_card_has_its_own_fp8(facts):
    assert facts["e4m3"] == ["torch.float8_e4m3fnuz", "torch.float8_e4m3fn"]


def test_partitions_take_whole_rounds_of_the_chiplets(facts):
    assert facts["split"] == [24, 232]
    assert facts["shares"] == 8


def test_ops_on_cuda_tensors_reach_hip_on_the_current_stream(facts):
    if "launches" not in facts:
        pytest.skip("needs a pack for gfx950")
    assert [name.split("_")[0] for name, *_ in facts["launches"]] == ["mhc", "comm"]
    assert all(place == ["gfx950", 24] for _, *place in facts["launches"])
    assert "on gfx950 with 256" in facts["explained"]
