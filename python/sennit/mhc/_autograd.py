"""Autograd for the mHC ops. It saves their inputs and the new residual, and nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import autograd
from sennit._runtime.schemas import Op
from sennit.mhc._ops import BACKWARD, EXPAND_PRE, HEAD, POST, POST_PRE, PRE

# By the torch op, each with the backward op's `op`.
_FORWARD = {each.op: (index, each) for index, each in enumerate((POST_PRE, PRE, EXPAND_PRE, POST, HEAD))}
# The backward op takes these inputs, the new residual and these outputs' gradients.
_INPUTS = BACKWARD.parameters[: len(BACKWARD.results)]
_OUTPUTS = [name.removeprefix("grad_") for name in BACKWARD.parameters if name.startswith("grad_")]

_NO_FP8_GRADIENT = (
    "A gradient reached y_fp8 or y_scale, and Sennit's cast to FP8 has no backward pass. "
    "Send the sublayer's gradient to y, and detach these two."
)


class SennitMhc(autograd.Node):
    """The backward pass of each functional mHC op."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        *inputs, op, (results,) = values
        _remember(ctx, op, dict(zip(_FORWARD[op][1].parameters, inputs, strict=False)), results)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = upstream_of(ctx, given)
        return gradients(ctx, ctx.saved_tensors, upstream)


def remember_post_pre(ctx: Any, arguments: Mapping[str, Any], results: Any) -> None:
    """For the node of an op that holds a `post_pre`. It saves x first."""
    _remember(ctx, POST_PRE.op, arguments, results)


def _remember(ctx: Any, op: Op, arguments: Mapping[str, Any], results: Any) -> None:
    ctx.index, declared = _FORWARD[op]
    ctx.parameters = list(arguments)
    ctx.outputs = [name for name in declared.results if name in _OUTPUTS]
    ctx.save_for_backward(*map(arguments.get, _INPUTS), results[0] if ctx.outputs == _OUTPUTS else None)
    ctx.options = tuple(map(arguments.get, BACKWARD.defaults, BACKWARD.defaults.values()))
    has_mixes = "new_post_mix" in ctx.outputs
    ctx.mix_shape = results[ctx.outputs.index("new_post_mix")].shape if has_mixes else None
    ctx.set_materialize_grads(False)


def upstream_of(ctx: Any, given: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    """The outputs' gradients by name, once those of the FP8 outputs have been refused."""
    upstream = dict(zip(ctx.outputs, given, strict=False))
    only_fp8 = all(gradient is None for gradient in upstream.values())
    zero = autograd.missing_gradient(
        given[len(upstream) :], _NO_FP8_GRADIENT, ctx.mix_shape, torch.float32, even_if_zero=only_fp8
    )
    if zero is not None:  # the compiler would drop a check whose result is not used
        of_mix = upstream["new_post_mix"]
        upstream["new_post_mix"] = zero if of_mix is None else of_mix + zero
    return upstream


def gradients(
    ctx: Any, saved: Sequence[Tensor | None], upstream: Mapping[str, Tensor | None]
) -> tuple[Tensor | None, ...]:
    """One for each of the node's arguments."""
    if all(gradient is None for gradient in upstream.values()):
        return (None,) * (len(ctx.parameters) + 2)
    needed = dict(zip(ctx.parameters, ctx.needs_input_grad, strict=False))
    wanted = sum(1 << bit for bit, name in enumerate(_INPUTS) if needed.get(name))
    values = (*saved, *map(upstream.get, _OUTPUTS), ctx.index, wanted)
    found = dict(zip(_INPUTS, BACKWARD.dispatch(values, ctx.options), strict=True))
    return *map(found.get, ctx.parameters), None, None


def is_autocast(x: Tensor, residual: Tensor) -> bool:
    """Under autocast a sublayer's output has a type of its own. The streams keep theirs."""
    return (
        isinstance(x, Tensor)
        and isinstance(residual, Tensor)
        and x.dtype != residual.dtype
        and x.is_floating_point()
        and residual.is_floating_point()
        and x.device.type in ("cpu", "cuda")
        and torch.is_autocast_enabled(x.device.type)
    )


def autocast_x(x: Tensor, residual: Tensor) -> Tensor:
    return x.to(residual.dtype) if is_autocast(x, residual) else x


def check_update(name: str, out: object, inputs: tuple[Any, ...]) -> None:
    """`inputs` start with x and the residual, which a backward pass would need as it was."""
    if out is not inputs[1] or not torch.is_grad_enabled():
        return
    if any(isinstance(each, Tensor) and each.requires_grad for each in inputs):
        raise ValueError(
            f"{name}: cannot update residual in place while autograd records the call. "
            "Use torch.no_grad(), or detach the inputs."
        )


autograd.BACKWARD_PASSES.update(dict.fromkeys(_FORWARD, SennitMhc))
