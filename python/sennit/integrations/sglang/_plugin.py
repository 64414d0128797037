"""What `SENNIT_PLUGINS` replaces in SGLang, and where it hooks in."""

import importlib
from typing import Any

import sennit
from sennit.integrations._plugins import Parts, Plugin


def _hook(parts: Parts) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def loading() -> Any:
        return importlib.import_module("sennit.integrations.sglang._loading")

    def choose_method(method: Any, config: Any, layer: Any, prefix: str) -> Any:
        return loading().choose_method(parts, method, config, layer)

    def report(_: object, runner: Any, *args: object, **kwargs: object) -> None:
        loading().report(parts, runner.model)

    def check(*_: object, **__: object) -> None:
        """A replayed graph calls no op that could report a fault. The step's tokens are still unsent."""
        sennit.check()

    for target, hook, when in (
        ("layers.quantization.fp8.Fp8Config.get_quant_method", choose_method, HookType.AFTER),
        ("model_executor.model_runner.ModelRunner.load_model", report, HookType.AFTER),
        (
            "managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output",
            check,
            HookType.BEFORE,
        ),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, when)


PLUGIN = Plugin(
    releases=("1.0.1",),
    targets={
        "sglang.kernels.ops.layernorm.mhc": ("mhc_fused_post_pre", "mhc_post", "mhc_pre"),
        "sglang.kernels.ops.layernorm.mhc_head": ("fused_hc_head",),
        "sglang.kernels.ops.layernorm.mhc_mega": ("mhc_mega_boundary",),
    },
    hook=_hook,
)
