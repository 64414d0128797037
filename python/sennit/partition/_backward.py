"""`route_backward` and `tag`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn

from sennit._runtime import torch_private
from sennit._runtime.torch_private import never_compiled
from sennit.partition._handle import Handle
from sennit.partition._recording import Recording
from sennit.partition._report import Label
from sennit.partition._split import Partition, expect_partition
from sennit.partition._switching import Region

Function = TypeVar("Function", bound=Callable[..., Any])

_ENTRIES = ("forward", torch_private.COMPILED_CALL)
# A shallow copy would inherit calls that lead to the original and its weights. These make such copies:
# the first for `copy.copy`, and the second for `nn.DataParallel`.
_COPIERS = ("__getstate__", torch_private.REPLICATE)

_REASON = "sennit.partition routes a compiled module only as a whole: compile what is routed, not its caller"


def _breaks_the_graph(function: Function) -> Function:
    """A compiled caller runs `function` eagerly, or fails under fullgraph. Its callees may be compiled."""
    wrapped: Function = torch.compiler.disable(function, recursive=False, reason=_REASON)
    return wrapped


def route_backward(
    module: nn.Module, partition: Partition, *, name: str | None = None, retile: bool = True
) -> Handle:
    """Runs on `partition` the backward of all that `module.forward` records from now on.

    Forward stays on the caller's stream. Where routes are nested, the innermost wins. `name` is for reports.
    `retile` has GEMMs tile for the partition's SMs, which is faster and may round differently.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    expect_partition(partition)
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ValueError(f"module: a {type(module).__name__} is never called, so route its members instead")
    devices = {parameter.device for parameter in module.parameters()}
    # A GPU model may keep some parameters on the CPU.
    others = devices - {partition.device, *([torch.device("cpu")] if partition.device in devices else [])}
    if others:
        raise ValueError(f"partition: expected one of {others.pop()}, where the module is, got {partition}")
    if _has_route(module):
        raise ValueError(f"module: this {type(module).__name__} already has a route, so remove that first")

    route = _Route(partition, Label(name, module), retile)
    calls = {
        entry: _RoutedCall(route, getattr(module, entry), entry in vars(module))
        for entry in _ENTRIES
        if getattr(module, entry) is not None
    }
    # Not hooks: Dynamo does not notice those that come after it has compiled, and an interrupt skips them.
    vars(module).update(calls)
    vars(module).update({name: functools.partial(_copy_without_route, module, name) for name in _COPIERS})

    def undo() -> None:
        route.partition = None  # in case something has wrapped the call since
        if not _has_route(module):
            _strip(vars(module))

    return Handle(undo)


def _strip(attributes: dict[str, Any]) -> None:
    """Takes a route out of a module's attributes."""
    for name in _COPIERS:
        attributes.pop(name, None)
    for entry in _ENTRIES:
        if isinstance(call := attributes.get(entry), _RoutedCall):
            del attributes[entry]
            if call.replaces:
                attributes[entry] = call.__wrapped__


def _copy_without_route(module: nn.Module, copier: str) -> object:
    copied = getattr(type(module), copier)(module)
    if isinstance(copied, dict):
        copied = dict(copied)  # it may be the module's own
        _strip(copied)
    elif isinstance(copied, nn.Module):
        _strip(vars(copied))
    return copied


@_breaks_the_graph
def tag(partition: Partition, *, name: str = "tag", retile: bool = True) -> AbstractContextManager[None]:
    """Runs on `partition` the backward of all that autograd records inside the `with` block."""
    return _Tag(expect_partition(partition), Label(name), retile)


class _Route:
    def __init__(self, partition: Partition, label: Label, retile: bool) -> None:
        self.partition: Partition | None = partition
        self.label, self.retile = label, retile
        self.inside = False


class _RoutedCall:
    def __init__(self, route: _Route, inner: Callable[..., Any], replaces: bool) -> None:
        self.route = route
        self.__wrapped__ = inner
        self.replaces = replaces

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.route.inside:  # `module.compile()` has reached forward
            return self.__wrapped__(*args, **kwargs)
        return _call_recorded(self.route, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or saved module has no route."""
        return functools.partial, (self.__wrapped__,)


def _has_route(module: nn.Module) -> bool:
    return any(_routes_of(vars(module).get(entry)) for entry in _ENTRIES)


def _routes_of(call: object) -> bool:
    while call is not None and not (isinstance(call, _RoutedCall) and call.route.partition is not None):
        call = getattr(call, "__wrapped__", None)
    return call is not None


@_breaks_the_graph
def _call_recorded(route: _Route, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if route.partition is None or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    recording = _open(route.partition, route.label, route.retile)
    was_inside, route.inside = route.inside, True
    try:
        result = function(*args, **kwargs)
    finally:
        route.inside = was_inside
        recording.close()
    _finish(recording, result)
    return result


@never_compiled
def _open(partition: Partition, label: Label, retile: bool) -> Recording:
    recording = Recording(Region(expect_partition(partition), label, retile))
    recording.open()
    return recording


@never_compiled
def _finish(recording: Recording, result: object) -> None:
    recording.finish([result] if isinstance(result, torch.Tensor) else torch_private.tree_leaves(result))


class _Tag:
    def __init__(self, partition: Partition, label: Label, retile: bool) -> None:
        self.partition, self.label, self.retile = partition, label, retile
        self.entered: list[tuple[Recording, int]] = []

    @_breaks_the_graph
    def __enter__(self) -> None:
        self.entered.append((_open(self.partition, self.label, self.retile), torch_private.compilations()))

    @_breaks_the_graph
    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        recording, compilations = self.entered.pop()
        recording.close()
        if error is None:
            recording.finish()
            # Compiling records nodes of its own, and drops them.
            if recording.missed and compilations == torch_private.compilations():
                raise RuntimeError(
                    "tag: cannot find all that was recorded, since the block ends with TorchScript or a C++ "
                    "extension. Pass that result through an op, such as `y.view_as(y)`, or use route_backward"
                )
