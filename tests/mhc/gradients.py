"""Sennit's gradients for a case, and float64 autograd's."""

import functools

import torch

from . import reference
from .cases import PER_TOKEN, WEIGHTS, Result, bits

OUTPUTS = Result._fields[:5]
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.25e-3, torch.float32: 1e-4}


def inputs_of(case, op):
    return [name for name, value in case.arguments(op).items() if isinstance(value, torch.Tensor)]


def outputs_of(op):
    """`pre` returns its own input as the residual."""
    return {"post": ("residual",), "head": ("y",), "pre": OUTPUTS[1:]}.get(op, OUTPUTS)


def make_upstream(case, op, names=None, seed=1):
    """Those of the mixes are as large as a real model's, where each is a sum over H columns."""
    generator = torch.Generator(case.x.device).manual_seed(seed)
    like = Result(case.residual, case.post_mix, case.post_mix, case.comb_mix, case.x)._asdict()
    return {
        name: torch.empty_like(like[name]).normal_(
            0, case.x.shape[-1] ** 0.5 if "mix" in name else 1, generator=generator
        )
        for name in names or outputs_of(op)
    }


def _differentiate(run, case, op, upstream, wanted):
    wanted = wanted or inputs_of(case, op)
    case = case.map(lambda tensor: tensor.detach().requires_grad_(), wanted)
    result = run(case, op)
    outputs = [getattr(result, name) for name in upstream]
    given = [gradient.to(output.dtype) for gradient, output in zip(upstream.values(), outputs, strict=True)]
    leaves = [getattr(case, name) for name in wanted]
    return dict(zip(wanted, torch.autograd.grad(outputs, leaves, given, materialize_grads=True), strict=True))


def gradients(case, op, upstream, wanted=None, run=lambda case, op: case.run(op)):
    return _differentiate(run, case, op, upstream, wanted)


def run_on(device):
    """For `gradients`: the op runs on `device`, and all else where the case lies."""

    def run(case, op):
        return case.map(lambda tensor: tensor.to(device)).run(op).map(lambda tensor: tensor.to(case.x.device))

    return run


def _run_reference(case, op, returned):
    numbers = reference.Numbers(**case.numbers)
    if op in ("post_pre", "post"):
        rows = reference.post(case.x, case.residual, case.post_mix, case.comb_mix)
        if returned is not None:
            rows = rows + (returned - rows).detach()
    else:
        rows = case.x[:, None].expand_as(case.residual) if op == "expand_pre" else case.residual
    if op == "head":
        given = case.arguments(op)
        weights = reference.head_mix(rows, given["fn"], given["scale"], given["base"], numbers)
        return Result(y=reference.collapse(rows, weights, case.norm_weight, numbers))
    mixes = reference.mixes(rows, case.fn, case.scale, case.base, numbers)
    weights = mixes[0] if case.pre_mix is None else case.pre_mix
    return Result(rows, *mixes, reference.collapse(rows, weights, case.norm_weight, numbers))


def exact_gradients(case, op, upstream, returned=None):
    """With `returned`, steps 2 to 5 are differentiated at that rounded residual."""
    run = functools.partial(_run_reference, returned=returned)
    return _differentiate(run, case.map(torch.Tensor.double), op, upstream, None)


def assert_gradients_accurate(case, op, upstream, got, returned=None):
    """Gradients of the activations are also held to the bound token by token."""
    tolerance = TOLERANCES[case.x.dtype]
    exact = exact_gradients(case, op, upstream, returned)
    for name, ours in got.items():
        tensor = getattr(case, name)
        assert (ours.shape, ours.dtype) == (tensor.shape, tensor.dtype), name
        errors = ours.double() - exact[name]
        assert errors.norm() <= tolerance * exact[name].norm(), (
            f"{name}: {errors.norm() / exact[name].norm():.1e}"
        )
        if name in ("x", "residual") and tensor.shape[-1] >= 256:
            wrong = errors.flatten(1).norm(dim=1) > 3 * tolerance * exact[name].flatten(1).norm(dim=1)
            assert not wrong.any(), f"{name}: rows {wrong.nonzero().flatten().tolist()}"


def assert_same_gradients(got, expected, names=PER_TOKEN + WEIGHTS):
    for name in got.keys() & names:
        assert torch.equal(bits(got[name]), bits(expected[name])), name


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None
