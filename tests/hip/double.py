"""Where the double of libamdhip64 is. It is built with the C++ tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def library_path():
    builds = [os.environ["BUILD"]] if "BUILD" in os.environ else [ROOT / "build/venv", ROOT / "build/dev"]
    for build in builds:
        if (path := Path(build, "tests/hip/libamdhip64.so")).exists():
            return path.resolve()
    pytest.skip("needs the C++ tests' build: run `make test`, or name its folder in BUILD")
