"""Sennit in front of the collectives of SGLang's groups, which keep all that it does not serve.

SGLang's custom all-reduce stays in its slot, since its fused kernels use that one's buffers.
"""

from typing import Any

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from sennit.integrations import _trial
from sennit.integrations._collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Collectives, Sizes
from sennit.integrations._rebinding import wrap

_VERDICT = "sennit_verdict"
_AT_RUN_TIME = "auto"  # the method that a compiled model asks for


def serve(model_config: Any) -> list[str]:
    """Tries each group once, and returns the report's lines. A draft model finds them all tried."""
    groups = (parallel_state._TP, parallel_state._ATTN_TP, parallel_state._MOE_TP, parallel_state._MOE_EP)
    lines = []
    for group in groups:
        if group is not None and group.world_size > 1 and not hasattr(group, _VERDICT):
            setattr(group, _VERDICT, _try(model_config, group))
            lines += getattr(group, _VERDICT).lines
    return lines


def _obstacle() -> str | None:
    settings = get_exec()
    if settings.moe.elastic_ep_backend is not None:
        return "its ranks may come and go"
    if settings.overlap.enable_two_batch_overlap:
        return "microbatches overlap them with other kernels"
    if settings.deterministic.enable_deterministic_inference:
        return "a sum's bits would depend on whose it is, and so on the batch"
    if settings.comm.enable_symm_mem:
        return "--enable-symm-mem chooses NCCL's kernels"
    return None


def _try(model_config: Any, group: Any) -> _trial.Verdict:
    name, ranks = group.unique_name.partition(":")[0], group.world_size
    if reason := _obstacle():
        return _trial.declined("SGLang", name, reason)

    def filled(call: Any, x: Tensor, rows: int) -> Tensor:
        out = x.new_empty(rows, *x.shape[1:])
        call(out, x)
        return out

    calls: dict[str, _trial.Call] = {
        ALL_REDUCE: lambda x: group._all_reduce_out_place(x, _AT_RUN_TIME),
        ALL_GATHER: lambda x: filled(group._all_gather_into_tensor, x, len(x) * ranks),
        REDUCE_SCATTER: lambda x: filled(group._reduce_scatter_tensor, x, len(x) // ranks),
    }
    rows = model_config.hidden_size, model_config.dtype
    tried = _trial.Group(name, group.cpu_group, group.device_group, group.device, calls, *rows)
    verdict = _trial.run("SGLang", tried)
    if verdict.collectives is not None:
        hooks = _Hooks(verdict.collectives, group)
        for method in _Hooks.METHODS:
            wrap(group, method, getattr(hooks, method))
    return verdict


class _Hooks:
    """Each stands before the group's method of that name, which it gets as `own`.

    Those with an underscore run inside SGLang's torch ops, and so in a compiled model too.
    """

    METHODS = (
        *("all_reduce", "_all_reduce_out_place", "_all_gather_into_tensor", "_reduce_scatter_tensor"),
        *("all_gatherv", "reduce_scatterv", "destroy"),
    )

    def __init__(self, ours: Collectives, group: Any) -> None:
        self._ours, self._group = ours, group

    def all_reduce(self, own: Any, input_: Tensor) -> Any:
        """FlashInfer's goes first, as it does before the custom one. It is set up after the trial."""
        if self._ours.reduces(input_) and not self._group._can_use_flashinfer_allreduce(input_):
            return self._ours.all_reduce(input_)
        return own(input_)

    def _all_reduce_out_place(self, own: Any, input_: Tensor, outplace_all_reduce_method: str) -> Any:
        if outplace_all_reduce_method == _AT_RUN_TIME and self._ours.reduces(input_):
            return self._ours.all_reduce(input_)
        return own(input_, outplace_all_reduce_method)

    def _all_gather_into_tensor(self, own: Any, output: Tensor, input: Tensor) -> None:
        if not _flat(self._ours.all_gather, output, input):
            own(output, input)

    def _reduce_scatter_tensor(self, own: Any, output: Tensor, input: Tensor) -> Any:
        return output if _flat(self._ours.reduce_scatter, output, input) else own(output, input)

    def all_gatherv(
        self, own: Any, input_: Tensor | list[Tensor], sizes: Sizes = None, output: Tensor | None = None
    ) -> Any:
        """It returns a list for one tensor too, and refuses an output for several."""
        tensors = [input_] if isinstance(input_, Tensor) else input_
        if (output is None or tensors is not input_) and all(
            self._ours.gathers(x, 0, sizes) for x in tensors
        ):
            return [self._ours.all_gather(x, 0, sizes, output) for x in tensors]
        return own(input_, sizes, output)

    def reduce_scatterv(
        self, own: Any, input_: Tensor, output: Tensor | None = None, sizes: Sizes = None
    ) -> Any:
        result = self._ours.reduce_scatter(input_, 0, sizes, output)
        return own(input_, output, sizes) if result is None else result

    def destroy(self, own: Any) -> None:
        self._ours.release()
        own()


def _flat(call: Any, output: Tensor, x: Tensor) -> bool:
    """Whether it was served. As for NCCL, only the number of values counts, and not the shapes."""
    if torch.compiler.is_compiling() or output.dtype != x.dtype:
        return False
    if output.is_contiguous():
        return call(x.reshape(-1), out=output.view(-1)) is not None
    if (result := call(x.reshape(-1))) is not None:
        output.copy_(result.view_as(output))
    return result is not None
