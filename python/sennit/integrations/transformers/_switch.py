"""Switches a module between its own `forward` and the fused one.

The fused one is a method of a subclass, so its `self` is the module that is called. Anything bound to an
instance would lead back to the original from a shallow copy, such as a replica of `nn.DataParallel`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from sennit.integrations.transformers import _modules

Fused = Callable[..., Any]

# Set on the instance, because the class may have to stay: FSDP2 derives one of its own from it.
_ON = "_sennit_fused"


def is_on(module: nn.Module) -> bool:
    return _ON in module.__dict__


def own_class(module: nn.Module) -> type[nn.Module]:
    kind: type[nn.Module] = getattr(type(module), "_sennit_base", type(module))
    return kind


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that the fused one stands for."""
    return own_class(module).forward


def turn_on(module: nn.Module, fused: Fused) -> None:
    if not hasattr(module, "_sennit_base"):
        base: type = type(module)
        _change_class(module, _subclass(base, fused))
    vars(module)[_ON] = True


def turn_off(module: nn.Module) -> None:
    vars(module).pop(_ON, None)
    if base := vars(type(module)).get("_sennit_base"):
        _change_class(module, base)


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    bound = [name for name in _modules.SLOTS if _modules.is_own_forward(module, vars(module).get(name))]
    module.__class__ = kind
    vars(module).update(dict.fromkeys(bound, types.MethodType(kind.forward, module)))


@functools.cache
def _subclass(base: Any, fused: Fused) -> type[nn.Module]:
    """It has the names of `base`, by which device maps and wrapping policies find a layer."""

    @functools.wraps(base.forward, updated=())
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return fused(self, *args, **kwargs) if is_on(self) else base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        """Pickle could not find this class by its name."""
        if type(self) is not made:
            return base.__reduce_ex__(self, protocol)
        return _blank, (base, fused), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_sennit_base": base}
    made = type(base.__name__, (base,), names | members)
    return made


def _blank(base: type, fused: Fused) -> nn.Module:
    return object.__new__(_subclass(base, fused))
