"""Finds PyTorch's FP8 products in an exported graph, and turns those that Sennit serves into its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import ScalingType, SwizzleType

from sennit import _fp8_ops, _fp8_types

_GROUP = 128
_V1 = torch.ops.aten._scaled_mm
_V2 = torch.ops.aten._scaled_mm_v2

# _scaled_mm_v2 names its recipe, where Sennit reads it from the scales' shapes.
_RECIPES = {
    (ScalingType.TensorWise, ScalingType.TensorWise): "tensor",
    (ScalingType.RowWise, ScalingType.RowWise): "row",
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128): "block",
}


class _UnservedError(Exception):
    pass


def _example(node: Node) -> Tensor:
    example: Tensor = node.meta["val"]
    return example


def _named_arguments(node: Node) -> dict[str, Any]:
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _named_recipe(call: Mapping[str, Any]) -> str:
    kinds = tuple(ScalingType(kind) for kind in (*call["recipe_a"], *call["recipe_b"]))
    if kinds not in _RECIPES:
        raise _UnservedError(f"Sennit has no recipe {' by '.join(kind.name for kind in kinds)}")
    if any(kind != SwizzleType.NO_SWIZZLE.value for kind in (*call["swizzle_a"], *call["swizzle_b"])):
        raise _UnservedError("the scales are swizzled")
    if list(call["contraction_dim"]) not in ([], [1, 0]):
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


def _translate(node: Node, is_v2: bool) -> tuple[Any, ...]:
    """The arguments of Sennit's op."""
    call = _named_arguments(node)
    if "out" in call:
        raise _UnservedError("it fills a given tensor")
    if call.get("scale_result") is not None:
        raise _UnservedError("it has a scale_result, which PyTorch may ignore and Sennit would apply")
    named = _named_recipe(call) if is_v2 else None
    scales = [call[name][0] if is_v2 else call[name] for name in ("scale_a", "scale_b")]
    operands = (call["self"], call["mat2"], *scales)
    a, b, scale_a, scale_b = map(_example, operands)
    out_dtype = _example(node).dtype  # PyTorch's default is not Sennit's, so it is always spelt out

    if a.device.type not in ("cpu", "cuda"):
        raise _UnservedError(f"it runs on {a.device}")
    for name, operand, scale in (("a", a, scale_a), ("b", b, scale_b)):
        _expect_type(name, operand.dtype, _fp8_types.taken(a.device))
        _expect_type(f"scale_{name}", scale.dtype, (torch.float32,))
    _expect_type("the result", out_dtype, (*_fp8_ops.WIDE_TYPES, *_fp8_types.taken(a.device)))
    if not any(named in (None, recipe) for recipe in _fitting_recipes(a, b, scale_a, scale_b)):
        raise _UnservedError(
            f"scales {list(scale_a.shape)} and {list(scale_b.shape)} do not fit Sennit's "
            f"{named or 'tensor, row or block'} recipe for {list(a.shape)} by {list(b.shape)}"
        )
    return (*operands, call["bias"], None, out_dtype, _fp8_ops.FAST_ACCUM if call["use_fast_accum"] else 0)


def find_products(root: GraphModule) -> tuple[dict[Node, tuple[Any, ...]], list[str]]:
    """Sennit's arguments for each product that it serves, and a reason for each that it does not."""
    served, reasons = {}, []
    for path, module in root.named_modules():  # a branch or a no_grad block has a graph of its own
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            packet = getattr(node.target, "overloadpacket", None)
            if packet in (_V1, _V2):
                try:
                    served[node] = _translate(node, packet is _V2)
                except _UnservedError as reason:
                    reasons.append(f"{path}{'.' if path else ''}{node.name}: {reason}")
    return served, reasons


def replace(products: Mapping[Node, tuple[Any, ...]]) -> None:
    """The nodes keep their names, by which the program's signature knows its outputs."""
    for node, arguments in products.items():
        node.target, node.args, node.kwargs = _fp8_ops.SCALED_MM, arguments, {}
    for module in {node.graph.owning_module for node in products}:
        if module is not None:
            module.recompile()
