"""What autograd sees of every op: its backward pass, or an error when a gradient reaches it.

This is the kernel that PyTorch generates for its own ops, so it also serves each level of `torch.func`.
`torch.library.register_autograd` serves neither that nor an op that fills a tensor, and drops tangents.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from sennit import _schema
from sennit._schema import Op

Node: Any = torch.autograd.function._SingleLevelFunction

BACKWARD_PASSES: dict[Op, Any] = {}
"""A `Node` whose forward takes the op's arguments, the op and its results, and returns those results."""


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def call(op: Op, arguments: Sequence[Any]) -> Any:
    """`op(*arguments)`. A call that asks for no derivative skips the kernel, which would double its time."""
    if torch.compiler.is_compiling() or in_forward_mode() or torch._C._are_functorch_transforms_active():
        return op(*arguments)
    if torch.is_inference_mode_enabled() and not _schema.written(op):  # there is no kernel to skip
        return op(*arguments)
    tensors = _schema.tensors(op, arguments)
    if torch.overrides.has_torch_function(tensors) or _needs_gradient(tensors):
        return op(*arguments)
    return _below_autograd(op, arguments)


def kernel(op: Op, keys: Any, *arguments: Any) -> Any:
    """For the Autograd key."""
    tensors = _schema.tensors(op, arguments)
    if in_forward_mode():
        _refuse_tangents(op, tensors)
    if not _needs_gradient(tensors):
        return _below_autograd(op, arguments, keys)
    if _schema.written(op):
        _check_fillable(op, arguments)
    results = _below_autograd(op, arguments, keys)
    with enable_single_level_autograd_function():
        if op in BACKWARD_PASSES:
            return BACKWARD_PASSES[op].apply(*arguments, op, [results])
        sources = [tensor for tensor in tensors if tensor.requires_grad]
        for tensor in _schema.filled(op, arguments):  # one at a time, or none could be a view
            _Filled.apply(tensor, *sources, op)
        return None if results is None else _Returned.apply(*sources, op, [results])


def version_kernel(op: Op, keys: Any, *arguments: Any) -> Any:
    """For the ADInplaceOrView key, which inference mode reaches without the other."""
    return _below_autograd(op, arguments, keys)


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _below_autograd(op: Op, arguments: Sequence[Any], keys: Any = None) -> Any:
    """Runs the op, and tells autograd which tensors have changed."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if keys is None:
            results = op(*arguments)
        else:
            results = op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *arguments)
    if filled := _schema.filled(op, arguments):
        torch._C._increment_version(filled)
    return results


def _refuse_tangents(op: Op, tensors: Sequence[Tensor]) -> None:
    if torch._C._is_fwd_grad_enabled() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            f"{_schema.title(op)} has no forward-mode derivative, which jvp, jacfwd and hessian need. "
            "Use reverse mode, or detach its inputs."
        )


def _check_fillable(op: Op, arguments: Sequence[Any]) -> None:
    if (
        torch._C._are_functorch_transforms_active()
    ):  # the caller may hold a tensor that this level cannot mark
        raise NotImplementedError(_no_backward(op))
    for index in _schema.written(op):
        for tensor in _schema.tensors_at((index,), arguments):
            base = tensor if tensor._base is None else tensor._base
            if base.requires_grad and base.is_leaf:
                raise _schema.refusal_of(
                    op, index, "expected a tensor to fill, got a leaf that requires grad"
                )


def _no_backward(op: Op) -> str:
    return (
        f"{_schema.title(op)} has no backward pass. Only the ops of sennit.mhc have one, if called without "
        "`out`, and it cannot be differentiated again. Use torch.no_grad(), or detach the inputs."
    )


class _Refusing(Node):  # type: ignore[misc]
    @staticmethod
    def remember(ctx: Any, sources: Sequence[Tensor], op: Op) -> None:
        ctx.set_materialize_grads(False)
        ctx.op = op
        ctx.sources = [(source.shape, source.dtype) for source in sources]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = [
            missing_gradient(upstream, _no_backward(ctx.op), *source) if needed else None
            for source, needed in zip(ctx.sources, ctx.needs_input_grad, strict=False)
        ]
        return *gradients, None, None


class _Returned(_Refusing):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        *sources, op, (results,) = values
        _Refusing.remember(ctx, sources, op)
        return results


class _Filled(_Refusing):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        *sources, op = values
        _Refusing.remember(ctx, sources, op)
        ctx.mark_dirty(sources[0])
        return sources[0]


def missing_gradient(
    upstream: Sequence[Tensor | None], reason: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor | None:
    """Raises if any gradient is there. While a backward pass is traced, returns one that raises when run."""
    given = [gradient for gradient in upstream if gradient is not None]
    if not given:
        return None
    if not (torch.compiler.is_compiling() or is_fake(given[0])):
        raise NotImplementedError(reason)
    gradient: Tensor = torch.ops.sennit._missing_gradient(given, reason, shape, dtype)
    return gradient


def _zero_or_error(
    upstream: Sequence[Tensor], reason: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A compiled backward pass gets zeros for each output that nothing used, and their gradient is zero."""
    reached = torch.stack([_is_nonzero(gradient).any() for gradient in upstream]).any()
    is_captured = reached.is_cuda and torch.cuda.is_current_stream_capturing()  # a replay cannot raise
    if not is_captured and reached:
        raise NotImplementedError(reason)
    return upstream[0].new_empty(shape, dtype=dtype).copy_(torch.where(reached, torch.nan, 0.0))


def _is_nonzero(gradient: Tensor) -> Tensor:
    if gradient.dtype == torch.float8_e8m0fnu:  # it has no zero, and its least value stands for one
        return gradient.view(torch.uint8) != 0
    return (gradient.float() if gradient.element_size() == 1 else gradient) != 0


_schema.define(
    "_missing_gradient(Tensor[] upstream, str reason, SymInt[] shape, ScalarType dtype) -> Tensor",
    _zero_or_error,
    lambda upstream, reason, shape, dtype: upstream[0].new_empty(shape, dtype=dtype),
)
