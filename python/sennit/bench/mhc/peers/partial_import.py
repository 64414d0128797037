"""Imports chosen modules of a package, unchanged, without the rest of it or its dependencies.

Serving engines pin their own PyTorch, and their kernel files need little else. Every module that is not
chosen is empty: whatever is asked of it is what the caller supplied, or else a `Nothing`.
"""

import importlib
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class Nothing:
    """False, empty, no base class, and as a decorator the identity."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Nothing()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decorating = len(args) == 1 and not kwargs and isinstance(args[0], type | types.FunctionType)
        return args[0] if decorating else Nothing()

    def __getitem__(self, _: object) -> "Nothing":
        return self

    __or__ = __ror__ = __getitem__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __bool__(self) -> bool:
        return False

    def __instancecheck__(self, _: object) -> bool:
        return False

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (type("Base", (), {"__init_subclass__": lambda _, **__: None}),)


class Holder(types.SimpleNamespace):
    """Stands for `self`, or for a configuration. What it was not given is `Nothing`."""

    __getattr__ = Nothing.__getattr__


@dataclass(frozen=True, eq=False)
class Importer:
    """For the front of `sys.meta_path`."""

    package: str
    root: str  # the folder or wheel that holds it
    real: Collection[str]
    supplied: Mapping[str, object] = field(default_factory=dict)  # by "module.attribute"
    foreign: Collection[str] = ()  # other packages, which are empty if they are not installed

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top != self.package and (top not in self.foreign or PathFinder.find_spec(top)):
            return None
        folder = "/".join([self.root, *name.split(".")])
        if name in self.real:
            return PathFinder.find_spec(name, [folder.rpartition("/")[0]])
        spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        spec.submodule_search_locations = [folder]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def anything(name: str) -> object:
            inner = f"{module.__name__}.{name}"
            if inner in self.supplied:
                return self.supplied[inner]
            return importlib.import_module(inner) if inner in self.real else getattr(Nothing(), name)

        vars(module)["__getattr__"] = anything


def install(
    package: str, real: Collection[str], supplied: Mapping[str, object], foreign: Collection[str] = ()
) -> None:
    """For the rest of the process. A package that has been imported already stays whole."""
    if package in sys.modules:
        return
    spec = PathFinder.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"it needs {package}")
    root = next(iter(spec.submodule_search_locations)).rpartition("/")[0]
    sys.meta_path.insert(0, Importer(package, root, real, supplied, foreign))
    importlib.import_module(package)
