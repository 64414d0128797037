"""Compiles a model that uses Sennit's ops into an AOTInductor package, which C++ runs with no Python.

```python
program = torch.export.export(model, example_inputs)
torch._inductor.aoti_compile_and_package(program, inductor_configs=sennit.aoti.inductor_configs())
```
"""

import shlex
import warnings
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from sennit._runtime import native, ops
from sennit.aoti import _scaled_mm

__all__ = ["inductor_configs", "route_scaled_mm"]

_SHIMS = "aot_inductor.custom_ops_to_c_shims"
_LIBRARIES = "aot_inductor.custom_op_libs"


def inductor_configs(others: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The settings that make the generated code call Sennit's C shims directly.

    The package names `libsennit_torch.so` but no folder, so it loads wherever Sennit is installed, in a
    process that has loaded that library or can find it.

    Args:
        others: further Inductor settings. Shims and libraries among them are kept beside Sennit's.
    """
    from sennit.aoti import _e8m0  # imports Inductor, which a process that only loads a package does without

    configs = dict(others or {})
    ours = {each.op: list(each.shims) for each in ops.DECLARED.values() if each.shims}
    configs[_SHIMS] = {**configs.get(_SHIMS, {}), **ours}
    # Inductor has no setting for a library's folder, but puts this text after `-l` in a command line.
    folder = native.library_path("sennit_torch").parent
    configs[_LIBRARIES] = [*(configs.get(_LIBRARIES) or ()), f"sennit_torch -L{shlex.quote(str(folder))}"]
    return _e8m0.with_e8m0(configs)


def route_scaled_mm(program: ExportedProgram, *, keep_unserved: bool = False) -> int:
    """Sends the program's `_scaled_mm`, `scaled_mm` and `scaled_addmm` calls to Sennit, and returns how many.

    The program is changed in place. Each call keeps PyTorch's meaning: without an `out_dtype`, for one,
    the result has the type of the first operand.

    Args:
        program: from `torch.export.export`.
        keep_unserved: leaves a scaled product that Sennit cannot serve to PyTorch, with a warning that
            says why. By default such a call raises ValueError, and nothing is changed.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program: expected an ExportedProgram, got {type(program).__name__}")
    served, reasons = _scaled_mm.find_products(program.graph_module)
    if reasons and not keep_unserved:
        lines = ["program: has products that Sennit cannot serve. keep_unserved=True leaves them to PyTorch."]
        raise ValueError("\n  ".join(lines + reasons))
    for reason in reasons:
        warnings.warn(f"left to PyTorch: {reason}", stacklevel=2)
    _scaled_mm.replace(served)
    return len(served)
