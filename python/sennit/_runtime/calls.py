"""What the Python side of every op shares: the library, the call and its errors."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import autograd, dispatch, native, schemas
from sennit._runtime.schemas import Op as Op
from sennit._runtime.schemas import refusal as refusal

for _op in schemas.registered_ops():
    if _op._schema.arguments:
        dispatch.register(_op)

# How the binding passes a status through the dispatcher, which keeps only an exception's text.
_STATUS = re.compile(r"(.*) \(Sennit status (\d+)\)", re.DOTALL)

_PYTHON_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "Tensor": ("a tensor", (Tensor,)),
    "float": ("a number", (float, int)),
    "int": ("an integer", (int,)),
    "bool": ("True or False", (bool,)),
}


def native_device(device: torch.device | str | int | None) -> native.Device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return native.Device(native.CPU, 0)
    if device.type != "cuda":
        raise ValueError(f"device: expected the CPU or a CUDA device, got {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    return native.Device(native.gpu_type(), index)


def expect_tensor(name: str, value: object, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if dtype is not None and value.dtype != dtype:
        raise TypeError(f"{name}: expected {dtype}, got {value.dtype}")
    return value


def call(op: Op, arguments: Sequence[object], names: Mapping[str, str] | None = None) -> Any:
    """Calls `op`. `names` gives the caller's spelling of arguments, where it is not the schema's."""
    try:
        return autograd.call(op, arguments)
    except RuntimeError as error:
        explained = _explain(error, op, arguments, names or {})
        if explained is None:
            raise
    raise explained


def _explain(
    error: Exception, op: Op, arguments: Sequence[object], names: Mapping[str, str]
) -> Exception | None:
    """The error that the caller should see. Arguments are examined only here, so a good call pays nothing."""
    if match := _STATUS.match(str(error)):
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), match[1])
        status = int(match[2])
        if status == native.OUT_OF_MEMORY:
            return torch.OutOfMemoryError(message)
        return native.error(status, message)
    for parameter, value in zip(op._schema.arguments, arguments, strict=True):
        name = names.get(parameter.name, parameter.name)
        kind = str(parameter.real_type)
        if (value is None and kind.startswith("Optional")) or "List" in kind or "ScalarType" in kind:
            continue
        expected, types = _PYTHON_TYPES[kind.removeprefix("Optional[").removesuffix("]")]
        if not isinstance(value, types):
            return TypeError(f"{name}: expected {expected}, got {type(value).__name__}")
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            return TypeError(f"{name}: expected a dense tensor, got a sparse or nested one")
        if isinstance(value, int) and value.bit_length() > 63:
            return ValueError(f"{name}: expected a smaller number, got {value}")
    return None


def register_fake(op: Op, results: Callable[[dict[str, Any]], object]) -> None:
    """Makes `results`, which takes the arguments by name, the op's kernel for tracing and for "meta"."""
    parameters = [parameter.name for parameter in op._schema.arguments]

    def fake(*values: object) -> object:
        arguments = dict(zip(parameters, values, strict=True))
        # One meta tensor among real ones sends the whole call here.
        devices = {name: value.device for name, value in arguments.items() if isinstance(value, Tensor)}
        first = next(iter(devices))
        for name, device in devices.items():
            if device != devices[first]:
                raise refusal(f"{name}: expected it on {devices[first]}, where {first} is, got {device}")
        return results(arguments)

    torch.library.register_fake(op, fake)
