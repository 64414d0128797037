"""What AOTInductor lacks for a model that holds scales in `float8_e8m0fnu`.

Importing this changes Inductor for the whole process, but only where it would have failed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from sennit._runtime import torch_private

_inductor = torch_private.inductor()

_E8M0 = torch.float8_e8m0fnu
_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
_CAST = torch.ops.prims.convert_element_type.default

_GRAPH_HOOK = "post_grad_custom_pre_pass"
_CODE_HOOK = torch_private.INDUCTOR_CODE_HOOK

# The code passes typed pointers to its CPU kernels, and asks libtorch for the type of each constant,
# allocation and checked input, by a function that PyTorch 2.11 has only under the stable ABI's name.
_HEADER = """
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/Float8_e8m0fnu.h>
#define aoti_torch_dtype_float8_e8m0fnu torch_dtype_float8_e8m0fnu
"""


torch_private.unwrap_fills_of_any_type()
_inductor.cpp_utils.DTYPE_TO_CPP.setdefault(_E8M0, "at::Float8_e8m0fnu")
_inductor.cpp_utils.DTYPE_TO_ATEN.setdefault(_E8M0, "at::kFloat8_e8m0fnu")


def _widened(scales: Tensor, dtype: torch.dtype) -> Tensor:
    exponent = scales.view(torch.uint8).int()
    fraction = ((exponent == 0) | (exponent == 255)).int()  # 2^-127 is subnormal, and 255 is NaN
    return (exponent << 23 | fraction << 22).view(torch.float32).to(dtype)


def _allocated(empty: Any, *sizes: object, **options: object) -> Any:
    return empty(*sizes, **options | {"dtype": torch.uint8}).view(_E8M0)


def _work_on_bytes(graph: Graph) -> None:
    """PyTorch 2.11 would leave these to its proxy executor, which takes one type for another."""
    for node in list(graph.nodes):
        if node.target is _CAST and node.args[0].meta["val"].dtype == _E8M0:
            replacement, arguments = partial(_widened, dtype=node.args[1]), node.args[:1]
        elif node.target in _ALLOCATIONS and node.meta["val"].dtype == _E8M0:
            replacement, arguments = partial(_allocated, node.target, **node.kwargs), node.args
        else:
            continue
        match: Any = _inductor.pattern_matcher.CallFunctionVarArgs(node.target).match(node)
        match.replace_by_example(replacement, arguments)


def with_e8m0(configs: dict[str, Any]) -> dict[str, Any]:
    """The caller's own passes still run."""
    on_graph, on_code = (
        configs.get(hook, getattr(_inductor.config, hook)) for hook in (_GRAPH_HOOK, _CODE_HOOK)
    )

    def rewrite(graph: Graph) -> None:
        if on_graph:
            on_graph(graph)
        _work_on_bytes(graph)

    def declare(nodes: list[Any]) -> list[Any]:
        if _inductor.state.graph.cpp_wrapper:  # tuning may first compile the graph for Python
            _inductor.state.graph.wrapper_code.header.splice(_HEADER)
        return on_code(nodes) if on_code else nodes

    is_2_11 = torch.__version__ < "2.12.0.dev0"  # compares as a version
    return configs | {_CODE_HOOK: declare} | ({_GRAPH_HOOK: rewrite} if is_2_11 else {})
