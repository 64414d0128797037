"""Compares two builds' machine code, kernel by kernel, to show that a change of the sources changed none.

Each side is a cubin or hsaco, or a pack's folder. It exits with 1 unless every kernel is the same on both.
"""

import argparse
import json
import struct
import sys
from pathlib import Path
from typing import NamedTuple

EM_CUDA = 190
SHT_SYMTAB = 2
GLOBAL_FUNCTION = 0x12


class Section(NamedTuple):
    type: int
    address: int
    offset: int
    size: int
    link: int


def kernels_of_object(path: Path) -> dict[str, bytes]:
    elf = path.read_bytes()
    if not elf.startswith(b"\x7fELF\x02\x01"):
        raise ValueError(f"{path}: expected a cubin or hsaco")
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    sections = [Section(*struct.unpack_from("<4xI8xQQQI", elf, table + 64 * i)) for i in range(count)]
    symbols = next(section for section in sections if section.type == SHT_SYMTAB)
    kernels = {}
    for name, info, index, address, size in struct.iter_unpack(
        "<IBxHQQ", elf[symbols.offset : symbols.offset + symbols.size]
    ):
        if info != GLOBAL_FUNCTION or index == 0:
            continue
        text = sections[index]
        if machine == EM_CUDA:  # a kernel has a section to itself, with the functions that it calls
            address, size = text.address, text.size
        start = text.offset + address - text.address
        name += sections[symbols.link].offset
        kernels[elf[name : elf.index(0, name)].decode()] = elf[start : start + size]
    return kernels


def kernels_of(path: Path) -> dict[str, bytes]:
    if not path.is_dir():
        return kernels_of_object(path)
    return {
        f"{target['target']} {name}": code
        for target in json.loads((path / "manifest.json").read_text())["targets"]
        for entry in target["objects"]
        for name, code in kernels_of_object(path / entry["file"]).items()
    }


def difference(before: bytes | None, after: bytes | None) -> str:
    if before is None or after is None:
        return "added" if before is None else "removed"
    return f"differs ({len(before)} -> {len(after)} bytes)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    arguments = parser.parse_args()
    try:
        before, after = kernels_of(arguments.before), kernels_of(arguments.after)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    names = sorted(before.keys() | after.keys())
    changed = [name for name in names if before.get(name) != after.get(name)]
    for name in changed:
        print(f"{name}: {difference(before.get(name), after.get(name))}")
    print(f"{len(names) - len(changed)} of {len(names)} kernels are the same")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
