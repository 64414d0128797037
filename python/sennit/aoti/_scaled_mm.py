"""Finds PyTorch's FP8 products in an exported graph, and turns those that Sennit serves into its own."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import ScalingType, SwizzleType

from sennit._runtime import fp8_types, torch_private
from sennit.fp8 import _ops as fp8_ops

_GROUP = 128
_aten = torch.ops.aten

# Ops go by name, since each PyTorch has more of them. One that is not served must still be reported.
_ANY_PRODUCT = re.compile(r"(?!sennit::).*scaled_\w*(mm|matmul)(_|$)")
_V1, _V2 = "aten::_scaled_mm", "aten::_scaled_mm_v2"
_ADDMM, _ADDMM_IN_PLACE = "aten::_scaled_addmm", "aten::_scaled_addmm_"

_COLUMNS_BY_ROWS = ((), (1, 0), (1, -2), (-1, 0), (-1, -2))  # each spelling of that contraction_dim

# All but _scaled_mm name their recipe, where Sennit reads it from the scales' shapes.
_RECIPES = {
    (ScalingType.TensorWise, ScalingType.TensorWise): "tensor",
    (ScalingType.RowWise, ScalingType.RowWise): "row",
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128): "block",
}


class _UnservedError(Exception):
    pass


class Sum(NamedTuple):
    """`beta * addend + alpha * product`, in the addend's type."""

    addend: Node
    beta: float
    alpha: float | Node
    in_place: bool


class Product(NamedTuple):
    arguments: tuple[Any, ...]  # of Sennit's op
    sum: Sum | None


def _example(node: Node) -> Tensor:
    example: Tensor = node.meta["val"]
    return example


def _named_arguments(node: Node) -> dict[str, Any]:
    parameters = torch_private.schema(node.target).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _named_recipe(call: Mapping[str, Any]) -> str:
    kinds = tuple(ScalingType(kind) for kind in (*call["recipe_a"], *call["recipe_b"]))
    if kinds not in _RECIPES:
        raise _UnservedError(f"Sennit has no recipe {' by '.join(kind.name for kind in kinds)}")
    if any(kind != SwizzleType.NO_SWIZZLE.value for kind in (*call["swizzle_a"], *call["swizzle_b"])):
        raise _UnservedError("the scales are swizzled")
    if tuple(call["contraction_dim"]) not in _COLUMNS_BY_ROWS:
        raise _UnservedError(f"contraction_dim is {list(call['contraction_dim'])}")
    return _RECIPES[kinds]


def _fitting_recipes(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Iterator[str]:
    """Those that fit at every value of the dynamic sizes. Asking adds no guard to the program."""

    def fits(scale: Tensor, *shape: int) -> bool:
        pairs = zip(scale.shape, shape, strict=False)
        return scale.dim() == len(shape) and all(statically_known_true(got == size) for got, size in pairs)

    (m, k), n = a.shape, b.shape[1]
    k_groups, n_groups = (k + _GROUP - 1) // _GROUP, (n + _GROUP - 1) // _GROUP
    if all(statically_known_true(scale.numel() == 1) for scale in (scale_a, scale_b)):
        yield "tensor"
    if fits(scale_a, m, 1) and fits(scale_b, 1, n):
        yield "row"
    if fits(scale_a, m, k_groups) and fits(scale_b, k_groups, n_groups):
        yield "block"


def _expect_type(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise _UnservedError(f"{name} is {dtype}, and Sennit takes {' or '.join(map(str, allowed))}")


def _sum(call: Mapping[str, Any], in_place: bool) -> Sum:
    if isinstance(call["beta"], Node):
        raise _UnservedError("beta is not a constant, and at 0 it would have to ignore the input")
    return Sum(call["self"], call["beta"], call["alpha"], in_place)


def _translate(node: Node, op: str) -> Product:
    if op not in (_V1, _V2, _ADDMM, _ADDMM_IN_PLACE):
        raise _UnservedError(f"Sennit has nothing like {op}")
    call = _named_arguments(node)
    if "out" in call:
        raise _UnservedError("it fills a given tensor")
    if call.get("scale_result") is not None:
        raise _UnservedError("it has a scale_result, which PyTorch may ignore and Sennit would apply")
    named = None if op == _V1 else _named_recipe(call)
    total = None if op in (_V1, _V2) else _sum(call, op == _ADDMM_IN_PLACE)
    scales = [call[name] if op == _V1 else call[name][0] for name in ("scale_a", "scale_b")]
    operands = (call["mat1" if total else "self"], call["mat2"], *scales)
    a, b, scale_a, scale_b = map(_example, operands)
    # PyTorch's default type is not Sennit's, so it is always spelt out. A sum is rounded only once.
    out_dtype = torch.float32 if total else _example(node).dtype

    if a.device.type not in ("cpu", "cuda"):
        raise _UnservedError(f"it runs on {a.device}")
    for name, operand, scale in (("a", a, scale_a), ("b", b, scale_b)):
        _expect_type(name, operand.dtype, fp8_types.taken(a.device))
        _expect_type(f"scale_{name}", scale.dtype, (torch.float32,))
    _expect_type("the result", out_dtype, (*fp8_types.WIDE, *fp8_types.taken(a.device)))
    if not any(named in (None, recipe) for recipe in _fitting_recipes(a, b, scale_a, scale_b)):
        raise _UnservedError(
            f"scales {list(scale_a.shape)} and {list(scale_b.shape)} do not fit Sennit's "
            f"{named or 'tensor, row or block'} recipe for {list(a.shape)} by {list(b.shape)}"
        )
    flags = fp8_ops.FAST_ACCUM if call["use_fast_accum"] else 0
    return Product((*operands, call.get("bias"), None, out_dtype, flags), total)


def _product_op(node: Node) -> str | None:
    """A functional program passes an op that changes its arguments to a wrapper."""
    ops = (each for each in (node.target, *node.args) if torch_private.is_op(each))
    return next(filter(_ANY_PRODUCT.match, (torch_private.schema(op).name for op in ops)), None)


def find_products(root: GraphModule) -> tuple[dict[Node, Product], list[str]]:
    """Each product that Sennit serves, and a reason for each that it does not."""
    served, reasons = {}, []
    for path, module in root.named_modules():  # a branch or a no_grad block has a graph of its own
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if op := _product_op(node):
                try:
                    served[node] = _translate(node, op)
                except _UnservedError as reason:
                    reasons.append(f"{path}{'.' if path else ''}{node.name}: {reason}")
    return served, reasons


def _replace_with_sum(node: Node, arguments: tuple[Any, ...], total: Sum) -> None:
    example = _example(node)

    def in_fp32(op: Any, *args: Any, **kwargs: Any) -> Node:
        with node.graph.inserting_before(node):
            step = node.graph.call_function(op, args, kwargs)
        step.meta = {key: value for key, value in node.meta.items() if key != "tensor_meta"}
        step.meta["val"] = example.new_empty(example.shape, dtype=torch.float32)
        return step

    value = in_fp32(_aten.mul.Tensor, in_fp32(fp8_ops.SCALED_MM.op, *arguments), total.alpha)
    if total.beta != 0:  # at 0, even a NaN in the addend is ignored
        value = in_fp32(_aten.add.Tensor, value, total.addend, alpha=total.beta)
    if total.in_place:
        node.target, node.args, node.kwargs = _aten.copy_.default, (total.addend, value), {}
    else:
        node.target, node.args, node.kwargs = torch_private.CAST, (value,), {"dtype": example.dtype}


def replace(products: Mapping[Node, Product]) -> None:
    """The nodes keep their names, by which the program's signature knows its outputs."""
    for node, (arguments, total) in products.items():
        if total:
            _replace_with_sum(node, arguments, total)
        else:
            node.target, node.args, node.kwargs = fp8_ops.SCALED_MM.op, arguments, {}
    for module in {node.graph.owning_module for node in products}:
        if module is not None:
            module.recompile()
