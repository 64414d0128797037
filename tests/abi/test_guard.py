"""Today's interface against the record, and the guard against changes planted in the first headers."""

import importlib
import shutil

import pytest

pytest.importorskip("pycparser", reason="the ABI guard needs pycparser, from the `test` dependency group")
c_interface = importlib.import_module("c_interface")
guard = importlib.import_module("guard")

FIRST_HEADERS = guard.ROOT / "tools/abi/0.1/include"
LAST_FIELD = "} sennit_mhc_args;"
POST = "sennit_mhc_post(const sennit_mhc_args* args);"


def read(include):
    return c_interface.read(include, guard.installed() / "include")


@pytest.fixture(scope="module")
def first():
    return read(FIRST_HEADERS)


@pytest.fixture(scope="module")
def today():
    return guard.today()


@pytest.fixture
def plant(tmp_path):
    """Edits a copy of the first headers, and reads it."""
    include = shutil.copytree(FIRST_HEADERS, tmp_path / "include")

    def edit(header, old, new):
        path = include / "sennit" / header
        text = path.read_text() if path.exists() else ""
        assert old in text
        path.write_text(text.replace(old, new, 1))
        return read(include)

    return edit


def test_the_record_holds_and_the_libraries_export_what_the_headers_declare(capsys):
    assert guard.main(["check"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(
    "include", sorted(guard.ROOT.glob("tools/abi/*/include")), ids=lambda path: path.parent.name
)
def test_each_release_holds_even_if_the_record_was_edited(include, today):
    assert list(guard.breaks(read(include), today)) == []


BREAKS = {
    "parameter type": ("mhc.h", "int64_t tokens", "int32_t tokens", "function sennit_mhc_workspace_size"),
    "parameter added": ("mhc.h", POST, POST.replace(");", ", int flags);"), "function sennit_mhc_post"),
    "parameters of one type swapped": (
        "mhc.h",
        "int64_t streams, int64_t hidden",
        "int64_t hidden, int64_t streams",
        "function sennit_mhc_workspace_size",
    ),
    "return type": ("base.h", "const char* sennit_version", "int sennit_version", "function sennit_version"),
    "function removed": ("mhc.h", "sennit_mhc_head(", "sennit_mhc_last(", "function sennit_mhc_head"),
    "shim's optional made plain": (
        "aoti.h",
        "const AtenTensorHandle* norm_weight",
        "AtenTensorHandle norm_weight",
        "function aoti_torch_cuda_sennit_mhc_expand_pre",
    ),
    "field inserted": (
        "mhc.h",
        "  size_t workspace_bytes;",
        "  size_t workspace_bytes, more;",
        "field sennit_mhc_args.x",
    ),
    "field's pointee": (
        "mhc.h",
        "const float* rms_eps",
        "const double* rms_eps",
        "field sennit_mhc_args.rms_eps",
    ),
    "field in padding": (
        "base.h",
        "int32_t threads;",
        "int32_t threads, spin;",
        "field sennit_cpu_stream.spin",
    ),
    "array resized": ("base.h", "name[128]", "name[256]", "field sennit_device_info.name"),
    "callback changed": (
        "base.h",
        "int32_t count, void",
        "int64_t count, void",
        "field sennit_cpu_stream.parallel_for",
    ),
    "struct packed": (
        "base.h",
        "typedef struct sennit_cpu_stream",
        "#pragma pack(1)\ntypedef struct sennit_cpu_stream",
        "struct sennit_cpu_stream",
    ),
    "typedef widened": ("base.h", "int32_t sennit_status", "int64_t sennit_status", "type sennit_status"),
    "enumerator renumbered": (
        "base.h",
        "SENNIT_TIMEOUT = 5",
        "SENNIT_TIMEOUT = 9",
        "constant SENNIT_TIMEOUT",
    ),
    "limit changed": ("mhc.h", "MAX_STREAMS 8", "MAX_STREAMS 4", "macro SENNIT_MHC_MAX_STREAMS"),
}


@pytest.mark.parametrize(("header", "old", "new", "culprit"), BREAKS.values(), ids=BREAKS)
def test_a_planted_break_is_found(first, plant, header, old, new, culprit):
    assert culprit in [finding.partition(":")[0] for finding in guard.breaks(first, plant(header, old, new))]


ADDITIONS = {
    "function": ("mhc.h", POST, f"{POST}\nint sennit_more(void);", "function sennit_more"),
    "last field": ("mhc.h", LAST_FIELD, f"const float* more;\n{LAST_FIELD}", "field sennit_mhc_args.more"),
    "enumerator": ("base.h", "SENNIT_OK = 0,", "SENNIT_MORE = 99, SENNIT_OK = 0,", "constant SENNIT_MORE"),
    "header": ("more.h", "", "struct sennit_more { char a; long b; };\n", "field sennit_more.b"),
}


@pytest.mark.parametrize(("header", "old", "new", "entry"), ADDITIONS.values(), ids=ADDITIONS)
def test_an_addition_passes_and_is_seen(first, plant, header, old, new, entry):
    now = plant(header, old, new)
    assert list(guard.breaks(first, now)) == []
    assert entry in now.keys() - first.keys()


def test_a_struct_without_a_size_cannot_grow(plant):
    before = plant("more.h", "", "typedef struct { int a; } sennit_pair;\n")
    findings = list(guard.breaks(before, plant("more.h", "int a;", "int a, b;")))
    assert "field sennit_pair.b: added to a struct that does not start with struct_size" in findings


@pytest.mark.parametrize(
    ("arguments", "passes"),
    [
        ("Tensor x, int n, float eps=0.5", True),
        ("Tensor x, int n, float eps=0.5, Tensor? more=None", True),
        ("Tensor x, int n, float eps", False),
        ("Tensor x, float eps=0.5, int n", False),
        ("Tensor x, int n=1", False),
    ],
)
def test_a_schema_gains_only_last_arguments_with_defaults(arguments, passes):
    was, now = ({"op sennit::f": f"sennit::f({each}) -> Tensor"} for each in ("Tensor x, int n", arguments))
    assert (list(guard.breaks(was, now)) == []) == passes


def test_dlpacks_layout_is_held_too(first):
    assert first["field DLTensor.strides"].startswith("offset 32, size 8")


def test_a_missing_or_stray_symbol_is_found(first):
    symbols = {key.split()[1] for key in first if key.startswith("function ")}
    assert guard.export_findings(first, symbols ^ {"sennit_mhc_pre", "helper"}) == [
        "sennit_mhc_pre: declared, but no library exports it",
        "helper: exported, but no header declares it",
    ]


def test_record_writes_additions_down(today, tmp_path):
    record = tmp_path / "record.txt"
    guard.save(record, {key: value for key, value in today.items() if "sennit_mhc_head" not in key})
    assert guard.main(["record", "--record", str(record)]) == 0
    assert guard.load(record) == today


@pytest.mark.parametrize("command", ["check", "record"])
def test_a_changed_or_removed_schema_is_refused(today, tmp_path, capsys, command):
    op = "op sennit::sennit_mhc_pre"
    recorded = today | {
        op: today[op].replace("Tensor? pre_mix, ", ""),
        "op sennit::gone": "sennit::gone() -> ()",
    }
    record = tmp_path / "record.txt"
    guard.save(record, recorded)
    assert guard.main([command, "--record", str(record)]) == 1
    errors = capsys.readouterr().err
    assert f"{op}: changed" in errors
    assert "op sennit::gone: removed" in errors
    assert guard.load(record) == recorded
