"""`sennit bench mhc-host`: how long a call of `post_pre` keeps the host, from Python and from C."""

import argparse
import ctypes
import dataclasses
import functools
import json
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from sennit import mhc
from sennit._runtime import calls, native
from sennit.bench import machine, timer
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc.problem import STREAMS, Inputs, Problem

_TOKENS = (1, 64)
_HIDDEN = (7168,)
_ARGS_WORDS = 29  # sennit_mhc_args, as first released
_BFLOAT16 = 4 | 16 << 8 | 1 << 16  # DLDataType


def run(args: argparse.Namespace) -> int:
    if args.plot:
        raise ValueError("--plot: expected none, because mhc-host has nothing to draw")
    device = machine.choose_device(args.device)
    problems = [
        Problem(tokens, hidden, args.mode == "shifted", args.quant)
        for hidden in args.hidden or _HIDDEN
        for tokens in args.tokens or _TOKENS
    ]
    first = _first_call(problems[0].copies(device)[0])
    here = machine.survey(device)
    print(f"mHC post_pre, by the host's clock\n{here}")
    print(f"The process's first call takes {first:.1f} ms, to its end. Then, in microseconds a call:")
    rows = []
    for problem in problems:
        inputs = problem.copies(device)[0]
        times = {name: timer.measure_host(make(inputs), device) for name, make in _CALLERS.items()}
        print(
            f"T={problem.tokens} H={problem.hidden}:",
            ", ".join(f"{name} {us:.1f}" for name, us in times.items()),
        )
        rows.append({"shape": {"T": problem.tokens, "H": problem.hidden}, "microseconds": times})
    if args.json:
        data = {"machine": dataclasses.asdict(here), "first_call_milliseconds": first, "rows": rows}
        args.json.write_text(json.dumps(data, indent=2) + "\n")
    return 0


def _first_call(inputs: Inputs) -> float:
    """It finds the pack, checks and loads the kernel, and runs it. The inputs have made the GPU's context."""
    timer.synchronize(inputs.x.device)
    start = time.perf_counter()
    mhc_problem.fused(inputs)
    timer.synchronize(inputs.x.device)
    return 1e3 * (time.perf_counter() - start)


def _from_python(inputs: Inputs) -> timer.Call:
    """The call allocates its outputs, and the time includes freeing them."""
    return functools.partial(mhc.post_pre, *inputs[:8], pre_mix=inputs.pre_mix, quant=inputs.quant)


def _with_autograd(inputs: Inputs) -> timer.Call:
    return _from_python(inputs._replace(fn=inputs.fn.detach().requires_grad_()))


def _from_c(inputs: Inputs) -> timer.Call:
    """Through ctypes, whose own cost is counted too."""
    library, device = native.library(), inputs.x.device
    size, sizes = ctypes.c_size_t(), map(ctypes.c_int64, (len(inputs.x), STREAMS, inputs.x.shape[1]))
    native.check(
        library.sennit_mhc_workspace_size(calls.native_device(device), _BFLOAT16, *sizes, ctypes.byref(size))
    )
    workspace = torch.empty(size.value, dtype=torch.uint8, device=device)
    tensors: list[Tensor | None] = [*inputs[:9], *mhc_problem.fused(inputs)]
    capsules = [None if tensor is None else to_dlpack(tensor) for tensor in tensors]
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else None
    fields = (8 * _ARGS_WORDS, stream, workspace.data_ptr(), size.value)
    args = (ctypes.c_void_p * _ARGS_WORDS)(
        *fields, *(capsule and pointer(capsule, b"dltensor") for capsule in capsules)
    )
    call = functools.partial(library.sennit_mhc_post_pre, args)
    vars(call)["memory"] = (workspace, capsules)
    native.check(call())
    return call


_CALLERS: dict[str, Callable[[Inputs], timer.Call]] = {
    "C": _from_c,
    "Python": _from_python,
    "Python with autograd": _with_autograd,
    "torch.neg": lambda inputs: inputs.x.neg,  # one launch and one output: a yardstick for this host
}
