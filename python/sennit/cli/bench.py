"""`sennit bench`: Sennit, each peer that is installed, and the floor, in one run."""

import argparse
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Each is a module of sennit.bench with `title(args)` and `rows(args, machine)`, or its own `run`.
_OPS = ("mhc", "mhc-backward", "fp8", "comm", "partition", "model")
_PEERS = ("three-launch", "deep-gemm", "eager")
_OWN_PEERS = {"mhc-backward": ("transformer-engine", "liger", "compile", "eager")}
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "post_pre")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_HIDDEN_STEP = 128  # the peers' tiles and FP8 groups


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time Sennit, its peers and the floor")
    parser.add_argument("op", nargs="?", choices=_OPS, default=_OPS[0], help="default: %(default)s")
    parser.add_argument("--json", type=_output, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=_plot, metavar="FILE", help="draw them as .png, .svg or .pdf")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one here")
    parser.add_argument(
        "--peers",
        type=_peers,
        metavar="A,B",
        help=f"none, or of {', '.join(_PEERS)}; "
        f"for mhc-backward, of {', '.join(_OWN_PEERS['mhc-backward'])}; "
        "default: all that can run, but for liger and compile",
    )
    mhc = parser.add_argument_group("mhc")
    mhc.add_argument("--tokens", type=_sizes(1), metavar="T,T", help="default: from decoding to prefill")
    mhc.add_argument("--hidden", type=_sizes(_HIDDEN_STEP), metavar="H,H", help="default: 7168,4096")
    mhc.add_argument("--mode", choices=("normal", "shifted"), default="normal", help="default: %(default)s")
    mhc.add_argument("--quant", choices=("1x128", "1x32"), help="cast y to FP8 too")
    fp8 = parser.add_argument_group("fp8", "--tokens gives M and --hidden K; eager is torch._scaled_mm.")
    fp8.add_argument("--outputs", type=_sizes(16), metavar="N,N", help="default: a model's projections")
    fp8.add_argument("--part", nargs="+", choices=("tensor", "row", "block", "quantize", "pair"))
    fp8.add_argument(
        "--variants",
        nargs="+",
        choices=("portable", "batch-invariant"),
        default=(),
        help="time these forms of Sennit's product beside it",
    )
    comm = parser.add_argument_group(
        "comm", "Run it under torchrun, or give --ranks. post_pre takes mhc's too."
    )
    comm.add_argument("--collective", choices=_COLLECTIVES, default="all_reduce", help="default: %(default)s")
    comm.add_argument("--bytes", type=_sizes(2), metavar="N,N", help="of each rank's input")
    comm.add_argument("--ranks", type=_sizes(1), metavar="N,N", help="in this process, on parts of one GPU")
    comm.add_argument("--table", type=_output, metavar="FILE", help="time each kernel, and record the best")
    parser.add_argument_group("partition", "--tokens and --hidden size the transformer that is trained.")
    parser.add_argument_group("model", "transformers' DeepSeek-V4, patched; --tokens is a training step's.")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from rich.console import Console

    from sennit.bench import machine, report

    known = _OWN_PEERS.get(args.op, _PEERS)
    if not set(args.peers or ()) <= set(known):
        raise ValueError(f"--peers: expected none, or for {args.op} some of {', '.join(known)}")
    suite = importlib.import_module(f"sennit.bench.{args.op.replace('-', '_')}")
    if hasattr(suite, "run"):
        return int(suite.run(args))
    results = report.Report(suite.title(args), machine.survey(machine.choose_device(args.device)))
    if args.op == "comm" and os.environ.get("RANK", "0") != "0":  # the first rank reports for all
        results.rows += suite.rows(args, results.machine)
        return 0 if results.succeeded else 1
    try:
        for row in suite.rows(args, results.machine):
            results.rows.append(row)
            print(f"timed {report.shape_text(row.shape)}", file=sys.stderr)
            if args.json:  # after each shape, so that a run cut short keeps what it has measured
                report.write_json(results, args.json)
    finally:
        if results.rows:
            width = None if sys.stdout.isatty() else 160
            report.show(results, Console(width=width, markup=False, highlight=False))
    if args.plot:
        report.write_plot(results, args.plot)
    return 0 if results.succeeded else 1


def _sizes(step: int) -> Callable[[str], list[int]]:
    def parse(text: str) -> list[int]:
        words = text.split(",")
        if not all(word.isdecimal() and int(word) > 0 and int(word) % step == 0 for word in words):
            kind = "integers" if step == 1 else f"multiples of {step}"
            raise argparse.ArgumentTypeError(f"expected positive {kind} between commas, got {text!r}")
        return [int(word) for word in words]

    return parse


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    known = dict.fromkeys(itertools.chain(_PEERS, *_OWN_PEERS.values()))
    if not set(names) <= set(known):
        raise argparse.ArgumentTypeError(f"expected none, or some of {', '.join(known)}, got {text!r}")
    return names


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    return path


def _plot(text: str) -> Path:
    if Path(text).suffix not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"expected a name ending in {', '.join(_PLOT_SUFFIXES)}, got {text!r}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs Matplotlib: run `pip install matplotlib`")
    return _output(text)
