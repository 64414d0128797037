"""Subclasses that vLLM builds in place of its two pluggable MoE layers."""

import functools
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from sennit.integrations.vllm import _experts, _linear

# Their `forward` is down_proj(act_fn(gate_up_proj(x))), and their `act_fn` is SwiGLU.
_MLPS = ("DeepseekV4MLP", "Glm5NextMLP")


class RoutedExperts(routed_experts.RoutedExperts):
    def _get_quant_method(self, *args: Any, **kwargs: Any) -> Any:
        method = super()._get_quant_method(*args, **kwargs)
        self.sennit_obstacle = _experts.obstacle(self, method)
        return method if self.sennit_obstacle else _experts.SennitMoEMethod(self, method)


class MoERunner(moe_runner.MoERunner):
    """It lets the shared expert ride along, which spares its three launches and the sum's."""

    def __init__(self, *, routed_experts: Any, shared_experts: Any = None, **options: Any) -> None:
        method = routed_experts.quant_method
        if isinstance(method, _experts.SennitMoEMethod) and _can_ride(shared_experts, method.moe, options):
            method.shared_expert, shared_experts = shared_experts, None
        super().__init__(routed_experts=routed_experts, shared_experts=shared_experts, **options)


def _can_ride(mlp: Any, config: Any, options: dict[str, Any]) -> bool:
    """Whether it sees the routed experts' own input, and its output is added to theirs as it is."""
    if type(mlp).__name__ not in _MLPS or get_current_vllm_config().lora_config is not None:
        return False
    between = ("shared_expert_gate", "routed_input_transform", "routed_output_transform")
    return (
        all(options.get(name) is None for name in between)
        and options.get("routed_scaling_factor", 1) == 1
        and (config.dp_size, config.pcp_size, config.is_sequence_parallel) == (1, 1, False)
        and not mlp.down_proj.reduce_results
        and getattr(mlp.act_fn, "swiglu_limit", None) == config.swiglu_limit
        and all(
            isinstance(_linear.kernel_of(each), _linear.SennitKernel)
            for each in (mlp.gate_up_proj, mlp.down_proj)
        )
    )


@functools.cache
def register() -> None:
    routed_experts.RoutedExperts.register_oot(RoutedExperts)
    moe_runner.MoERunner.register_oot(MoERunner)
