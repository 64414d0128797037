"""`sennit tune`: time the candidates for each shape, and write the winners into a table."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sennit import pack
from sennit._runtime import native
from sennit.cli import _calls

if TYPE_CHECKING:
    from sennit.tune import Outcome

_TABLE = "tuned.csv"


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("tune", help="find the fastest kernel for each shape on this GPU")
    _calls.add_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help=f"the table to add to; default: {_TABLE} in the first folder of SENNIT_PATH, or in this one",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    requested = _calls.requested(args)
    if native.device_count(native.gpu_type()) == 0:
        raise RuntimeError("tuning needs a GPU, and this process sees none")
    table = _prepare_table(args.out)
    calls = _for_device(requested, args.device or 0)

    from rich.console import Console
    from rich.progress import track

    from sennit import tune

    written = rejected = 0
    try:
        for call in track(calls, "Tuning", console=Console(stderr=True), transient=True):
            outcome = tune.tune(call, table)
            print(_text(call, outcome), flush=True)
            written += outcome.kernel is not None
            rejected += len(outcome.rejected)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    finally:
        print(f"Wrote {written} of {len(calls)} rows to {table}")
    if written and not any(table.samefile(used["path"]) for used in pack.describe()["tables"]):
        print(f"To use them: export SENNIT_PATH={table.resolve()}")
    return 0 if written == len(calls) and not rejected else 1


def _prepare_table(given: Path | None) -> Path:
    """Makes the table if it is new, since SENNIT_PATH may name it, and fails now if it cannot be written."""
    first = Path(next(filter(None, os.environ.get("SENNIT_PATH", "").split(":")), "."))
    table = given or (first if first.suffix.lower() == ".csv" or first.is_file() else first / _TABLE)
    table.parent.mkdir(parents=True, exist_ok=True)
    table.open("a").close()
    pack.read_calls(table)
    return table


def _for_device(requested: list[pack.Call], device: int) -> list[pack.Call]:
    """Each shape once. All are checked before any is timed."""
    calls = {}
    other_sizes = set()
    for call in requested:
        report = pack.explain(pack.Call(call.op, call.shape, device))
        calls[_calls.text(call.op, report["shape"])] = pack.Call(call.op, report["shape"], device)
        if call.sm_count not in (None, report["sm_count"]):
            other_sizes.add(f"{call.sm_count} SMs, but the rows will be for this card's {report['sm_count']}")
    for sizes in sorted(other_sizes):
        print(f"Some shapes were seen on {sizes}.", file=sys.stderr)
    return list(calls.values())


def _text(call: pack.Call, outcome: Outcome) -> str:
    lines = [_calls.text(call.op, call.shape)]
    for kernel, time in sorted(outcome.microseconds.items(), key=lambda item: item[1]):
        note = "  (by rule)" if kernel == outcome.by_rule else ""
        lines.append(f"  {'*' if kernel == outcome.kernel else ' '} {time:9.2f} us  {kernel}{note}")
    lines += [f"    rejected      {kernel}: {fault}" for kernel, fault in outcome.rejected.items()]
    return "\n".join(lines)
