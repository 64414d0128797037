"""What the helper gives Inductor."""

import os
import shlex
import subprocess

import torch

from sennit import aoti
from sennit._runtime.native import PREFIX

SHIMS = "aot_inductor.custom_ops_to_c_shims"
LIBRARIES = "aot_inductor.custom_op_libs"


def test_every_forward_mhc_and_fp8_op_has_prototypes():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sennit::sennit_")}
    names.remove("sennit::sennit_mhc_backward")  # a package only runs forward
    wanted = {name for name in names if "_mhc_" in name or "_fp8_" in name}
    assert {op.name() for op in aoti.inductor_configs()[SHIMS]} == wanted != set()


def test_the_header_declares_each_prototype_that_the_schemas_give():
    """Each function is used before it is declared for the second time."""
    prototypes = [prototype for pair in aoti.inductor_configs()[SHIMS].values() for prototype in pair]
    names = [prototype.partition("(")[0].split()[-1] for prototype in prototypes]
    lines = ["#include <sennit/aoti.h>", *(f"extern __typeof__({name}) {name}" + ";" for name in names)]
    source = "\n".join(lines + [f"{prototype};" for prototype in prototypes])
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        "-fsyntax-only",
        f"-I{PREFIX}/include",
        "-x",
        "c",
        "-",
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_callers_own_settings_are_kept_and_not_changed():
    op = torch.ops.aten.add.Tensor
    others = {"max_autotune": True, SHIMS: {op: ["int shim(void)"]}, LIBRARIES: ["theirs"]}
    configs = aoti.inductor_configs(others)
    assert (configs["max_autotune"], configs[SHIMS][op], configs[LIBRARIES][0]) == (
        True,
        ["int shim(void)"],
        "theirs",
    )
    assert (len(others[SHIMS]), others[LIBRARIES]) == (1, ["theirs"])
