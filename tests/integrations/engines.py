"""Imports chosen files of the released vLLM and SGLang, unchanged, without the rest of either.

The plugin loader, the kernel modules and the model files are the real ones, and every other module is empty.
Where the engine is installed, the plugins' tests import all of it instead.
"""

import contextlib
import functools
import importlib.metadata
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from sennit.bench.mhc.peers.partial_import import Importer
from sennit.integrations import _plugins
from sennit.integrations.vllm import _plugin as vllm_plugin

WHEELS = Path(__file__).parents[2] / "build" / "engines"
FOREIGN = ("msgspec", "psutil", "regex")


@functools.cache
def wheel_of(engine):
    release = f"{engine}-{_plugins.plugin_for(engine).version}"
    path = next(WHEELS.glob(f"{release}-*.whl"), None)
    if path is None:
        pytest.skip(f"needs the wheel of {release} in build/engines: see docs/integrations.md")
    return zipfile.Path(path)


def file_of(root, module):
    """Where a module is in a wheel, or belongs in a folder."""
    place = root / module.replace(".", "/")
    package = place / "__init__.py"
    return package if package.exists() else place.parent / f"{place.name}.py"


def unpack(engine, modules, folder, version=None, edit=lambda text: text):
    """Lays out some of the release's modules as pip would."""
    wheel, version = wheel_of(engine), version or _plugins.plugin_for(engine).version
    files = {file.at: edit(file.read_text("utf-8")) for file in (file_of(wheel, name) for name in modules)}
    files[f"{engine}-{version}.dist-info/METADATA"] = f"Name: {engine}\nVersion: {version}\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


@contextlib.contextmanager
def partly_imported(engine, real, folder, **changes):
    """Within it, `engine` imports as if in a new process. Only the modules in `real` have their code."""
    unpack(engine, real, folder, **changes)
    importer = Importer(engine, str(folder), real, foreign=FOREIGN)
    with (
        mock.patch.object(sys, "meta_path", [importer, *sys.meta_path]),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        switched_on(),
    ):
        try:
            yield
        finally:
            libraries = [*vllm_plugin._libraries]
            if "vllm.utils.torch_utils" in real and "vllm.utils.torch_utils" in sys.modules:
                libraries.append(sys.modules["vllm.utils.torch_utils"].vllm_lib)
            for library in libraries:
                library._destroy()
            vllm_plugin._libraries.clear()
            _plugins._install.cache_clear()
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] == engine or vars(module).get("__loader__") is importer:
                    del sys.modules[name]


def situations(engine):
    """An installed engine cannot be imported twice in a process, so it is tried in one order."""
    try:
        installed = (
            importlib.metadata.version(engine).partition("+")[0] == _plugins.plugin_for(engine).version
        )
    except importlib.metadata.PackageNotFoundError:
        installed = False
    return ["installed"] if installed else ["plugin first", "models first"]


def switched_on():
    return mock.patch.dict("os.environ", {_plugins.SETTING: "mhc"})


def needs_entry_point(group):
    if "sennit" not in importlib.metadata.entry_points(group=group).names:
        pytest.skip("needs Sennit's entry points, which pip installs")
