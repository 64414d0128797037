"""`sennit pack`: plan, build and audit kernel packs."""

import argparse
import collections
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sennit import pack
from sennit.cli import _calls

_TARGETS = {"metavar": "A,B", "help": "exact targets such as sm_90a or gfx942:xnack-, or `release`"}
_TABLE = {"action": "append", "metavar": "FILE", "help": "a tuned table, in place of those in use"}
_JSON = {"action": "store_true", "help": "print everything, as JSON"}
_ROWS_SHOWN = 200


def register(subparsers: Any) -> None:
    group = subparsers.add_parser("pack", help="plan, build and audit kernel packs")
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = commands.add_parser("plan", help="say what a build would compile, and from which rows")
    parser.add_argument("--targets", required=True, **_TARGETS)
    parser.add_argument("--table", **_TABLE)
    parser.add_argument("--json", **_JSON)
    parser.set_defaults(run=_plan)

    parser = commands.add_parser("build", help="build and audit a pack")
    parser.add_argument("--targets", required=True, **_TARGETS)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where the pack goes")
    parser.add_argument("--table", **_TABLE)
    parser.add_argument("--sources", metavar="DIR", help="default: the kernel sources that ship with Sennit")
    parser.add_argument("--cache", metavar="DIR", help="default: ~/.cache/sennit")
    parser.add_argument("--nvcc", metavar="FILE", help="default: from CUDA_HOME, PATH or pip")
    parser.add_argument("--clang", metavar="FILE", help="for AMD; default: from ROCM_PATH, PATH or pip")
    parser.add_argument("-j", "--jobs", type=int, default=0, metavar="N", help="compilers to run at once")
    parser.set_defaults(run=_build)

    parser = commands.add_parser("audit", help="check packs, cache folders or anyone's code objects")
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument("--targets", **_TARGETS)
    parser.add_argument("--json", **_JSON)
    parser.set_defaults(run=_audit)


def _plan(args: argparse.Namespace) -> int:
    report = pack.plan(args.targets, args.table)
    if args.json:
        print(json.dumps(report))
    else:
        print("\n\n".join("\n".join(_plan_lines(target)) for target in report["targets"]))
    for problem in report["problems"]:
        print(f"sennit: {problem}", file=sys.stderr)
    return 1 if report["problems"] else 0


def _plan_lines(target: pack.Report) -> Iterator[str]:
    rows = target["rows"]
    statuses = collections.Counter(row["status"] for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none"
    yield f"{target['target']}, of family {target['family']}: {_count(target['jobs'], 'job')}; rows: {tally}"
    for job in target["jobs"]:
        yield f"  compile {' '.join([job['source'], *job['defines']])}"
        for kernel in job["kernels"]:
            uses = [f"rows: {kernel['rows']}"] if kernel["rows"] else []
            uses += [] if kernel["rule"] is None else [f"by rule: {kernel['rule']}"]
            yield f"    {kernel['name']:28} {'; '.join(uses) or 'a candidate for tuning'}"
    for skip in target["skips"]:
        yield f"  skip {skip['name']}: it {skip['reason']}"
    for row in sorted(rows, key=lambda row: row["status"] != "skipped")[:_ROWS_SHOWN]:
        call = f"{row['target']} sm_count={row['sm_count']} {_calls.text(row['op'], row['shape'])}"
        reason = f" ({row['status']}: {row['reason']})" if row["reason"] else ""
        yield f"  {row['from']}: {call} -> {row['runs'] or 'no kernel'}{reason}"
    if len(rows) > _ROWS_SHOWN:
        yield f"  and {len(rows) - _ROWS_SHOWN} more rows; --json lists them"


def _build(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("sources", "cache", "nvcc", "clang", "jobs")}
    # A build may be killed at any point, and Python would sit on Ctrl-C while it waits for the cache.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        report = pack.build(args.targets, args.out, tables=args.table, show_progress=True, **options)
    finally:
        signal.signal(signal.SIGINT, handler)
    for target in report["targets"]:
        print(f"{target['target']}: {target['kernels']} kernels in {target['objects']} objects")
    print(f"Compiled {report['compiled']}, and the audit has no finding.")
    print(f"To use the pack: export SENNIT_PATH={args.out.resolve()}")
    return 0


def _audit(args: argparse.Namespace) -> int:
    report = pack.audit(args.paths, args.targets)
    if args.json:
        print(json.dumps(report))
    else:
        for found in report["objects"]:
            unread = any(entry["hollow"] is None for entry in found["entries"])
            note = ", whose instructions are too old to read" if unread else ""
            print(f"{found['path']}: {found['target']}, {_count(found['entries'], 'entry point')}{note}")
        for finding in report["findings"]:
            print(": ".join(filter(None, (finding["kind"].upper(), finding["path"], finding["message"]))))
        print(f"{_count(report['objects'], 'object')}, {_count(report['findings'], 'finding')}")
    return 1 if report["findings"] else 0


def _count(items: list[object], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"
