"""`sennit demo`: the fused boundary at a real model's shape, on the best device here."""

import argparse
from typing import Any

_HIDDEN = 7168  # DeepSeek-V4's
_GPU_TOKENS = 4096
_CPU_TOKENS = 256


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("demo", help="run the fused mHC boundary; print its error and time")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one here")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from sennit.bench import machine, report
    from sennit.bench.mhc import problem as mhc_problem
    from sennit.bench.mhc import suite

    here = machine.survey(machine.choose_device(args.device))
    problem = mhc_problem.Problem(_CPU_TOKENS if here.device == "cpu" else _GPU_TOKENS, _HIDDEN)
    print(f"sennit.mhc.post_pre: T={problem.tokens}, H={problem.hidden}, {mhc_problem.STREAMS} streams, bf16")
    print(f"  device  {here}", flush=True)
    row = suite.measure(problem, here)
    result = row.results[report.SENNIT]
    if result.microseconds is None:
        raise RuntimeError(result.failure)
    errors, floors = result.errors, result.microseconds / row.floor_microseconds
    print(
        f"  kernel  {result.config or 'the CPU back end'}\n"
        f"  error   residual {errors['residual']:.1e} and y {errors['y']:.1e} (relative L2), "
        f"mixes {errors['mixes']:.1e} (absolute), against float64\n"
        f"  time    {result.microseconds:.1f} us\n"
        f"  floor   {row.floor_microseconds:.1f} us to move {problem.bytes_moved / 1e6:.0f} MB at "
        f"{here.floor_bandwidth / 1e9:.0f} GB/s; the call takes {floors:.2f}x that"
    )
    return 0
