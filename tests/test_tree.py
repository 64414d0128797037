"""The tree shows the design: each layer calls only those below it, and each fact has one place."""

import inspect
import re
from pathlib import Path

import pytest

from sennit import mhc
from sennit._runtime.ops import DECLARED

ROOT = Path(__file__).parents[1]

# What each folder of src may include, beside itself and core.
BELOW = {
    "core": [],
    "gpu": [],
    "device": [],
    "pack/object": ["pack/"],
    "pack/table": ["pack/"],
    "pack/runtime": ["pack/", "pack/table", "pack/object", "device"],
    "pack/build": ["pack/", "pack/table", "pack/object", "pack/runtime", "device"],
    "ops": ["pack/", "pack/table", "pack/runtime", "device", "gpu"],
}


def sources(folder, suffixes=(".h", ".cpp", ".cu", ".cuh")):
    found = [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    assert found
    return found


def matching(pattern, paths):
    return sorted(
        str(path.relative_to(ROOT)) for path in paths if re.search(pattern, path.read_text("utf-8"))
    )


def layer_of(header):
    return next((layer for layer in BELOW if header.startswith(f"{layer}/")), header.partition("/")[0] + "/")


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_includes_only_those_below(layer):
    used = {
        (path.name, layer_of(header))
        for path in sources(f"src/{layer}")
        for header in re.findall(r'#include "(.*)"', path.read_text("utf-8"))
    }
    upward = {each for each in used if each[1] not in (layer, "core", *BELOW[layer])}
    assert upward <= {("pack_api.cpp", "pack/build")}  # the C entry points of the builder itself


def test_each_tier_is_a_folder():
    kernels = [path.relative_to(ROOT / "src/ops") for path in sources("src/ops", [".cu"])]
    assert {path.parts[1] for path in kernels} == {"portable", "sm90"}


def test_kernels_leave_clocks_and_rings_to_src_gpu():
    assert matching(r"nanoseconds\(\)|mbarrier_(try|test)_wait|sreg_n?clusterid", sources("src/ops")) == []


def test_the_binding_names_no_option():
    options = "|".join({name for op in DECLARED.values() for name in op.defaults})
    assert "norm_eps" in options
    assert matching(options, sources("bindings") + sources("python/sennit/_runtime", [".py"])) == []


@pytest.mark.parametrize("name", ["post_pre", "pre", "expand_pre", "head"])
def test_a_function_has_its_ops_options_and_defaults(name):
    declared = DECLARED[f"sennit_mhc_{name}"].defaults
    parameters = inspect.signature(getattr(mhc, name)).parameters
    assert [(key, parameters[key].default) for key in parameters if key in declared] == [*declared.items()]


def test_the_fields_own_words_are_used():
    coined = r"(?i)\b(porter|balancer|strand|turnstile|baton|contest)s?\b"
    folders = ("src", "bindings", "include", "python", "docs")
    paths = [
        path for folder in folders for path in sources(folder, (".h", ".cpp", ".cu", ".cuh", ".py", ".md"))
    ]
    assert matching(coined, paths) == []
