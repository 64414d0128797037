"""Compiles the emulator, and kernels for it. Ninja keeps the results from run to run."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import sennit

ROOT = Path(__file__).parents[2]
MACHINE = Path(__file__).parent / "machine"
FOLDER = ROOT / "build" / "emulator"
CLANG = shutil.which("clang++-22")

# What Clang predefines, of the macros that src/gpu/ reads.
TARGETS = {
    "gfx942": ("__gfx942__", "__GFX9__"),
    "gfx950": ("__gfx950__", "__GFX9__"),
    "gfx1250": ("__gfx1250__", "__GFX12__"),
}


def _library(name, sources, flags, mode=ctypes.RTLD_LOCAL):
    if CLANG is None:
        pytest.skip("needs clang++-22")
    flags = shlex.join(map(str, ["-std=c++20", "-fPIC", *flags]))
    folder = FOLDER / f"{name}-{hashlib.sha256(f'{sources} {flags}'.encode()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    rules = [
        f"rule compile\n  command = {CLANG} {flags} -MD -MF $out.d -c -x c++ $in -o $out",
        "  depfile = $out.d",
        f"rule link\n  command = {CLANG} -shared --rtlib=compiler-rt --unwindlib=libgcc $in -o $out",
        *(f"build {path.stem}.o: compile {str(path).replace(' ', '$ ')}" for path in sources),
        f"build library.so: link {' '.join(f'{path.stem}.o' for path in sources)}\n",
    ]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(rules))
        ran = subprocess.run(["ninja", "-C", folder], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ctypes.CDLL(os.fspath(folder / "library.so"), mode)


@functools.cache
def machine():
    sources = [MACHINE / "scheduler.cpp", MACHINE / "instructions.cpp"]
    # A fortified longjmp refuses to change stacks.
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-U_FORTIFY_SOURCE"]
    return _library("machine", sources, flags, ctypes.RTLD_GLOBAL)


@functools.cache
def routing():
    flags = ["-Wall", "-Wextra", "-Werror", "-isystem", Path(sennit.__file__).parent / "include"]
    return _library("routing", [MACHINE / "routing.cpp"], flags, ctypes.RTLD_GLOBAL)


@functools.cache
def kernels(target, source, defines=(), include=ROOT / "src"):
    """The kernels of `source`, with the AMD side of src/gpu/, for this machine's CPU."""
    machine()
    macros = [f"-D{macro}" for macro in ("__AMDGCN__", *TARGETS[target], *defines)]
    flags = ["-O1", "-w", "-nostdinc++", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-exceptions"]
    flags += ["-fsanitize=alignment,array-bounds,shift-exponent", "-fsanitize-minimal-runtime"]
    flags += ["-include", MACHINE / "amdgcn.h", "-I", include, *macros]
    return _library(f"{target}-{Path(source).stem}", [include / source], flags)
