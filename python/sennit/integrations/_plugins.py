"""The entry points that vLLM and SGLang call in each of their processes.

Without the setting they do nothing, and load nothing. With it they compare signatures from the engine's
source, and rebind each function when its module is imported. So the engine's order of imports, which
decides when it touches CUDA, stays as it was.
"""

import ast
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from sennit.integrations._import_hook import after_import

SETTING = "SENNIT_PLUGINS"

Functions = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Plugin:
    """What is replaced in one engine."""

    version: str  # the release that is served
    targets: Mapping[str, tuple[str, ...]]  # by module; each name is also that of its replacement
    after_rebinding: Callable[[Functions], None] = lambda _: None


def plugin_for(engine: str) -> Plugin:
    """It loads PyTorch."""
    plugin: Plugin = importlib.import_module(f"sennit.integrations.{engine}._plugin").PLUGIN
    return plugin


def load_vllm() -> None:
    if _switched_on():
        _install("vllm")


def load_sglang() -> None:
    if _switched_on():
        _install("sglang")


def _switched_on() -> bool:
    value = os.environ.get(SETTING, "")
    if value not in ("", "mhc"):
        raise ValueError(f"{SETTING}: expected 'mhc' or nothing, got {value!r}")
    return bool(value)


@functools.cache  # an engine may load its plugins more than once
def _install(engine: str) -> None:
    ours, plugin = importlib.import_module(f"sennit.integrations.{engine}"), plugin_for(engine)
    modules = {
        module: {name: getattr(ours, name) for name in names} for module, names in plugin.targets.items()
    }
    version, served = _version(engine), plugin.version
    differences = [line for module, functions in modules.items() for line in _differences(module, functions)]
    if differences:
        raise RuntimeError(
            f"Sennit serves {engine} {served}, and this is {version}, whose mHC functions differ. "
            f"None has been replaced. Unset {SETTING}, or install {engine}=={served}.\n"
            + "\n".join(differences)
        )
    if version.partition("+")[0] != served:
        _log(engine).warning(
            "Sennit is checked against %s %s, and this is %s. Its mHC functions have the same signatures, "
            "but compare the model's output with and without %s.",
            *(engine, served, version, SETTING),
        )
    for module, functions in modules.items():
        after_import(module, functools.partial(_rebind, engine, functions))


def _log(engine: str) -> logging.Logger:
    return logging.getLogger(f"{engine}.sennit")  # under the logger that the engine has set up


def _version(engine: str) -> str:
    try:
        return importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        return "an unknown version"


def _differences(module: str, functions: Functions) -> Iterator[str]:
    found = _signatures_in(module)
    for name, function in functions.items():
        signature = inspect.signature(function)
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        expected = str(inspect.Signature(bare))
        if found.get(name) != expected:
            yield f"  {module}.{name}: expected {expected}, got {found.get(name, 'no such function')}"


def _signatures_in(module: str) -> dict[str, str]:
    """Those of a module's functions, as `inspect` would print them without annotations."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (Path(folder, *parts).with_suffix(".py") for folder in folders)
    path = next(filter(Path.is_file, paths), None)
    signatures = {}
    for function in ast.parse(path.read_bytes() if path else b"").body:
        if isinstance(function, ast.FunctionDef):
            for node in ast.walk(function.args):
                if isinstance(node, ast.arg):
                    node.annotation = None
            signatures[function.name] = f"({ast.unparse(function.args)})"
    return signatures


def _rebind(engine: str, functions: Functions, module: ModuleType) -> None:
    """In the module, and wherever the engine has already imported the functions from it."""
    replacements = [(getattr(module, name), function) for name, function in functions.items()]
    others = [other for name, other in list(sys.modules.items()) if name.startswith(f"{engine}.")]
    for namespace in (vars(other) for other in (module, *others) if other is not None):
        values = list(namespace.items())
        namespace.update({name: new for name, value in values for old, new in replacements if value is old})
    plugin_for(engine).after_rebinding(functions)
    _log(engine).info("Sennit serves %s in %s", ", ".join(functions), module.__name__)
