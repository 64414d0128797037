"""What a folder of C headers promises: pycparser reads the declarations, and the compiler lays them out."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pycparser import c_ast, c_generator, c_parser

# From "KIND NAME" to everything about it that a compiled caller relies on.
Entries = dict[str, str]

_spell = c_generator.CGenerator().visit


def run_compiler(*arguments: object, source: str) -> str:
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=c99", *map(str, arguments), "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"the headers do not compile as C99:\n{done.stderr}")
    return done.stdout


def _walk(node: c_ast.Node) -> Iterator[c_ast.Node]:
    yield node
    for child in node:
        yield from _walk(child)


def _with_what_they_use(ours: list[c_ast.Node], others: list[c_ast.Node]) -> list[c_ast.Node]:
    """Adds the foreign structs, such as DLTensor, that our declarations reach."""
    structs = {
        node.name: node
        for node in others
        if isinstance(node, c_ast.Typedef) and isinstance(node.type.type, c_ast.Struct)
    }
    reached = list(ours)
    for declaration in reached:  # which grows
        for node in _walk(declaration):
            if isinstance(node, c_ast.IdentifierType) and node.names[0] in structs:
                reached.append(structs.pop(node.names[0]))
    return reached


class _Probe:
    """A program that prints entries, so that every number in them is the compiler's own."""

    def __init__(self) -> None:
        self.statements: list[str] = []

    def add(self, key: str, text: str, *numbers: str) -> None:
        """Each {} in `text` stands for one of `numbers`, which are C expressions."""
        form = f"{key}: {text}".replace("%", "%%").replace('"', '\\"').replace("{}", "%lld")
        values = "".join(f", (long long)({number})" for number in numbers)
        self.statements.append(f'printf("{form}\\n"{values});')

    def add_layout(self, name: str, c_type: str, fields: Sequence[c_ast.Decl]) -> None:
        self.add(f"struct {name}", "size {}, alignment {}", f"sizeof({c_type})", f"__alignof__({c_type})")
        for field in fields:
            if field.name is None or field.bitsize is not None:
                raise RuntimeError(f"{name}: a nameless member or a bit-field has no portable layout")
            place = (f"offsetof({c_type}, {field.name})", f"sizeof((({c_type}*)0)->{field.name})")
            spelling = " ".join(_spell(field).split())
            self.add(f"field {name}.{field.name}", f"offset {{}}, size {{}}, {spelling}", *place)

    def add_declaration(self, node: c_ast.Node) -> None:
        for inner in _walk(node):
            if isinstance(inner, c_ast.Enumerator):
                self.add(f"constant {inner.name}", "{}", inner.name)
        is_typedef = isinstance(node, c_ast.Typedef)
        defined = node.type.type if is_typedef else node.type
        if isinstance(defined, c_ast.Struct | c_ast.Union) and defined.decls is not None:
            if is_typedef:
                self.add_layout(node.name, node.name, defined.decls)
            else:
                self.add_layout(
                    defined.name, f"{type(defined).__name__.lower()} {defined.name}", defined.decls
                )
        elif is_typedef and isinstance(defined, c_ast.Enum):
            self.add(f"type {node.name}", "enum of size {}", f"sizeof({node.name})")
        elif is_typedef:
            self.add(f"type {node.name}", _spell(node))
        elif node.name is not None:
            kind = "function" if isinstance(node.type, c_ast.FuncDecl) else "variable"
            self.add(f"{kind} {node.name}", _spell(node))

    def run(self, includes: str, flags: Sequence[str]) -> Entries:
        body = "\n".join(self.statements)
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "probe")
            run_compiler(
                *flags, "-o", program, source=f"{includes}#include <stdio.h>\nint main(void) {{{body}}}"
            )
            output = subprocess.run([program], capture_output=True, text=True, check=True).stdout
        return dict(line.split(": ", 1) for line in output.splitlines())


def _macros(includes: str, flags: Sequence[str]) -> Entries:
    entries = {}
    for line in run_compiler(*flags, "-E", "-dM", source=includes).splitlines():
        name, _, value = line.removeprefix("#define ").partition(" ")
        # Include guards have no value, and the version is meant to change.
        if name.startswith("SENNIT_") and value and not name.startswith("SENNIT_VERSION_"):
            entries[f"macro {name}"] = value
    return entries


def read(include: Path, dependencies: Path) -> Entries:
    """The entries of every C header under `include`/sennit. `dependencies` holds dlpack/."""
    headers = sorted((include / "sennit").rglob("*.h"))
    includes = "".join(f"#include <{header.relative_to(include)}>\n" for header in headers)
    flags = (f"-I{include}", f"-I{dependencies}")
    # Freestanding, the standard headers are the compiler's own, which use no extension but attributes.
    text = run_compiler(*flags, "-E", "-ffreestanding", "-D__attribute__(x)=", source=includes)
    ours, others = [], []
    for node in c_parser.CParser().parse(text).ext:
        if isinstance(node, c_ast.Decl | c_ast.Typedef):
            is_ours = (
                Path(node.coord.file).parent.name == "sennit"
            )  # the build writes some into `dependencies`
            (ours if is_ours else others).append(node)
    probe = _Probe()
    for node in _with_what_they_use(ours, others):
        probe.add_declaration(node)
    return probe.run(includes, flags) | _macros(includes, flags)
