"""The C prototype of each op's shim, derived from its schema as AOTInductor derives its calls."""

from typing import Any, NamedTuple

import torch

from sennit._runtime import calls

DEVICES = ("cpu", "cuda")

# A collective is left out: a package has no way to hold its communicator.
_FAMILIES = ("sennit_mhc_", "sennit_fp8_")
_FOR_TRAINING = {"sennit::sennit_mhc_backward"}  # a package only runs forward

_C_TYPES = {
    "Tensor": "AtenTensorHandle",
    "float": "double",
    "int": "int64_t",
    "bool": "int32_t",
    "ScalarType": "int32_t",
}


class Shim(NamedTuple):
    op: calls.Op
    name: str
    parameters: list[str]

    def prototype(self, device: str) -> str:
        return f"int32_t aoti_torch_{device}_{self.name}({', '.join(self.parameters)})"


def is_list(kind: Any) -> bool:
    """Whether a schema's type, optional or not, comes with a length."""
    return isinstance(kind.getElementType() if isinstance(kind, torch.OptionalType) else kind, torch.ListType)


def result_names(schema: torch.FunctionSchema) -> list[str]:
    count = len(schema.returns)
    return ["result"] if count == 1 else [f"result{index}" for index in range(count)]


def _c_type(kind: Any) -> str:
    """An optional is a pointer to its value, and a list a pointer to its first element."""
    if not isinstance(kind, torch.OptionalType | torch.ListType):
        return _C_TYPES[repr(kind)]
    inner = _c_type(kind.getElementType())
    return f"{inner} const*" if inner.endswith("*") else f"const {inner}*"


def _parameters(schema: torch.FunctionSchema) -> list[str]:
    parameters = []
    for argument in schema.arguments:
        kind = argument.real_type
        parameters.append(f"{_c_type(kind)} {argument.name}")
        if is_list(kind):
            parameters.append(f"int64_t {argument.name}_count")
    if not schema.returns:
        return [*parameters, "void* unused"]
    if any(is_list(result.type) for result in schema.returns):
        raise TypeError(f"{schema.name}: a returned list gives each call its own number of arguments")
    return [*parameters, *(f"AtenTensorHandle* {name}" for name in result_names(schema))]


def shims() -> list[Shim]:
    qualified = {schema.name for schema in torch._C._jit_get_all_schemas()} - _FOR_TRAINING
    names = sorted(name.removeprefix("sennit::") for name in qualified if name.startswith("sennit::"))
    ops = {name: getattr(torch.ops.sennit, name).default for name in names if name.startswith(_FAMILIES)}
    return [Shim(op, name, _parameters(op._schema)) for name, op in ops.items()]
