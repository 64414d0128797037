"""The mHC ops as the tuner runs them. The CPU back end judges their numbers."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sennit import mhc, pack
from sennit.bench import timer
from sennit.tune import Workload, refuse_lone_kernel

# A row serves half to twice its own tokens, so these serve every count up to 32768.
SHAPES = {
    "dtype": ["bf16"],
    "streams": [4],
    "hidden": [4096, 7168],
    "tokens": [1, 4, 16, 64, 256, 1024, 4096, 16384],
}

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_WEIGHTS = ("fn", "scale", "base", "norm_weight")
_ARGUMENTS = {
    "post_pre": ("x", "residual", "post_mix", "comb_mix", *_WEIGHTS),
    "pre": ("residual", *_WEIGHTS),
    "expand_pre": ("x", *_WEIGHTS),
    "post": ("x", "residual", "post_mix", "comb_mix"),
    "head": ("residual", *_WEIGHTS),
}
_CHECKED_TOKENS = 64

Inputs = dict[str, Tensor]


def prepare(op: str, shape: pack.Shape, device: torch.device) -> Workload:
    name = op.removeprefix("mhc.")
    if name not in _ARGUMENTS:
        refuse_lone_kernel(op)
    generator = torch.Generator(device).manual_seed(0)
    inputs = _inputs(name, shape, generator)
    count = timer.copies_needed(sum(tensor.nbytes for tensor in inputs.values()), device)
    copies = [inputs, *({key: tensor.clone() for key, tensor in inputs.items()} for _ in range(count - 1))]

    tokens = int(shape["tokens"])
    rows = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS), dtype=torch.float64).round().long()
    sample = {key: (tensor if key in _WEIGHTS else tensor[rows]).cpu() for key, tensor in inputs.items()}
    expected = _outputs(name, getattr(mhc, name)(**sample))
    rounding = torch.finfo(_DTYPES[str(shape["dtype"])]).eps

    def run() -> list[Tensor]:
        # Fresh memory often holds the last kernel's answer, which would pass one that writes nothing.
        blank = {
            key: torch.full((tokens, *tensor.shape[1:]), torch.nan, dtype=tensor.dtype, device=device)
            for key, tensor in expected.items()
        }
        out = blank["out"] if "out" in blank else mhc.Boundary(**{**_unused_residual(name, inputs), **blank})
        getattr(mhc, name)(**inputs, out=out)
        return list(blank.values())

    def fault(outputs: Sequence[Tensor]) -> str | None:
        for (key, right), got in zip(expected.items(), outputs, strict=True):
            if not bool(got.sum(dtype=torch.float32).isfinite()):
                return f"{key} is not finite, or not all written"
            want = right.double().flatten(1)
            error = float(((got[rows].cpu().flatten(1) - want).norm(dim=1) / want.norm(dim=1)).max())
            # Two back ends may round an activation differently, and the mixes follow a little.
            allowed = max(1e-4, rounding / 8 if key.endswith("mix") else 3 * rounding)
            if error > allowed:
                return f"{key} is off by {error:.1e} in some token, past {allowed:.1e}"
        return None

    return Workload([functools.partial(getattr(mhc, name), **copy) for copy in copies], run, fault, True)


def _inputs(name: str, shape: pack.Shape, generator: torch.Generator) -> Inputs:
    tokens, streams, hidden = (int(shape[key]) for key in ("tokens", "streams", "hidden"))
    dtype = _DTYPES[str(shape["dtype"])]
    mixes = streams if name == "head" else streams * (streams + 2)

    def normal(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(size, dtype=dtype, device=generator.device, generator=generator)

    inputs = {
        "x": normal(tokens, hidden, dtype=dtype),
        "residual": normal(tokens, streams, hidden, dtype=dtype),
        "post_mix": 2 * normal(tokens, streams).sigmoid(),
        "comb_mix": normal(tokens, streams, streams).softmax(-1),
        "fn": 0.02 * normal(mixes, streams * hidden),
        "scale": 0.2 + 0.02 * normal(1 if name == "head" else 3),
        "base": normal(mixes),
        "norm_weight": (1 + 0.1 * normal(hidden)).to(dtype),
    }
    return {key: inputs[key] for key in _ARGUMENTS[name]}


def _unused_residual(name: str, inputs: Inputs) -> Inputs:
    return {"residual": inputs["residual"]} if name == "pre" else {}


def _outputs(name: str, result: Tensor | mhc.Boundary) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"out": result}
    fields = {key: tensor for key, tensor in result._asdict().items() if tensor is not None}
    return {key: tensor for key, tensor in fields.items() if (name, key) != ("pre", "residual")}
