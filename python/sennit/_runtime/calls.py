"""What the Python side of every op shares: the library, the call and its errors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import autograd, dispatch, native, schemas, torch_private
from sennit._runtime.schemas import Op as Op

for _op in schemas.registered_ops():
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


def expect_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype is not None and dtype not in allowed:
        raise TypeError(f"{name}: expected {' or '.join(map(str, allowed))}, got {dtype!r}")


def expect_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, got {type(value).__name__}")


def expect_pair(name: str, value: object, expected: str) -> tuple[Tensor, Tensor]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name}: expected {expected}, got {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"{name}: expected {expected}, got {len(value)} entries")
    return expect_tensor(f"{name}[0]", value[0]), expect_tensor(f"{name}[1]", value[1])


def values_and_scale(x: object) -> tuple[object, Tensor | None]:
    """Of a layer's input, which may come cast."""
    return expect_pair("x", x, "a tensor or a pair (q, scale)") if isinstance(x, (tuple, list)) else (x, None)


def call(op: Op, arguments: Sequence[object], names: Mapping[str, str] | None = None) -> Any:
    """Calls `op`. `names` gives the caller's spelling of arguments, where it is not the schema's."""
    try:
        return autograd.call(op, arguments)
    except RuntimeError as error:
        explained = as_raised(error, names) or _wrong_argument(op, arguments, names or {})
        if explained is None:
            raise
    raise explained


def as_raised(error: Exception, names: Mapping[str, str] | None) -> Exception | None:
    """What a failure in the binding should be in Python. None for any other error."""
    if not (match := _STATUS.match(str(error))):
        return None
    message = re.sub(r"\w+", lambda word: (names or {}).get(word[0], word[0]), match[1])
    status = int(match[2])
    return (
        torch.OutOfMemoryError(message) if status == native.OUT_OF_MEMORY else native.error(status, message)
    )


def _wrong_argument(op: Op, arguments: Sequence[object], names: Mapping[str, str]) -> Exception | None:
    """Arguments are examined only after a failure, so a good call pays nothing."""
    for parameter, value in zip(torch_private.schema(op).arguments, arguments, strict=False):
        name = names.get(parameter.name, parameter.name)
        kind = str(parameter.real_type)
        if (value is None and kind.startswith("Optional")) or "List" in kind or "ScalarType" in kind:
            continue
        expected, types = _PYTHON_TYPES[schemas.base_type(parameter)]
        if not isinstance(value, types):
            return TypeError(f"{name}: expected {expected}, got {type(value).__name__}")
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            return TypeError(f"{name}: expected a dense tensor, got a sparse or nested one")
        if isinstance(value, int) and value.bit_length() > 63:
            return ValueError(f"{name}: expected a smaller number, got {value}")
    return None


def scale_format_code(scale_format: object) -> int:
    """As a layer's op takes it. None, which is 0 there, is left to the caller: it is the common case."""
    if scale_format == "ue8m0":
        return 2
    if scale_format == "f32":
        return 1
    raise ValueError(f"scale_format: expected 'f32', 'ue8m0' or None, got {scale_format!r}")
