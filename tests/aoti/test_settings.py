"""What the helper gives Inductor."""

import os
import re
import shlex
import subprocess

import torch

from sennit import aoti
from sennit._runtime.native import PREFIX

from .cases import shim_symbol

SHIMS = "aot_inductor.custom_ops_to_c_shims"
LIBRARIES = "aot_inductor.custom_op_libs"


def test_every_op_that_a_package_can_call_has_prototypes():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sennit::sennit_")}
    # A package only runs forward, and has no way to hold a communicator.
    wanted = {name for name in names if "_comm_" not in name and not name.endswith("_backward")}
    assert {op.name() for op in aoti.inductor_configs()[SHIMS]} == wanted != set()


def test_the_header_declares_each_prototype_that_inductor_gets():
    """Each function is used before it is declared for the second time."""
    lines = ["#include <sennit/aoti.h>"]
    for prototype in (each for pair in aoti.inductor_configs()[SHIMS].values() for each in pair):
        parameters, symbol = re.search(r"\(.*?\)", prototype)[0], shim_symbol(prototype)
        lines += [f"extern __typeof__({symbol}) {symbol};", f"int32_t {symbol}{parameters};"]
    source = "\n".join(lines)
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
