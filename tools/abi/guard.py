#!/usr/bin/env python3
"""Holds Sennit's C headers and op schemas to tools/abi/record.txt, where only additions pass.

It reads the headers of this checkout, and the libraries and ops of the installed package.
"""

import argparse
import importlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import c_interface
from c_interface import Entries

ROOT = Path(__file__).resolve().parents[2]
RECORD = ROOT / "tools" / "abi" / "record.txt"
_HEADING = "# Sennit's ABI on 64-bit Linux. `guard.py record` adds lines; a released one never changes.\n"


def installed() -> Path:
    return Path(importlib.import_module("sennit._runtime.native").PREFIX)


def ops() -> Entries:
    """The schemas of the torch ops. Those whose names start with an underscore are private."""
    import torch

    importlib.import_module("sennit._runtime.calls")
    return {
        f"op {schema.name}{'.' if schema.overload_name else ''}{schema.overload_name}": str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("sennit::") and not schema.name.startswith("sennit::_")
    }


def today() -> Entries:
    return c_interface.read(ROOT / "include", installed() / "include") | ops()


def exported(library: Path) -> set[str]:
    command = ["nm", "--dynamic", "--defined-only", "--format=posix", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {line.split()[0] for line in listing.splitlines()}


def export_findings(entries: Entries, symbols: set[str]) -> list[str]:
    declared = {key.split()[1] for key in entries if key.startswith(("function ", "variable "))}
    return [f"{name}: declared, but no library exports it" for name in sorted(declared - symbols)] + [
        f"{name}: exported, but no header declares it" for name in sorted(symbols - declared)
    ]


def _first_number(description: str) -> int:
    """A struct's size, or a field's offset."""
    return int(description.split(",")[0].split()[1])


def _may_grow(struct: str, recorded: Entries) -> bool:
    return recorded.get(f"field {struct}.struct_size", "").startswith("offset 0,")


def _has_only_grown(struct: str, recorded: Entries, now: Entries) -> bool:
    was, new = recorded[f"struct {struct}"], now[f"struct {struct}"]
    same_alignment = was.split(",")[1] == new.split(",")[1]
    return _may_grow(struct, recorded) and same_alignment and _first_number(new) > _first_number(was)


def _has_only_gained_options(was: str, now: str) -> bool:
    """Whether a schema has more arguments at its end, each with a default."""
    head, arrow, results = was.rpartition(") -> ")
    return re.fullmatch(rf"{re.escape(head)}(, [^,=]+=[^,]+)+{re.escape(arrow + results)}", now) is not None


def _holds(key: str, recorded: Entries, now: Entries) -> bool:
    kind, name = key.split(" ", 1)
    if now[key] == recorded[key]:
        return True
    if kind == "op":
        return _has_only_gained_options(recorded[key], now[key])
    return kind == "struct" and _has_only_grown(name, recorded, now)


def breaks(recorded: Entries, now: Entries) -> Iterator[str]:
    """Each difference that would harm a caller compiled against `recorded`."""
    for key, was in recorded.items():
        if key not in now:
            yield f"{key}: removed"
        elif not _holds(key, recorded, now):
            yield f"{key}: changed\n  was {was}\n  now {now[key]}"
    for key, description in now.items():
        struct = key.removeprefix("field ").partition(".")[0]
        if key in recorded or not key.startswith("field ") or f"struct {struct}" not in recorded:
            continue
        size = _first_number(recorded[f"struct {struct}"])
        if not _may_grow(struct, recorded):
            yield f"{key}: added to a struct that does not start with struct_size"
        elif _first_number(description) < size:
            # Padding counts: an older caller's struct_size covers it, and it holds whatever it held.
            yield f"{key}: added within the {size} bytes that older callers pass"


def load(record: Path) -> Entries:
    lines = record.read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if not line.startswith("#"))


def save(record: Path, entries: Entries) -> None:
    def place(key: str) -> tuple[str, str, int]:
        """A struct's fields follow it, in their own order."""
        kind, name = key.split(" ", 1)
        if kind == "field":
            return "struct", name.partition(".")[0], _first_number(entries[key])
        return kind, name, -1

    record.write_text(_HEADING + "".join(f"{key}: {entries[key]}\n" for key in sorted(entries, key=place)))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "command", choices=("check", "record"), help="`record` also writes the additions down"
    )
    parser.add_argument("--record", type=Path, default=RECORD, metavar="FILE", help="another record")
    args = parser.parse_args(argv)
    if args.command == "check" and not args.record.is_file():
        parser.error(f"{args.record} does not exist")

    recorded = load(args.record) if args.record.is_file() else {}
    now = today()
    symbols = set().union(*map(exported, (installed() / "lib").glob("libsennit*.so")))
    findings = [*breaks(recorded, now), *export_findings(now, symbols)]
    if findings:
        print(*findings, "docs/abi.md says how to make a change as an addition.", sep="\n", file=sys.stderr)
        return 1
    added = sorted(now.keys() - recorded.keys())
    if args.command == "record":
        save(args.record, now)
        print(f"{len(recorded)} entries hold, and {len(added)} were added.")
    else:
        print(f"{len(recorded)} entries hold.", *(f"not yet recorded: {key}" for key in added), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
