"""The functional mHC ops without PyTorch's dispatcher, for plain eager calls.

Each takes its op's arguments. It returns the op's results, or None if the call needs the op: for autograd, a
mode, a tensor subclass, a copy or an error. See bindings/torch/direct.h.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sennit._runtime import autograd, calls

Function = Callable[..., Any]

_COUNT = 5
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu)


def _parts_of_torch() -> tuple[object, ...]:
    """In the order of `Given`, in direct.cpp."""
    c: Any = torch._C
    guards = c._dynamo.guards  # it has the allocators that Inductor's code calls
    watchers = (
        c._len_torch_dispatch_stack,
        c._len_torch_function_stack,
        c._are_functorch_transforms_active,
        c._is_tracing,
        autograd.in_forward_mode,
        c._autograd._profiler_enabled,
    )
    samples = tuple(guards._empty_strided_cpu((1,), (1,), dtype) for dtype in (*_TYPES, *_FP8_TYPES))
    return (
        *(None, float, int, bool, RuntimeError),
        *(torch.Tensor, torch.nn.Parameter, torch.Tensor.__dlpack_c_exchange_api__),
        *(torch.is_grad_enabled, "requires_grad", torch.Tensor.is_neg, torch.Tensor.storage_offset, "dtype"),
        *(guards._empty_strided_cpu, guards._empty_strided_cuda, watchers, samples),
    )


def _load() -> Sequence[Function]:
    """Some of those parts are private. With a PyTorch that lacks one, every call takes the op."""
    try:
        parts = _parts_of_torch()
    except (AttributeError, TypeError):
        return [_decline] * _COUNT
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # Each function holds `parts`, which the binding borrows.
    functions = [new_function(method, parts, None) for method in torch.ops.sennit._direct_methods()]
    return functions[1:] if functions and functions[0](*parts) else [_decline] * _COUNT


def _decline(*_: object) -> None:
    return None


post_pre, pre, expand_pre, post, head = _load()


def call(
    direct: Function, op: calls.Op, arguments: Sequence[object], names: Mapping[str, str] | None = None
) -> Any:
    """`calls.call`, by way of `direct` where that serves."""
    results = None if is_dynamo_compiling() else direct(*arguments)
    return calls.call(op, arguments, names) if results is None else results
