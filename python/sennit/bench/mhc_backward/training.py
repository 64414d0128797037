"""The training benchmark's problem: the gradients that reach a boundary, and those that should leave it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc.problem import Inputs, Problem
from sennit.mhc import Boundary

NAMES = Inputs._fields[:9]
_WEIGHTS = ("fn", "scale", "base", "norm_weight")
_EXACT_TOKENS = 1024  # in float64 at a time

Gradients = dict[str, Tensor]


class Step(NamedTuple):
    inputs: Inputs
    upstream: Sequence[Tensor | None]
    """Of a Boundary's first five. A model uses the new pre_mix only in the shifted form."""


def make_steps(problem: Problem, device: torch.device) -> list[Step]:
    generator = torch.Generator(device).manual_seed(1)

    def like(tensor: Tensor | None, deviation: float = 1.0) -> Tensor | None:
        return None if tensor is None else torch.empty_like(tensor).normal_(0, deviation, generator=generator)

    def step(inputs: Inputs) -> Step:
        # A mix's gradient is a sum over the columns.
        mixes = [like(mix, problem.hidden**0.5) for mix in (inputs.pre_mix, inputs.post_mix, inputs.comb_mix)]
        return Step(inputs, (like(inputs.residual), *mixes, like(inputs.x)))

    return [step(inputs) for inputs in problem.copies(device)]


def through(forward: Callable[[Inputs], Boundary]) -> Callable[[Step], Gradients]:
    """A forward and a backward pass."""

    def both_passes(step: Step) -> Gradients:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {
                name: tensor.detach().requires_grad_() for name, tensor in _tensors(step.inputs).items()
            }
            outputs = zip(forward(step.inputs._replace(**leaves)), step.upstream, strict=False)
            used: list[Any] = [pair for pair in outputs if pair[1] is not None]
            found = torch.autograd.grad(
                [pair[0] for pair in used], [*leaves.values()], [pair[1] for pair in used]
            )
        return dict(zip(leaves, found, strict=True))

    return both_passes


def exact_gradients(step: Step) -> Gradients:
    """By float64 autograd, at the rounded residual: the sums for `scale` can cancel to its rounding."""
    both_passes = through(functools.partial(mhc_problem.exact, dtype=step.inputs.x.dtype))
    parts: list[Gradients] = []
    for start in range(0, len(step.inputs.x), _EXACT_TOKENS):
        rows = slice(start, start + _EXACT_TOKENS)
        inputs = {
            name: (t if name in _WEIGHTS else t[rows]).double() for name, t in _tensors(step.inputs).items()
        }
        upstream = [None if gradient is None else gradient[rows].double() for gradient in step.upstream]
        found = both_passes(Step(step.inputs._replace(**inputs), upstream))
        parts.append({name: gradient.float() for name, gradient in found.items()})
    pieces = {name: [part[name] for part in parts] for name in parts[0]}
    return {name: torch.stack(p).sum(0) if name in _WEIGHTS else torch.cat(p) for name, p in pieces.items()}


def errors(exact: Gradients, gradients: Gradients) -> dict[str, float]:
    """Relative L2."""
    return {name: float((gradients[name] - exact[name]).norm() / exact[name].norm()) for name in exact}


def _tensors(inputs: Inputs) -> dict[str, Any]:
    return {name: value for name, value in inputs._asdict().items() if isinstance(value, Tensor)}
