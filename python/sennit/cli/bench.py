"""`sennit bench`: Sennit, each peer that is installed, and the floor, in one run."""

import argparse
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sennit.bench.report import Report

# Each module, under sennit.bench, has `title(args)` and `rows(args, machine)`, or its own `run`. It may
# name its `PEERS`, and say by `reports()` that another process speaks for this one.
_SUITES = {
    "mhc": "mhc.suite",
    "mhc-cast": "mhc.cast",
    "mhc-sweep": "mhc.sweep",
    "mhc-host": "mhc.host",
    "mhc-backward": "mhc_backward.suite",
    "fp8": "fp8.suite",
    "linear": "linear.suite",
    "moe": "moe.suite",
    "train": "train.suite",
    "comm": "comm.suite",
    "partition": "partition.suite",
    "model": "model.suite",
    "engine": "engine.suite",
}
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "post_pre", "post_pre_sharded")
_REPORT_OPTIONS = ("quick", "steps", "step_timeout")
_MOE_CASES = ("mxfp4-experts", "mxfp4-width", "fp8-experts", "fp8-width", "route")
_PARTS = {
    "fp8": ("tensor", "row", "block", "quantize", "pair"),
    "train": ("layer", "wgrad", "cast", "host", "step"),
}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_HIDDEN_STEP = 64  # of the tuned boundary
_GROUP = 128  # of FP8, and of the peers' tiles
_OF_ANY_TUNED_SHAPE = ("mhc", "mhc-backward")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time Sennit, its peers and the floor")
    parser.add_argument("op", nargs="?", choices=_SUITES, default="mhc", help="default: %(default)s")
    parser.add_argument("--json", type=_output, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=_plot, metavar="FILE", help="draw them as .png, .svg or .pdf")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one here")
    parser.add_argument(
        "--peers",
        type=_peers,
        metavar="A,B",
        help="none, or some of the op's, which a wrong name lists; "
        "default: those that can run, and compile quickly",
    )
    parser.add_argument(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="time nothing: show and plot what --json wrote. --peers, --tokens and --hidden choose from it",
    )
    mhc = parser.add_argument_group(
        "mhc",
        "mhc-cast sets FP8 output against bf16. mhc-sweep looks for steps at every T up to --tokens. "
        "mhc-host times the host's part of a call.",
    )
    mhc.add_argument("--tokens", type=_sizes(1), metavar="T,T", help="default: from decoding to prefill")
    mhc.add_argument("--hidden", type=_sizes(_HIDDEN_STEP), metavar="H,H", help="default: 7168,5120,4096")
    mhc.add_argument("--dtype", choices=("bf16", "fp16"), default="bf16", help="default: %(default)s")
    mhc.add_argument("--mode", choices=("normal", "shifted"), default="normal", help="default: %(default)s")
    mhc.add_argument("--quant", choices=("1x128", "1x32"), help="cast y to FP8 too")
    mhc.add_argument(
        "--after-foreign",
        action="store_true",
        help="for mhc and linear: time each call after another library's kernel that writes x, less its time",
    )
    mhc.add_argument(
        "--cold",
        action="store_true",
        help="for mhc: --after-foreign, with a sweep of L2 first, which evicts the kernel's code",
    )
    fp8 = parser.add_argument_group("fp8", "--tokens gives M and --hidden K; eager is torch._scaled_mm.")
    fp8.add_argument("--outputs", type=_sizes(16), metavar="N,N", help="default: a model's projections")
    fp8.add_argument(
        "--part",
        nargs="+",
        choices=[part for parts in _PARTS.values() for part in parts],
        metavar="PART",
        help="; ".join(f"for {op}: {', '.join(parts)}" for op, parts in _PARTS.items()) + "; default: all",
    )
    fp8.add_argument(
        "--variants",
        nargs="+",
        choices=("portable", "vendor", "batch-invariant"),
        default=(),
        help="time these forms of Sennit's GEMM beside it",
    )
    linear = parser.add_argument_group("linear", "It takes fp8's sizes; eager is PyTorch's product in bf16.")
    linear.add_argument("--layout", choices=("fp32", "e8m0", "32x32", "batched"), help="default: all")
    linear.add_argument(
        "--no-precompile",
        dest="precompile",
        action="store_false",
        help="start no processes to compile the peers, as when their caches are full",
    )
    moe = parser.add_argument_group("moe", "It takes --tokens and --no-precompile; eager is PyTorch.")
    moe.add_argument(
        "--case",
        nargs="+",
        choices=_MOE_CASES,
        default=_MOE_CASES,
        help="the weights' format and what the ranks split, or the router; default: all",
    )
    train = parser.add_argument_group(
        "train", "It takes fp8's sizes, --part, --no-precompile and --layers; eager is PyTorch in bf16."
    )
    train.add_argument(
        "--no-graph",
        dest="graph",
        action="store_false",
        help="time a layer's passes with no CUDA graph, so that a slow host counts",
    )
    comm = parser.add_argument_group(
        "comm", "Run it under torchrun, or give --ranks. The boundaries take mhc's too."
    )
    comm.add_argument("--collective", choices=_COLLECTIVES, default="all_reduce", help="default: %(default)s")
    comm.add_argument("--bytes", type=_sizes(2), metavar="N,N", help="of each rank's input")
    comm.add_argument("--ranks", type=_sizes(1), metavar="N,N", help="in this process, on parts of one GPU")
    comm.add_argument("--table", type=_output, metavar="FILE", help="time each kernel, and record the best")
    _add_report_arguments(parser.add_argument_group("comm --report", "Under torchrun, with 2 to 8 ranks."))
    parser.add_argument_group("partition", "--tokens and --hidden size the transformer that is trained.")
    parser.add_argument_group("model", "transformers' DeepSeek-V4, patched; --tokens is a training step's.")
    _add_engine_arguments(parser.add_argument_group("engine", "Steps in vLLM; --tokens gives the batches."))
    parser.set_defaults(run=functools.partial(run, parser))


def _add_report_arguments(group: Any) -> None:
    group.add_argument(
        "--report", type=Path, metavar="FOLDER", help="test and time every call, and report here"
    )
    group.add_argument(
        "--quick", action="store_true", help="time fewer sizes and calls, and wait out fewer faults"
    )
    group.add_argument("--steps", nargs="+", metavar="STEP", help="only these, which a wrong name lists")
    group.add_argument(
        "--step-timeout",
        type=_count,
        default=180,
        metavar="SECONDS",
        help="after which a step has failed, and the next begins; default: %(default)s",
    )


def _add_engine_arguments(group: Any) -> None:
    group.add_argument("--model", choices=("v4", "v4.1", "glm-5"), default="v4", help="default: %(default)s")
    group.add_argument("--experts", choices=("mxfp4", "fp8"), help="default: mxfp4, or fp8 for glm-5")
    group.add_argument("--layers", type=_count, metavar="N", help="default: 43 for v4 in MXFP4, or else 24")
    group.add_argument(
        "--plugins",
        nargs="+",
        default=["all"],
        metavar="SETTING",
        help="values of SENNIT_PLUGINS, each of which gets an engine; default: all",
    )
    group.add_argument(
        "--moe-backend",
        nargs="+",
        default=["auto"],
        metavar="NAME",
        help="vLLM's back ends, each of which gets a stock engine; default: auto",
    )
    group.add_argument("--logs", type=Path, metavar="FOLDER", help="for the engines'; default: a new one")
    group.add_argument(
        "--timeout",
        type=_count,
        default=1200,
        metavar="SECONDS",
        help="for an engine to start, and again to be timed; default: %(default)s",
    )


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from sennit.bench import machine, report

    if args.report:
        return _run_report(parser, args)
    for name in _REPORT_OPTIONS:
        if getattr(args, name) != parser.get_default(name):
            parser.error(f"argument {_flag(name)}: it needs --report")
    if args.saved and args.op == "engine":
        from sennit.bench.engine.suite import show_saved

        return show_saved(args)
    if args.saved:
        saved = report.read_json(args.saved, args.peers, {"T": args.tokens, "H": args.hidden})
        status = _present(saved, args.plot)
        if args.op in ("linear", "moe", "train"):
            importlib.import_module(f"sennit.bench.{args.op}.summary").show(saved, report.console())
        return status
    suite = importlib.import_module(f"sennit.bench.{_SUITES[args.op]}")
    known = getattr(suite, "PEERS", ())
    if not set(args.peers or ()) <= set(known):
        others = f", or some of {', '.join(known)}" if known else ""
        parser.error(f"argument --peers: for {args.op}, expected none{others}, got {','.join(args.peers)!r}")
    if args.after_foreign and args.op not in ("mhc", "linear"):
        parser.error(f"argument --after-foreign: it is for mhc and linear, and not for {args.op}")
    if args.cold and args.op != "mhc":
        parser.error(f"argument --cold: it is for mhc, and not for {args.op}")
    if args.dtype != "bf16" and args.op not in _OF_ANY_TUNED_SHAPE:
        parser.error(f"argument --dtype: it is for mhc and mhc-backward, and not for {args.op}")
    if (args.quant or args.op not in _OF_ANY_TUNED_SHAPE) and any(h % _GROUP for h in args.hidden or ()):
        what = "--quant" if args.op in _OF_ANY_TUNED_SHAPE else args.op
        parser.error(f"argument --hidden: for {what}, expected multiples of {_GROUP}")
    for part in args.part or ():
        if args.op in _PARTS and part not in _PARTS[args.op]:
            parser.error(
                f"argument --part: for {args.op}, expected some of {', '.join(_PARTS[args.op])}, got {part!r}"
            )
    if hasattr(suite, "run"):
        return int(suite.run(args))
    results = report.Report(suite.title(args), machine.survey(machine.choose_device(args.device)))
    if hasattr(suite, "reports") and not suite.reports():
        results.rows += suite.rows(args, results.machine)
        return 0 if results.succeeded else 1
    try:
        for row in suite.rows(args, results.machine):
            results.rows.append(row)
            print(f"timed {report.shape_text(row.shape)}", file=sys.stderr)
            if args.json:  # after each shape, so that a run cut short keeps what it has measured
                report.write_json(results, args.json)
    except BaseException:
        if results.rows:
            report.show(results, report.console())
        raise
    return _present([results], args.plot)


def _run_report(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from sennit.bench.comm.selftest import protocol, steps, supervisor

    if args.op != "comm":
        parser.error(f"argument --report: it is for comm, and not for {args.op}")
    for name, value in vars(args).items():
        if name not in ("op", "device", "report", *_REPORT_OPTIONS) and value != parser.get_default(name):
            parser.error(f"argument --report: it chooses what to run and write, and takes no {_flag(name)}")
    for name in args.steps or ():
        if name not in steps.STEPS:
            parser.error(f"argument --steps: expected some of {', '.join(steps.STEPS)}, got {name!r}")
    names = [name for name in steps.STEPS if name in (args.steps or steps.STEPS)]
    return supervisor.run(args.report, names, protocol.Settings(args.device, args.quick, args.step_timeout))


def _flag(name: str) -> str:
    irregular = {"saved": "--from", "precompile": "--no-precompile", "graph": "--no-graph"}
    return irregular.get(name, f"--{name.replace('_', '-')}")


def _present(reports: Sequence["Report"], plot: Path | None) -> int:
    from sennit.bench import report

    for results in reports:
        report.show(results, report.console())
    if plot:
        from sennit.bench.plot import draw

        draw(reports, plot)
    return 0 if all(results.succeeded for results in reports) else 1


def _sizes(step: int) -> Callable[[str], list[int]]:
    def parse(text: str) -> list[int]:
        words = text.split(",")
        if not all(word.isdecimal() and int(word) > 0 and int(word) % step == 0 for word in words):
            kind = "integers" if step == 1 else f"multiples of {step}"
            raise argparse.ArgumentTypeError(f"expected positive {kind} between commas, got {text!r}")
        return [int(word) for word in words]

    return parse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _peers(text: str) -> list[str]:
    return [] if text == "none" else text.split(",")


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
