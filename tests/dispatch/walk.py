"""Every registered op, with arguments made from its schema alone and a stand-in for its back end."""

import importlib
import pkgutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sennit

for module in pkgutil.iter_modules(sennit.__path__):  # some define ops of their own
    if not module.name.startswith("_"):
        importlib.import_module(f"sennit.{module.name}")

_SCALARS = {"int": 1, "float": 1.0, "bool": True, "str": "", "List[int": [1]}


def _argument(parameter, tensor):
    kind = str(parameter.type).removeprefix("Optional[").rstrip("]")
    if tensor is None:
        return _SCALARS[kind]
    return {"List[Tensor": [tensor], "List[Optional[Tensor": [None, tensor]}.get(kind, tensor)


def _registered():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sennit::"))
    ops = (getattr(torch.ops.sennit, name.removeprefix("sennit::")).default for name in names)
    return [op for op in ops if any("Tensor" in str(parameter.type) for parameter in op._schema.arguments)]


each_op = pytest.mark.parametrize("op", _registered(), ids=lambda op: op._opname)


class Call:
    """One call of an op, in which each tensor, optional or in a list, can be replaced."""

    def __init__(self, op, output_dtype=torch.float32):
        self.op, self.output_dtype, self.seen = op, output_dtype, None
        self.parameters = op._schema.arguments
        self.places = [i for i, parameter in enumerate(self.parameters) if "Tensor" in str(parameter.type)]
        self.written = [i for i in self.places if self.parameters[i].is_write]
        self.read = [i for i in self.places if i not in self.written]
        self.tensors = {i: torch.ones(2, 3) for i in self.read} | {i: self._output() for i in self.written}

    def run(self, replaced=None):
        """Its outputs, whether returned or filled. `seen` gets the tensors as the back end would."""
        tensors = self.tensors | (replaced or {})
        arguments = [_argument(parameter, tensors.get(i)) for i, parameter in enumerate(self.parameters)]
        with _BackEnd(self):
            returned = self.op(*arguments)
        return [*filter(torch.is_tensor, tree_leaves(returned)), *(tensors[i] for i in self.written)]

    def _output(self):
        return torch.ones(2, 3, dtype=self.output_dtype)


class _BackEnd(TorchDispatchMode):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not self.call.op:
            return function(*args, **(kwargs or {}))
        self.call.seen = {i: tree_leaves(args[i])[-1] for i in self.call.places}
        for i in self.call.written:
            self.call.seen[i].fill_(2)
        results = tuple(self.call._output() for _ in function._schema.returns)
        return results[0] if len(results) == 1 else results or None
