"""Sennit's torch ops, and what their schemas say of a call's arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import native, torch_private

torch.ops.load_library(str(native.library_path("sennit_torch")))

Op = torch_private.Op

LIBRARY = torch.library.Library("sennit", "FRAGMENT")


def registered_ops() -> list[Op]:
    names = (each.partition("::") for each in torch_private.all_op_names())
    return [getattr(torch.ops.sennit, name).default for space, _, name in sorted(names) if space == "sennit"]


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Op:
    """An op that is written in Python. A `custom_op` would import the compiler in its first call."""
    op: Op = getattr(torch.ops.sennit, LIBRARY.define(schema)).default
    LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def name(op: Op) -> str:
    return str(op.name()).partition("::")[2]


def base_type(parameter: torch.Argument) -> str:
    """Whether it is optional or not."""
    return str(parameter.real_type).removeprefix("Optional[").removesuffix("]")


def title(op: Op) -> str:
    """As a message names it."""
    return f"Sennit's op {name(op).removeprefix('sennit').lstrip('_')}"


@functools.cache
def written(op: Op) -> list[int]:
    """The places of the arguments that the op fills."""
    return [index for index, parameter in enumerate(torch_private.schema(op).arguments) if parameter.is_write]


@functools.cache
def _tensor_places(op: Op) -> list[int]:
    return [
        index
        for index, parameter in enumerate(torch_private.schema(op).arguments)
        if "Tensor" in str(parameter.type)
    ]


def tensors_at(places: Iterable[int], arguments: Sequence[Any]) -> list[Tensor]:
    """Those in lists too."""
    found = []
    for place in places:
        given = (
            arguments[place] if place < len(arguments) else None
        )  # PyTorch leaves out last ones at their defaults
        if type(given) is list:
            found += [tensor for tensor in given if tensor is not None]
        elif given is not None:
            found.append(given)
    return found


def tensors(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
    return tensors_at(_tensor_places(op), arguments)


def filled(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
    return tensors_at(written(op), arguments)


def refusal(message: str) -> RuntimeError:
    """A wrong value, as the binding reports one. For kernels that are written in Python."""
    return RuntimeError(f"{message} (Sennit status {native.INVALID_VALUE})")


def refusal_of(op: Op, place: int, message: str) -> RuntimeError:
    return refusal(f"{torch_private.schema(op).arguments[place].name}: {message}")
