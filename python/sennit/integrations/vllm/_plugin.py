"""What `SENNIT_PLUGINS=mhc` replaces in vLLM."""

import warnings

import torch

from sennit.integrations._plugins import Functions, Plugin

_libraries: list[object] = []  # a torch library that is collected takes its kernels with it


def _override_ops(functions: Functions) -> None:
    """vLLM has made torch ops of most of its functions too, and its `CustomOp` layers call those."""
    library = torch.library.Library("vllm", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, function in functions.items():
            if hasattr(torch.ops.vllm, name):
                for key in ("CPU", "CUDA"):
                    library.impl(name, function, key, allow_override=True)


PLUGIN = Plugin(
    version="0.35.0",
    targets={
        "vllm.model_executor.kernels.mhc.tilelang": (
            "hc_head_fused_kernel_tilelang",
            "mhc_fused_post_pre_delayed_tilelang",
            "mhc_fused_post_pre_tilelang",
            "mhc_fused_post_pre_tilelang_reuse_residual",
            "mhc_post_tilelang",
            "mhc_pre_broadcast_tilelang",
            "mhc_pre_delayed_tilelang",
            "mhc_pre_tilelang",
        ),
    },
    after_rebinding=_override_ops,
)
