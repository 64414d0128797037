"""C programs, each compiled with the headers of its own release, against today's libraries."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from sennit._runtime.native import PREFIX

RELEASES = sorted(path.parent for path in Path(__file__).resolve().parents[2].glob("tools/abi/*/include"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def compiler(release, *arguments):
    # The release's own headers come first. The package supplies only DLPack's.
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{release}/include", f"-I{PREFIX}/include"]
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, *arguments]
    return subprocess.check_output(command, text=True)


def build_and_run(release, name, folder, libraries):
    links = [argument for library in libraries for argument in (library, f"-Wl,-rpath,{library.parent}")]
    compiler(release, release / f"{name}.c", "-o", folder / name, *links, "-lm")
    done = subprocess.run([folder / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@each_release
@pytest.mark.parametrize("name", ["client", "shims"])
def test_a_client_sees_none_of_todays_headers(release, name):
    words = shlex.split(compiler(release, "-MM", release / f"{name}.c"))  # which escapes a path's spaces
    headers = [word for word in words if word.endswith(".h")]
    assert {Path(header).name for header in headers if not header.startswith(str(release))} == {"dlpack.h"}


@each_release
def test_the_client_of_the_c_abi_runs(release, tmp_path):
    build_and_run(release, "client", tmp_path, [PREFIX / "lib/libsennit.so"])


@each_release
def test_the_client_of_the_shims_runs_and_calls_each(release, tmp_path):
    libraries = [PREFIX / "lib/libsennit_torch.so", Path(torch.__file__).parent / "lib/libtorch_cpu.so"]
    build_and_run(release, "shims", tmp_path, libraries)
    shim = re.compile(r"aoti_torch_(?:cpu|cuda)_sennit_\w+")
    declared = set(shim.findall(compiler(release, "-E", release / "include/sennit/aoti.h")))
    called = set(shim.findall(subprocess.check_output(["nm", "-u", tmp_path / "shims"], text=True)))
    assert called == declared != set()
