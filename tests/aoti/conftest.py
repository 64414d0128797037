"""Builds the C++ runner once, and two packages for each device. The three builds run side by side."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

from sennit import aoti
from sennit._runtime.native import PREFIX

from .cases import EveryCall, compile_package, make_inputs

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/aoti"


class Job:
    """A command that runs in the background until its result is wanted."""

    def __init__(self, command, folder):
        self.folder = folder
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def result(self):
        assert self.process.wait() == 0, (self.folder / "log").read_text()
        return self.folder


class Package(NamedTuple):
    path: Path
    model: EveryCall
    routed: int


@pytest.fixture(scope="package", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The device, with an environment in which Inductor compiles for it quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")
        if request.param == "cuda" and CUDA_HOME is not None:
            # A container may have the driver's library under its versioned name alone.
            patch.setenv("LIBRARY_PATH", f"{CUDA_HOME}/lib64/stubs", prepend=os.pathsep)
        yield request.param


@pytest.fixture(scope="package")
def runner_build(tmp_path_factory):
    """The example's program, built against a copy of Sennit that lies where no package has seen it."""
    if shutil.which("cmake") is None:
        pytest.skip("needs cmake")
    folder = tmp_path_factory.mktemp("runner")
    prefixes = f"{shutil.copytree(PREFIX, folder / 'moved')};{Path(torch.__file__).parent}"
    script = 'cmake -S "$1" -B "$2" "-DCMAKE_PREFIX_PATH=$3" && cmake --build "$2"'
    job = Job(["sh", "-c", script, "sh", EXAMPLE, folder, prefixes], folder)
    yield job
    job.process.wait()


@pytest.fixture(scope="package")
def example_export(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    job = Job([sys.executable, EXAMPLE / "export.py", folder, "--device", target], folder)
    yield job
    job.process.wait()


@pytest.fixture(scope="package")
def package(target, runner_build, example_export, tmp_path_factory):
    torch.manual_seed(0)
    model = EveryCall(target)
    model.torch_products = True
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(model, make_inputs(target, 8), dynamic_shapes=[tokens] * 5)
    model.torch_products = False
    routed = aoti.route_scaled_mm(program)
    path = compile_package(program, tmp_path_factory.mktemp("package") / "every-call.pt2")
    return Package(path, model, routed)


@pytest.fixture
def run_from_cpp(runner_build):
    def run(package_path, *samples):
        command = [runner_build.result() / "run", package_path, *samples]
        return subprocess.run(command, capture_output=True, text=True)

    return run
