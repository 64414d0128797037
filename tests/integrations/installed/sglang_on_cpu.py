"""The whole of an installed SGLang, with its tensors on the CPU.

It builds and loads its own models. Its GPU kernels cannot run, so attention is not called.
"""

import contextlib
import os

from sennit.integrations import _support


def start(setting="all"):
    """Once in a process."""
    os.environ.update(SENNIT_PLUGINS=setting, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    _support.card_obstacle = lambda: None

    from sglang.srt.plugins import load_plugins

    load_plugins()


@contextlib.contextmanager
def loaded(folder, rank=0, **arguments):
    from sglang.srt import distributed, runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path=str(folder), skip_tokenizer_init=True, device="cpu", **arguments)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    initialize_moe_config()
    initialize_fp8_gemm_config()
    distributed.init_distributed_environment(
        arguments.tp_size, rank, f"file://{folder}/rendezvous", rank, "gloo"
    )
    try:
        distributed.initialize_model_parallel("gloo")
        initialize_dp_attention(arguments)
        config = runtime_context.process_model_config()
        yield get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()
