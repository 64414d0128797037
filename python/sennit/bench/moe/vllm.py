"""The experts as vLLM 0.36 runs them on Hopper: its whole block from x in bf16, or two products alone."""

import importlib
import json
from typing import Any

import torch
from torch import Tensor

from sennit.bench import vllm_import
from sennit.bench.mhc.peers.partial_import import Holder
from sennit.bench.moe.problem import ALL_EXPERTS, BLOCK, SWIGLU_LIMIT, TOP_K, Data, Products, Settings
from sennit.bench.vllm_import import UTILS, capability

_EXTENSION = "vllm._moe_C_stable_libtorch"
_WORKSPACE = "vllm.v1.worker.workspace"
_MOE = "vllm.model_executor.layers.fused_moe"
_MODULES = (
    *(_EXTENSION, _WORKSPACE, "vllm.utils.math_utils", "vllm.triton_utils.allocation"),
    *(f"{UTILS}.{name}" for name in ("ocp_mx_utils", "humming.activation", "humming.moe")),
    *(f"{_MOE}.{name}" for name in ("activation", "config", "fused_moe", "modular_kernel", "utils")),
    *(f"{_MOE}.moe_{name}" for name in ("align_block_size", "fused_mul_sum", "permute_unpermute")),
    *(f"{_MOE}.{name}" for name in ("prepare_finalize.no_dp_ep", "topk_weight_and_reduce")),
    *(f"{_MOE}.experts.{name}" for name in ("fused_humming_moe", "lora_experts_mixin", "triton_moe")),
)


def _import(module: str) -> Any:
    supplied = {
        "vllm.triton_utils.triton": importlib.import_module("triton"),
        "vllm.triton_utils.tl": importlib.import_module("triton.language"),
        "vllm.utils.import_utils.get_triton_kernels_version": lambda: None,
        "vllm.forward_context.get_forward_context": lambda: Holder(dp_metadata=None),
        "vllm.utils.deep_gemm.is_deep_gemm_e8m0_used": lambda: False,
        "vllm.utils.platform_utils.get_device_name_as_file_name": (
            lambda: torch.cuda.get_device_name().replace(" ", "_")
        ),
    }
    vllm_import.install(
        _MODULES,
        supplied,
        is_device_capability=lambda wanted: capability().to_int() == wanted,
        is_device_capability_family=lambda wanted: capability().major == wanted // 10,
        is_xpu=lambda: False,  # a kernel takes it as an argument
        simple_compile_backend="inductor",
    )
    importlib.import_module(_EXTENSION)
    return importlib.import_module(module)


def with_humming(data: Data) -> Settings:
    """Its choice for MXFP4. It leaves both products' inputs in bf16."""
    loading, kernels = _import(f"{UTILS}.humming.moe"), _import(f"{_MOE}.experts.fused_humming_moe")
    config = _config(data)
    tensors: dict[str, Tensor] = {}
    for name, weight in zip(("w13", "w2"), data.weights, strict=True):
        tensors |= {f"{name}_weight": weight.data, f"{name}_weight_scale": weight.scale.view(torch.uint8)}
    with torch.inference_mode(False):  # as vLLM loads
        layer = vllm_import.module_with(tensors)
        layer.moe_config, layer.params_dtype, layer.layer_name = config, data.x.dtype, "experts"
        loading.convert_to_humming_moe_kernel_format(
            layer, quant_config={"quant_method": "mxfp4"}, allow_input_schema_fallback=False
        )
    kind = kernels.HummingGroupedExperts if data.problem.splits_experts else kernels.HummingIndexedExperts
    experts = kind(config, loading.get_humming_moe_quant_config(layer, gemm1_clamp_limit=SWIGLU_LIMIT))
    _keep_one_tuning(experts, experts.estimate_local_valid_shape_m(data.ids[0]))
    return _block(data, experts, layer.w13_weight, layer.w2_weight)


def _keep_one_tuning(experts: Any, rows: int) -> None:
    """The one that it takes for this many rows. Left to itself it would compile those of every batch size."""
    for name in ("w13_tuning_config", "w2_tuning_config"):
        ranges = getattr(experts, name)  # Humming also looks up one row, so the range must start at zero
        kept = [(0, most, tuning) for least, most, tuning in ranges if least < rows <= most]
        setattr(experts, name, kept)
        setattr(experts, f"{name}_str", json.dumps(kept))


def with_triton(data: Data) -> Settings:
    """Its choice for FP8 that is split by width."""
    gate_up, down = data.weights
    recipe = _import(f"{_MOE}.config").fp8_w8a8_moe_quant_config(
        gate_up.scale, down.scale, block_shape=[BLOCK, BLOCK], gemm1_clamp_limit=SWIGLU_LIMIT
    )
    experts = _import(f"{_MOE}.experts.triton_moe").TritonExperts(_config(data), recipe)
    return _block(data, experts, gate_up.data, down.data)


def with_flashinfer(data: Data) -> Settings:
    """Its choice for FP8 that is split by experts. One call of FlashInfer's is the whole block."""
    block = importlib.import_module("flashinfer.fused_moe").cutlass_fused_moe
    gate_up, down = data.weights
    up_gate, scale = (torch.cat(tensor.chunk(2, 1)[::-1], 1) for tensor in gate_up)
    limits = data.shares.new_full((data.problem.experts,), SWIGLU_LIMIT)

    def call(i: int) -> Tensor:
        out = torch.empty_like(data.x)
        block(
            *(data.x, data.ids[i], data.shares, up_gate, down.data, out.dtype, [scale, down.scale]),
            swiglu_limit=limits,
            ep_size=ALL_EXPERTS // data.problem.experts,
            output=out,
            use_deepseek_fp8_block_scale=True,
        )
        return out

    return {None: call}


def triton_products(data: Data) -> Settings:
    """The kernel of `with_triton` alone, with the tiles that vLLM takes for this many tokens."""
    module, block = _import(f"{_MOE}.fused_moe"), [BLOCK, BLOCK]
    shapes = (weight.data.shape for weight in data.weights)
    tiles = module.try_get_optimal_moe_config(*shapes, TOP_K, "fp8_w8a8", data.problem.tokens, block)
    plans = [
        module.moe_align_block_size(
            data.sorted_experts(i)[:, None], tiles["BLOCK_SIZE_M"], data.problem.experts
        )
        for i in range(len(data.ids))
    ]
    operands = [
        (rows.q, w.data, data.x.new_empty(data.row_count, 1, w.data.shape[1]), rows.block_scales(), w.scale)
        for rows, w in zip(data.rows, data.weights, strict=True)
    ]

    def call(i: int) -> Products:
        for each in operands:
            module.invoke_fused_moe_triton_kernel(
                *(*each, None, *plans[i]),
                mul_routed_weight=False,
                top_k=1,
                config=tiles,
                compute_type=module.tl.bfloat16,
                use_fp8_w8a8=True,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=block,
            )
        return Products([out for _, _, out, _, _ in operands])

    return {None: call}


def _config(data: Data) -> Any:
    """Of the first rank. One of those that split the width computes as a lone rank with narrow experts."""
    module, problem = _import(f"{_MOE}.config"), data.problem
    ranks = module.FusedMoEParallelConfig.make_no_parallel()
    ranks.ep_size, ranks.use_ep = ALL_EXPERTS // problem.experts, problem.splits_experts
    return module.FusedMoEConfig(
        num_experts=ALL_EXPERTS,
        num_logical_experts=ALL_EXPERTS,
        num_local_experts=problem.experts,
        experts_per_token=TOP_K,
        hidden_dim=problem.hidden,
        intermediate_size=problem.width,
        activation=module.MoEActivation.SILU,
        swiglu_limit=SWIGLU_LIMIT,
        routing_method=module.RoutingMethodType.DeepseekV4,
        moe_parallel_config=ranks,
        max_num_tokens=problem.tokens,
        in_dtype=data.x.dtype,
        device=data.device,
    )


def _block(data: Data, experts: Any, gate_up: Tensor, down: Tensor) -> Settings:
    """From the tokens and their routing to this rank's sum, with no exchange between ranks."""
    local = _import(f"{_MOE}.prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular()
    kernel = _import(f"{_MOE}.modular_kernel").FusedMoEKernel(local, experts)
    workspace = _import(_WORKSPACE)
    workspace.init_workspace_manager(data.device)
    kernel.workspace = workspace.current_workspace_manager()  # a graph uses it after another has replaced it
    labels = torch.arange(ALL_EXPERTS, dtype=torch.int32, device=data.device)
    labels[data.problem.experts :] = -1
    options = {
        "activation": experts.moe_config.activation,
        "global_num_experts": ALL_EXPERTS,
        "expert_map": labels if data.problem.splits_experts else None,
        "apply_router_weight_on_input": False,
    }
    return {None: lambda i: kernel.apply(data.x, gate_up, down, data.shares, data.ids[i], **options)}
