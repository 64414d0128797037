"""Sennit in front of the device communicators of vLLM's groups, which keep all that it does not serve."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import distributed, envs

from sennit.integrations import _trial
from sennit.integrations._collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Collectives, Sizes
from sennit.integrations._rebinding import wrap

_VERDICT = "sennit_verdict"


def serve(config: Any, *, fused: bool) -> list[str]:
    """Tries each group once, and returns the report's lines. `fused` is for the tensor-parallel group."""
    lines = []
    for group in _groups(config):
        if not hasattr(group, _VERDICT):
            setattr(group, _VERDICT, _try(config, group, fused and group is distributed.get_tp_group()))
        lines += getattr(group, _VERDICT).lines
    return lines


def tensor_parallel() -> Collectives | None:
    """That group's, if they include the all-reduce."""
    verdict: _trial.Verdict | None = getattr(distributed.get_tp_group(), _VERDICT, None)
    ours = verdict.collectives if verdict else None
    return ours if ours and ALL_REDUCE in ours.limits else None


def _groups(config: Any) -> list[Any]:
    """Those whose collectives are in each step."""
    groups = [distributed.get_tp_group(), distributed.get_dcp_group(), distributed.get_pcp_group()]
    if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        groups += [distributed.get_dp_group(), distributed.get_ep_group()]
    return [group for group in groups if group.device_communicator is not None]


def _obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    if parallel.enable_elastic_ep or parallel.enable_fault_tolerance:
        return "its ranks may come and go"
    if parallel.use_ubatching:
        return "microbatches overlap them with other kernels"
    if envs.VLLM_BATCH_INVARIANT:
        return "a sum's bits would depend on whose it is, and so on the batch"
    # The trial would also size FlashInfer's workspace before that pass can.
    if config.compilation_config.mode and config.compilation_config.pass_config.fuse_allreduce_rms:
        return 'its compiler fuses them with the norms, unless pass_config has "fuse_allreduce_rms": false'
    return None


def _try(config: Any, group: Any, fused: bool) -> _trial.Verdict:
    name, own = group.unique_name.partition(":")[0], group.device_communicator
    if reason := _obstacle(config):
        return _trial.declined("vLLM", name, reason)
    calls = {
        ALL_REDUCE: own.all_reduce,
        ALL_GATHER: _fastest(own, "all_gather"),
        REDUCE_SCATTER: _fastest(own, "reduce_scatter"),
    }
    rows = config.model_config.get_hidden_size(), config.model_config.dtype
    tried = _trial.Group(name, group.cpu_group, group.device_group, group.device, calls, *rows)
    verdict = _trial.run("vLLM", tried, fused=fused)
    if verdict.collectives is not None:
        hooks = _Hooks(verdict.collectives)
        for method in _Hooks.METHODS:
            wrap(own, method, getattr(hooks, method))
    return verdict


def _fastest(own: Any, name: str) -> _trial.Call:
    """As under sequence parallelism, which asks for the custom kernel first."""
    custom, plain = getattr(own, f"custom_{name}"), getattr(own, name)
    return lambda x: _or(custom(x), plain, x, 0)


def _or(result: Tensor | None, own: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return own(*arguments) if result is None else result


class _Hooks:
    """Each stands before the communicator's method of that name, which it gets as `own`."""

    METHODS = (
        *("all_reduce", "all_gather", "custom_all_gather", "all_gatherv", "reduce_scatter"),
        *("custom_reduce_scatter", "reduce_scatterv", "reduce_scatterv_into_output", "destroy"),
    )

    def __init__(self, ours: Collectives) -> None:
        self._ours = ours

    def all_reduce(self, own: Any, input_: Tensor) -> Tensor:
        return _or(self._ours.all_reduce(input_), own, input_)

    def all_gather(self, own: Any, input_: Tensor, dim: int = -1) -> Tensor:
        return _or(self._ours.all_gather(input_, dim), own, input_, dim)

    def custom_all_gather(self, own: Any, input_: Tensor) -> Tensor | None:
        return _or(self._ours.all_gather(input_), own, input_)

    def all_gatherv(self, own: Any, input_: Tensor | list[Tensor], dim: int = 0, sizes: Sizes = None) -> Any:
        tensors = [input_] if isinstance(input_, Tensor) else input_
        if not all(self._ours.gathers(each, dim, sizes) for each in tensors):
            return own(input_, dim, sizes)
        results = [self._ours.all_gather(each, dim, sizes) for each in tensors]
        return results[0] if isinstance(input_, Tensor) else results

    def reduce_scatter(self, own: Any, input_: Tensor, dim: int = -1) -> Tensor:
        return _or(self._scatter(input_, dim), own, input_, dim)

    def custom_reduce_scatter(self, own: Any, input_: Tensor) -> Tensor | None:
        return _or(self._scatter(input_, 0), own, input_)

    def reduce_scatterv(self, own: Any, input_: Tensor, dim: int = -1, sizes: Sizes = None) -> Tensor:
        return _or(self._scatter(input_, dim, sizes), own, input_, dim, sizes)

    def reduce_scatterv_into_output(
        self, own: Any, input_: Tensor, output: Tensor, dim: int = -1, sizes: Sizes = None
    ) -> Tensor:
        return _or(self._scatter(input_, dim, sizes, output), own, input_, output, dim, sizes)

    def destroy(self, own: Any) -> None:
        self._ours.release()
        own()

    def _scatter(self, x: Tensor, dim: int, sizes: Sizes = None, out: Tensor | None = None) -> Tensor | None:
        """Past the second dimension, vLLM splits another one than it is asked to."""
        dim = dim + x.dim() if dim < 0 else dim
        return self._ours.reduce_scatter(x, dim, sizes, out) if dim in (0, 1) else None
