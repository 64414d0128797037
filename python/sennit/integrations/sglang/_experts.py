"""`moe.experts` as a runner of SGLang's MoE layers. SGLang still loads the weights and maps the ids."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeQuantInfo
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

from sennit import moe
from sennit.integrations import _support
from sennit.moe import _weights

_BACKEND = "sennit"
_NO_EXPORT = (
    "Sennit holds these MXFP4 experts in another layout than the one that SGLang would load. "
    "To export them, start SGLang without moe in SENNIT_PLUGINS."
)
_SCALES = ("w13_weight_scale_inv", "w2_weight_scale_inv")


def obstacle(layer: Any, config: Any) -> str | None:
    return next(filter(None, _obstacles(layer, config)), None)


def _obstacles(layer: Any, config: Any) -> Iterator[str | None]:
    runner, backend = layer.moe_runner_config, utils.get_moe_runner_backend()
    if not config.is_checkpoint_fp8_serialized or config.use_mxfp8 or config.dequant_fp4_to_fp8:
        yield "they are in MXFP8, or are cast as they are loaded"
    is_default = backend.is_flashinfer_mxfp4() and not utils.is_moe_runner_backend_explicit(backend)
    if not (backend.is_auto() or (config.is_fp4_experts and is_default)):
        yield f"--moe-runner-backend is {backend.value}"
    if config.is_fp4_experts and (precision := get_exec().moe.flashinfer_mxfp4_moe_precision) != "default":
        yield f"--flashinfer-mxfp4-moe-precision is {precision}"
    if not (exchange := utils.get_moe_a2a_backend()).is_none():
        yield f"their tokens travel by {exchange.value}"
    if get_lora().enable_lora or get_lora().lora_paths:
        yield "LoRA may adapt them"
    if get_exec().moe.enable_paged_experts or get_exec().moe.kt_weight_path or get_parallel().dwdp_size > 1:
        yield "some of their weights lie on the host or on other ranks"
    if get_exec().moe.enforce_shared_experts_fusion:  # with which its router by table cannot scale the shares
        yield "--enforce-shared-experts-fusion is set"
    variants = (runner.gemm1_alpha, runner.gemm1_beta, runner.gemm1_clamp_limit)
    if runner.activation != "silu" or not runner.is_gated or any(each is not None for each in variants):
        yield "their activation is not a clamped SwiGLU"
    if layer.with_bias or runner.apply_router_weight_on_input or runner.no_combine or runner.no_combine_rows:
        yield "they have a bias, weigh their input, or are not summed"
    sizes = (runner.hidden_size, runner.intermediate_size_per_partition, runner.top_k)
    yield _support.experts_obstacle(
        *sizes, _support.MX_BLOCK if config.is_fp4_experts else config.weight_block_size
    )


@dataclass
class _QuantInfo(MoeQuantInfo):
    weights: moe.Experts


class SennitMoEMethod(FusedMoEMethodBase):
    """The weights keep their shapes and their memory, so updates in place reach a captured graph."""

    fuse_routed_scaling_factor_in_topk = True  # so the router scales the shares

    def __init__(self, config: Any) -> None:
        self.quant_config, self._loader = config, Fp8MoEMethod(config)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        is_mxfp4 = self.quant_config.is_fp4_experts
        self._loader.create_weights(
            layer, **sizes, fp4_scale_dtype=torch.float8_e8m0fnu if is_mxfp4 else None
        )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.runner = MoeRunner(_backend(), moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.quant_config.is_fp4_experts:
            layer._weight_export_error = _NO_EXPORT
            for scale in (getattr(layer, name) for name in _SCALES):
                scale.data = _weights.column_major(scale.data)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        gate_up_scale, down_scale = (getattr(layer, name) for name in _SCALES)
        weights = _support.experts_of(layer.w13_weight, gate_up_scale, layer.w2_weight, down_scale)
        return self.runner.run(dispatch_output, _QuantInfo(weights))


class _RunnerCore(DispatchMoeRunnerCore):
    @property
    def runner_backend(self) -> Any:
        return _backend()

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: Any, runner_config: Any, hooks: Any = None
    ) -> Any:
        """The ids count from this rank's first expert, and other ranks' are -1."""
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)  # for the all-reduce that follows
        moe.experts(
            *(x, quant_info.weights, routing.topk_ids, routing.topk_weights.float()),
            swiglu_limit=runner_config.swiglu_limit,
            out=out,
            batch_invariant=is_batch_invariant_mode_enabled(),
        )
        return StandardCombineInput(out)


@functools.cache
def _backend() -> Any:
    register_moe_runner_core(_BACKEND, _RunnerCore)
    return utils.resolve_moe_runner_backend(_BACKEND)
