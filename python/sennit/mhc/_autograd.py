"""Autograd for the mHC ops. It saves their inputs and the new residual, and nothing else."""

import functools
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import autograd, calls

BACKWARD: calls.Op = torch.ops.sennit.sennit_mhc_backward.default

# The backward op's arguments, in its order. Its `op` is an index into _OPS.
_INPUTS = ("x", "residual", "post_mix", "comb_mix", "fn", "scale", "base", "norm_weight", "pre_mix")
_OUTPUTS = ("residual", "pre_mix", "post_mix", "comb_mix", "y")
_NUMBERS = ("rms_eps", "pre_eps", "post_scale", "sinkhorn_eps", "sinkhorn_iters", "norm_eps", "norm_scale")
_OPS = {
    "sennit_mhc_post_pre": _OUTPUTS,
    "sennit_mhc_pre": _OUTPUTS[1:],
    "sennit_mhc_expand_pre": _OUTPUTS,
    "sennit_mhc_post": ("residual",),
    "sennit_mhc_head": ("y",),
}
_UNUSED_NUMBER = 1  # legal for each

_NO_FP8_GRADIENT = (
    "A gradient reached y_fp8 or y_scale, and Sennit's cast to FP8 has no backward pass. "
    "Send the sublayer's gradient to y, and detach these two."
)


@functools.cache
def _parameters(op: calls.Op) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments]


class SennitMhc(autograd.Node):
    """The backward pass of each functional mHC op."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        *inputs, op, (results,) = values
        ctx.parameters, ctx.outputs = _parameters(op), _OPS[op._opname]
        ctx.index = list(_OPS).index(op._opname)
        arguments = dict(zip(ctx.parameters, inputs, strict=True))
        ctx.save_for_backward(*map(arguments.get, _INPUTS), results[0] if ctx.outputs == _OUTPUTS else None)
        ctx.numbers = [arguments.get(name, _UNUSED_NUMBER) for name in _NUMBERS]
        ctx.mix_shape = results[ctx.outputs.index("post_mix")].shape if "post_mix" in ctx.outputs else None
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = dict(zip(ctx.outputs, given, strict=False))
        only_fp8 = all(gradient is None for gradient in upstream.values())
        zero = autograd.missing_gradient(
            given[len(upstream) :], _NO_FP8_GRADIENT, ctx.mix_shape, torch.float32, even_if_zero=only_fp8
        )
        if zero is not None:  # the compiler would drop a check whose result is not used
            upstream["post_mix"] = zero if upstream["post_mix"] is None else upstream["post_mix"] + zero
        elif only_fp8:
            return (None,) * len(ctx.needs_input_grad)
        needed = dict(zip(ctx.parameters, ctx.needs_input_grad, strict=False))
        wanted = sum(1 << bit for bit, name in enumerate(_INPUTS) if needed.get(name))
        arguments = (*ctx.saved_tensors, *map(upstream.get, _OUTPUTS), *ctx.numbers, ctx.index, wanted)
        gradients = dict(zip(_INPUTS, calls.call(BACKWARD, arguments), strict=True))
        return *map(gradients.get, ctx.parameters), None, None


def autocast_x(x: Tensor, residual: Tensor) -> Tensor:
    """Under autocast a sublayer's output has a type of its own. The streams keep theirs."""
    tensors = isinstance(x, Tensor) and isinstance(residual, Tensor)
    if (
        not tensors
        or x.dtype == residual.dtype
        or not (x.is_floating_point() and residual.is_floating_point())
    ):
        return x
    kind = x.device.type
    return x.to(residual.dtype) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else x


def _gradients(arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    inputs = (arguments[name] if arguments["wanted"] >> bit & 1 else None for bit, name in enumerate(_INPUTS))
    return tuple(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)


calls.register_fake(BACKWARD, _gradients)
