"""Every private name of PyTorch that Sennit uses. When a new PyTorch breaks Sennit, look here first."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.utils import _pytree

_C: Any = torch._C

# Ops and the dispatcher

Op = torch._ops.OpOverload[..., Any]

tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def is_op(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload)


def schema(op: Any) -> torch.FunctionSchema:
    found: torch.FunctionSchema = op._schema
    return found


def all_op_names() -> list[str]:
    return list(_C._dispatch_get_all_op_names())


def keep_in_order(op: Op) -> None:
    """Stops the compiler from moving calls of `op`, or dropping one whose result is not used."""
    torch.library._register_effectful_op(op, EffectType.ORDERED)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active


def op_watchers() -> tuple[Callable[[], object], ...]:
    """One of these is true while anything must see each op that is called."""
    modes = (_C._len_torch_dispatch_stack, _C._len_torch_function_stack)
    return *modes, in_functorch, _C._is_tracing, in_forward_mode, _C._autograd._profiler_enabled


def strided_allocators() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """For the CPU and the current GPU, as Inductor's code calls them: with sizes, strides and a type."""
    return _C._dynamo.guards._empty_strided_cpu, _C._dynamo.guards._empty_strided_cuda


# Autograd within an op

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
increment_versions: Callable[[list[Tensor]], None] = _C._increment_version
below_autograd = _C._AutoDispatchBelowADInplaceOrView
KEYS_BELOW_AUTOGRAD = _C._after_ADInplaceOrView_keyset
single_level_functions = enable_single_level_autograd_function


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """A `torch.autograd.Function` that is applied within an op, once for each level of `torch.func`."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def function_behind(tensor: Tensor) -> object:
    """The autograd function that made it, if that is one written in Python."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


# Tensors and storages

is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata))


# Process groups


def group_timeout(group: Any, kind: torch.device) -> float:
    """In seconds: that of its back end for this kind of device, if it has one."""
    backend = group._get_backend(kind if kind in group._device_types else group._device_types[0])
    return float(backend.options._timeout.total_seconds())


# Inductor

INDUCTOR_CODE_HOOK = "_post_fusion_custom_pass"  # it runs once the generated file has a header to add to


def inductor() -> Any:
    """Its parts, which take long to import."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
    from torch._inductor import config, lowering, pattern_matcher
    from torch._inductor.codegen import cpp_utils
    from torch._inductor.virtualized import V

    return SimpleNamespace(
        auto_functionalized=auto_functionalized_v2,
        config=config,
        lowering=lowering,
        pattern_matcher=pattern_matcher,
        cpp_utils=cpp_utils,
        state=V,
    )


CAST = torch.ops.aten._to_copy.default
