"""Replaces an engine's functions by Sennit's, where the engine has no extension point for them.

Signatures are compared from the engine's source, and each function is rebound when its module is imported.
So the engine's order of imports, which decides when it touches CUDA, stays as it was.
"""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

Functions = Mapping[str, Callable[..., object]]


def differences(module: str, functions: Functions) -> Iterator[str]:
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


def rebind(engine: str, functions: Functions, module: ModuleType) -> None:
    """In the module, and wherever the engine has already imported the functions from it."""
    replacements = [(getattr(module, name), function) for name, function in functions.items()]
    others = [other for name, other in list(sys.modules.items()) if name.startswith(f"{engine}.")]
    for namespace in (vars(other) for other in (module, *others) if other is not None):
        values = list(namespace.items())
        namespace.update({name: new for name, value in values for old, new in replacements if value is old})


def wrap(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """`hook` is called in place of the method, with the method and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapped)
