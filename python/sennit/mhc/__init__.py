"""The boundary between two sublayers of a model with manifold-constrained hyper-connections (mHC).

T stands for any number of leading dimensions, H for the hidden size and n for the number of streams.
For each token, in fp32, with `round` to the type of `x`:

1. `R[j] = round(post_mix[j] x + sum_i comb_mix[i, j] residual[i])` is the new residual.
2. `m = (fn . flat(R)) / sqrt(mean(flat(R)^2) + rms_eps) * scale + base`.
3. The new `pre_mix` is `sigmoid(m[:n]) + pre_eps`, and the new `post_mix` `sigmoid(m[n:2n]) post_scale`.
4. The new `comb_mix` is `m[2n:]` after `sinkhorn_iters` rounds of Sinkhorn normalisation.
5. `y` is `sum_j w[j] R[j]`, then its RMS norm if there is a `norm_weight`. `w` is the new `pre_mix`.
6. With `quant`, `y` is also cast to e4m3 in groups along H.

The tensors' device picks the back end. Any strides are served, by a copy where need be. Wrong input
raises ValueError or TypeError with nothing written. Every op is differentiable. A gradient that reaches
`out` or the FP8 outputs raises NotImplementedError.
"""

from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sennit._runtime import calls, eager
from sennit.mhc import _autograd, _ops

__all__ = ["Boundary", "Quant", "expand_pre", "head", "post", "post_pre", "pre"]

Quant = Literal["1x128", "1x32"]


class Boundary(NamedTuple):
    """What a boundary returns. Given as `out`, its tensors are filled, and those that are None allocated."""

    residual: Tensor
    """[T, n, H]"""
    pre_mix: Tensor
    """[T, n] fp32"""
    post_mix: Tensor
    """[T, n] fp32"""
    comb_mix: Tensor
    """[T, n, n] fp32"""
    y: Tensor | None = None
    """[T, H], the next sublayer's input. None with `return_y=False`."""
    y_fp8: Tensor | None = None
    """[T, H] e4m3. None without `quant`."""
    y_scale: Tensor | None = None
    """[T, H/128] fp32 and column-major for "1x128"; [T, H/32] e8m0 for "1x32". None without `quant`."""


_OUT_NAMES = {
    "new_residual": "out.residual",
    "new_pre_mix": "out.pre_mix",
    "new_post_mix": "out.post_mix",
    "new_comb_mix": "out.comb_mix",
    "y": "out.y",
    "y_fp8": "out.y_fp8",
    "y_scale": "out.y_scale",
}


def post_pre(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None = None,
    *,
    pre_mix: Tensor | None = None,
    quant: Quant | None = None,
    return_y: bool = True,
    out: Boundary | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    post_scale: float = 2.0,
    sinkhorn_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    norm_scale: float = 1.0,
    batch_invariant: bool = True,
) -> Boundary:
    """Mixes a sublayer's output into the streams and prepares the next one's input: steps 1 to 6.

    Args:
        x: [T, H] in bf16, fp16 or fp32, the sublayer's output.
        residual: [T, n, H], as `x`.
        post_mix: [T, n] or [T, n, 1] fp32, from the last boundary.
        comb_mix: [T, n, n] fp32, from the last boundary. It is applied transposed.
        fn: [n (n + 2), n H] fp32.
        scale: [3] fp32, for the pre, post and comb mixes.
        base: [n (n + 2)] fp32.
        norm_weight: [H], as `x` or fp32. Without it `y` is not normalised.
        pre_mix: as `post_mix`. If given, it weighs the streams in step 5 (the shifted form).
        quant: "1x128" for Hopper's FP8 products, or "1x32" for Blackwell's.
        return_y: False leaves `y` out, and needs `quant`.
        out: the tensors to fill, none of which may overlap another argument.
        rms_eps: for the norm of step 2.
        pre_eps: added to the new `pre_mix`.
        post_scale: the largest value of the new `post_mix`.
        sinkhorn_eps: added after the softmax, and to each sum.
        sinkhorn_iters: the rounds of step 4.
        norm_eps: for the norm of step 5.
        norm_scale: multiplies `norm_weight`.
        batch_invariant: changes nothing. A token's results never depend on T or on its row.
    """
    if out is None and not is_dynamo_compiling():  # `eager.call` spelt out, since each layer waits for it
        results = eager.post_pre(
            x, residual, post_mix, comb_mix, fn, scale, base, norm_weight, pre_mix,
            rms_eps, pre_eps, post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale,
            _ops.quant_code(quant, return_y), return_y,
        )  # fmt: skip
        if results is not None:
            return tuple.__new__(Boundary, results)
    numbers = (rms_eps, pre_eps, post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale)
    x = _autograd.autocast_x(x, residual)
    inputs = (x, residual, post_mix, comb_mix, fn, scale, base, norm_weight, pre_mix, *numbers)
    return _post_pre(_ops.POST_PRE, _ops.POST_PRE_OUT, inputs, quant, return_y, out)


def _post_pre(
    op: calls.Op,
    out_op: calls.Op,
    inputs: tuple[Any, ...],
    quant: Quant | None,
    return_y: bool,
    out: Boundary | None,
) -> Boundary:
    """For `sennit.comm` too, whose ops take one more input."""
    cast = _ops.quant_code(quant, return_y)
    if out is None:
        return Boundary(*calls.call(op, (*inputs, cast, return_y)))
    out = _complete(out, _ops.sizes_of_residual(inputs[1]), cast, return_y)
    calls.call(out_op, (*inputs, *out, None, None), _OUT_NAMES)
    return out


def pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None = None,
    *,
    pre_mix: Tensor | None = None,
    quant: Quant | None = None,
    return_y: bool = True,
    out: Boundary | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    post_scale: float = 2.0,
    sinkhorn_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    norm_scale: float = 1.0,
    batch_invariant: bool = True,
) -> Boundary:
    """Steps 2 to 6 of `post_pre`. The result's `residual` is the input itself; that of `out` is not used."""
    numbers = (rms_eps, pre_eps, post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale)
    inputs = (residual, fn, scale, base, norm_weight, pre_mix, *numbers)
    cast = _ops.quant_code(quant, return_y)
    if out is None:
        return Boundary(residual, *eager.call(eager.pre, _ops.PRE, (*inputs, cast, return_y)))
    out = _complete(out, _ops.sizes_of_residual(residual), cast, return_y, residual)
    calls.call(_ops.PRE_OUT, (*inputs, *out[1:]), _OUT_NAMES)
    return out


def expand_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None = None,
    *,
    pre_mix: Tensor | None = None,
    quant: Quant | None = None,
    return_y: bool = True,
    out: Boundary | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    post_scale: float = 2.0,
    sinkhorn_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    norm_scale: float = 1.0,
    batch_invariant: bool = True,
) -> Boundary:
    """The first layer's boundary: copies `x` to the n streams that `fn` is for, then does as `pre`."""
    numbers = (rms_eps, pre_eps, post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale)
    inputs = (x, fn, scale, base, norm_weight, pre_mix, *numbers)
    cast = _ops.quant_code(quant, return_y)
    if out is None:
        arguments = (*inputs, cast, return_y)
        return Boundary(*eager.call(eager.expand_pre, _ops.EXPAND_PRE, arguments, {"new_residual": "x"}))
    out = _complete(out, _ops.sizes_of_expanded(x, fn), cast, return_y)
    calls.call(_ops.EXPAND_PRE_OUT, (*inputs, *out), _OUT_NAMES)
    return out


def post(
    x: Tensor, residual: Tensor, post_mix: Tensor, comb_mix: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Step 1 of `post_pre`. Returns the new residual."""
    x = _autograd.autocast_x(x, residual)
    inputs = (x, residual, post_mix, comb_mix)
    if out is None:
        new_residual: Tensor = eager.call(eager.post, _ops.POST, inputs)
        return new_residual
    calls.call(_ops.POST_OUT, (*inputs, out), {"new_residual": "out"})
    return out


def head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None = None,
    *,
    pre_mix: Tensor | None = None,
    out: Tensor | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    norm_scale: float = 1.0,
    batch_invariant: bool = True,
) -> Tensor:
    """Collapses the streams after the last layer, and returns `y`.

    It computes the pre mix alone, so `fn` is [n, n H], `scale` [1] and `base` [n].
    """
    inputs = (residual, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, norm_eps, norm_scale)
    if out is None:
        y: Tensor = eager.call(eager.head, _ops.HEAD, inputs)
        return y
    calls.call(_ops.HEAD_OUT, (*inputs, out), {"y": "out"})
    return out


def _complete(
    out: object, sizes: _ops.Sizes, quant: int, return_y: bool, residual: Tensor | None = None
) -> Boundary:
    """`out` with just the fields that the call returns."""
    if not isinstance(out, Boundary):
        raise TypeError(f"out: expected a Boundary, got {type(out).__name__}")
    given = out if residual is None else (residual, *out[1:])
    fields: list[Any] = []
    for field, tensor, wanted in zip(_ops.FIELDS, given, _ops.wanted_fields(quant, return_y), strict=True):
        if tensor is not None and not wanted:
            reason = "return_y is False" if field == "y" else "there is no quant"
            raise ValueError(f"out.{field}: expected None, because {reason}")
        fields.append(_ops.allocate(field, sizes, quant) if tensor is None and wanted else tensor)
    complete = Boundary(*fields)
    if quant != _ops.NO_QUANT:  # the op takes the cast from this type
        calls.expect_tensor("out.y_scale", complete.y_scale, _ops.SCALE_TYPES[quant])
    return complete
