"""The kernels that every op gets above its back end, so that no feature of PyTorch passes one by."""

import functools
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import autograd, schemas
from sennit._runtime.schemas import LIBRARY, Op
from sennit._runtime.torch_private import is_zero_tensor, schema, tree_map, tree_map_only


def register(op: Op) -> None:
    LIBRARY.impl(op, functools.partial(autograd.kernel, op), "Autograd", with_keyset=True)
    if schemas.written(op):
        LIBRARY.impl(op, functools.partial(autograd.version_kernel, op), "ADInplaceOrView", with_keyset=True)
    for key in ("Negative", "Conjugate", "ZeroTensor"):
        LIBRARY.impl(op, functools.partial(_with_plain_tensors, op), key)
    torch.library.register_vmap(op, functools.partial(_for_each_in_batch, op), lib=LIBRARY)
    if not _can_be_traced(op):
        LIBRARY.impl(op, functools.partial(_refuse_trace, op), "Tracer")


def _with_plain_tensors(op: Op, *arguments: Any) -> Any:
    """A lazy tensor's memory does not hold its values. PyTorch's own fallbacks miss lists of optionals."""
    for index in schemas.written(op):
        if any(is_zero_tensor(tensor) for tensor in schemas.tensors_at((index,), arguments)):
            raise schemas.refusal_of(
                op, index, "expected a tensor to fill, got a zero tensor, which has no memory"
            )
    plain = tree_map_only(Tensor, _plain, arguments)
    results = op(*plain)
    for given, filled in zip(schemas.filled(op, arguments), schemas.filled(op, plain), strict=True):
        if given is not filled:
            given.copy_(filled)
    return results


def _plain(tensor: Tensor) -> Tensor:
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _for_each_in_batch(op: Op, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """`torch.vmap`, as one call for each entry."""
    if info.batch_size == 0:
        raise NotImplementedError(f"{schemas.title(op)} cannot run under vmap with a batch of none")
    for index in schemas.written(op):
        batched = tree_map(lambda value, dim: value is None or dim is not None, arguments[index], dims[index])
        if not all(batched if isinstance(batched, list) else [batched]):
            raise schemas.refusal_of(op, index, "expected it to be batched under vmap, as an input is")

    def call(entry: int) -> Any:
        return op(
            *tree_map(lambda value, dim: value if dim is None else value.select(dim, entry), arguments, dims)
        )

    entries = [call(entry) for entry in range(info.batch_size)]
    results = tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *entries)
    return results, tree_map_only(Tensor, lambda _: 0, results)


def _can_be_traced(op: Op) -> bool:
    """`torch.jit.trace` has no way to record an optional result, or a list of optional tensors."""
    types = [str(parameter.type) for parameter in schema(op).arguments]
    return "List[Optional[Tensor]]" not in types and all(str(r.type) == "Tensor" for r in schema(op).returns)


def _refuse_trace(op: Op, *_: object) -> None:
    raise NotImplementedError(
        f"{schemas.title(op)} cannot be recorded by torch.jit.trace. Use torch.export or torch.compile."
    )
