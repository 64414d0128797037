"""What `SENNIT_PLUGINS=mhc` replaces in SGLang."""

from sennit.integrations._plugins import Plugin

PLUGIN = Plugin(
    version="1.0.1",
    targets={
        "sglang.kernels.ops.layernorm.mhc": ("mhc_fused_post_pre", "mhc_post", "mhc_pre"),
        "sglang.kernels.ops.layernorm.mhc_head": ("fused_hc_head",),
        "sglang.kernels.ops.layernorm.mhc_mega": ("mhc_mega_boundary",),
    },
)
