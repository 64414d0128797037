"""The installed package: what its libraries link and export, and its use from C."""

import re
import shutil
import subprocess
import sys

import pytest

import sennit
from sennit._runtime.native import PREFIX, library_path


def output_of(program, *arguments, **options):
    if shutil.which(program) is None:
        pytest.skip(f"needs {program}")
    return subprocess.check_output([program, *map(str, arguments)], text=True, **options)


def symbols(name, which):
    return {line.split()[-1] for line in output_of("nm", "-D", which, library_path(name)).splitlines()}


def needed(name):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "-d", library_path(name)))


def test_the_library_exports_exactly_what_its_headers_declare():
    paths = (PREFIX / "include/sennit").glob("*.h")
    headers = "".join(path.read_text() for path in paths if path.name != "aoti.h")  # the binding's
    assert symbols("sennit", "--defined-only") == set(re.findall(r"^SENNIT_API[^(]*\b(\w+)\(", headers, re.M))


def test_the_library_links_only_the_system():
    system = ("libc.", "libm.", "libdl.", "libpthread.", "libstdc++.", "libgcc_s.", "ld-linux")
    assert [name for name in needed("sennit") if not name.startswith(system)] == []


def test_the_binding_needs_neither_cuda_nor_python():
    assert not [name for name in needed("sennit_torch") if re.search("cuda|python", name)]
    assert not [name for name in symbols("sennit_torch", "--undefined-only") if re.match("_?Py", name)]


def test_the_binding_uses_only_the_stable_abi():
    imported = symbols("sennit_torch", "--undefined-only")
    assert "torch_library_impl" in imported
    assert not [name for name in imported if re.match(r"_Z[A-Z]*(2at|3c10|5torch)", name)]


def test_torch_abi_audit_finds_the_binding_stable_from_2_11():
    report = output_of("torch-abi-audit", "--check", "torch", library_path("sennit_torch"))
    assert re.search(r"Min torch: +2\.11\.", report)


def test_a_moved_package_runs(tmp_path):
    shutil.copytree(PREFIX, tmp_path / "sennit")
    program = "import sennit.mhc; print(open('/proc/self/maps').read())"
    loaded = set(re.findall(r"\S*libsennit\S*", output_of(sys.executable, "-c", program, cwd=tmp_path)))
    assert loaded == {str(tmp_path / "sennit/lib" / name) for name in ("libsennit.so", "libsennit_torch.so")}


def test_the_package_is_typed():
    assert (PREFIX / "py.typed").is_file()


def test_a_c99_program_builds_against_the_cmake_package(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.20)
        project(client C)
        find_package(Sennit {sennit.__version__} REQUIRED)
        add_executable(client client.c)
        target_compile_options(client PRIVATE -std=c99 -Wall -Werror)
        target_link_libraries(client Sennit::sennit)
        """
    )
    # The first line is what an extension on PyTorch's stable ABI compiles with.
    (tmp_path / "client.c").write_text(
        """#define TORCH_TARGET_VERSION 0x020b000000000000
        #include <sennit/sennit.h>
        #include <stdio.h>
        int main(void) { return puts(sennit_version()) < 0; }
        """
    )
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={PREFIX}")
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build/client") == f"{sennit.__version__}\n"
