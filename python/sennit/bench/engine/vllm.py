"""One vLLM engine, in the calling process, and what is measured of it."""

import json
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import sennit
from sennit.bench import timer
from sennit.bench.engine import model, trace
from sennit.bench.engine.families import LONGEST, RANKS
from sennit.bench.engine.model import Model
from sennit.bench.engine.results import PREFILL, Accuracy, Setup, Step
from sennit.integrations._plugins import SETTING

ENVIRONMENT = {
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # which compiles for every batch size
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # It needs no network.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_CACHE_BYTES = 3 << 30
_PROMPT = 32
MOST_BATCH = LONGEST // _PROMPT  # so that all the prompts go in one step
_WARM_STEPS, _TIMED_STEPS = 8, 64
_SCORED = (24, 9)  # sequences, and tokens in each


def arguments(folder: Path, chosen: Model, setup: Setup, batches: Sequence[int]) -> dict[str, Any]:
    """For `vllm.LLM`. It writes the model's configuration, and has vLLM's dummy weights drawn afresh."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    class RandomLoader(DummyModelLoader):
        """vLLM's own weights would send every token to the same experts."""

        def load_weights(self, module: torch.nn.Module, model_config: Any) -> None:
            config = model_config.hf_config
            model.randomize(module, config.n_routed_experts, config.moe_intermediate_size)
            _reserve_for_prefill(module)

    register_model_loader("dummy")(RandomLoader)
    (folder / "config.json").write_text(json.dumps(chosen.config()))
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sorted(batches)}
    return {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": _CACHE_BYTES,
        "gpu_memory_utilization": 0.1,  # vLLM wants this much free, and other engines share the card
        "enable_prefix_caching": False,
        "max_model_len": LONGEST,
        "max_num_batched_tokens": LONGEST,
        "max_num_seqs": max(*batches, _SCORED[0]),
        "kernel_config": {"enable_jit_warmup": False, "moe_backend": setup.moe_backend},
        "compilation_config": graphs,
        **chosen.family.arguments,
    }


def _reserve_for_prefill(module: torch.nn.Module) -> None:
    """GLM-5 sizes its workspace in the warm-up that is switched off, and vLLM then locks the size."""
    from vllm.v1.worker.workspace import current_workspace_manager

    for layer in module.modules():
        if buffers := getattr(layer, "_flashkda_buffer_specs", None):
            current_workspace_manager().get_simultaneous(*buffers)


def adapt_v4_1() -> None:
    """vLLM chooses its dense layers' kernels as on a rank of eight, and a step replays one graph.

    A lone rank would get Marlin's kernels, and attention's metadata would be built by a second graph.
    """
    from vllm.models.deepseek_v41.nvidia import model as v4_1
    from vllm.models.deepseek_v41.nvidia import quantization

    quantization.get_tensor_model_parallel_world_size = lambda: RANKS
    v4_1.records_decode_metadata = lambda _: False


class Engine:
    def __init__(self, folder: Path, chosen: Model, setup: Setup, batches: Sequence[int]) -> None:
        os.environ.update(ENVIRONMENT | {SETTING: setup.plugins})
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its graphs are in this process
        # All that vLLM lacks in a PyTorch older than the one that it pins.
        vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)
        from vllm import LLM

        if chosen.name == "v4.1":
            adapt_v4_1()
        self._llm, self._batches = LLM(**arguments(folder, chosen, setup, batches)), batches

    def warm_up(self) -> Accuracy:
        for batch in self._batches:
            self._decode(batch, _WARM_STEPS)
        self._prefill()
        sequences = model.tokens(*_SCORED)
        alone = [value for each in sequences for value in self._log_probabilities([each])]
        return Accuracy(alone, self._log_probabilities(sequences))

    def measure(self) -> list[Step]:
        times = [self._graph_microseconds(batch) for batch in self._batches]  # before any profiler slows it
        steps = []
        for batch, time in zip(self._batches, times, strict=True):
            kernels = self._graph_kernels(batch)
            steps.append(Step("decode", batch, time, len(kernels), trace.critical_path(kernels)))
        kernels = trace.record(self._prefill)
        spent = trace.critical_path(kernels)
        spent.pop(trace.IDLE, None)  # which is the host's time
        sennit.check()
        return [*steps, Step("prefill", PREFILL, sum(spent.values()), len(kernels), spent)]

    def _generate(self, prompts: list[list[int]], count: int, **options: int) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **options)
        return self._llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    def _decode(self, batch: int, steps: int) -> None:
        self._generate(model.tokens(batch, _PROMPT), steps + 1)

    def _prefill(self) -> None:
        self._generate(model.tokens(1, PREFILL), 1)

    def _log_probabilities(self, sequences: list[list[int]]) -> list[float]:
        """Of given tokens, since a random model's own choices would part at the first rounding."""
        outputs = self._generate(sequences, 1, prompt_logprobs=0)
        return [
            output.prompt_logprobs[place][token].logprob
            for output, sequence in zip(outputs, sequences, strict=True)
            for place, token in enumerate(sequence[1:], 1)
        ]

    def _at_each_replay(self, batch: int, steps: int, act: Callable[[Callable[[], None]], Any]) -> list[Any]:
        """`act` runs in place of each replay. A step's graph can be repeated: it writes the same values."""
        replay, found = torch.cuda.CUDAGraph.replay, []
        with mock.patch.object(
            torch.cuda.CUDAGraph, "replay", lambda graph: found.append(act(lambda: replay(graph)))
        ):
            self._decode(batch, steps)
        if not found:
            raise RuntimeError(f"vLLM replayed no graph at batch {batch}")
        torch.cuda.synchronize()
        return found

    def _graph_microseconds(self, batch: int) -> float:
        def timed(replay: Callable[[], None]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
            replay()  # the host launches the second while this one runs
            start = timer.mark()
            replay()
            return start, timer.mark()

        spans = self._at_each_replay(batch, _TIMED_STEPS, timed)
        return 1e3 * statistics.median(float(start.elapsed_time(end)) for start, end in spans)

    def _graph_kernels(self, batch: int) -> list[trace.Kernel]:
        """Of the step of median length."""

        def traced(replay: Callable[[], None]) -> list[trace.Kernel]:
            def twice() -> None:
                replay()
                replay()

            kernels = trace.record(twice)
            return kernels[len(kernels) // 2 :]

        steps = self._at_each_replay(batch, _WARM_STEPS, traced)
        if not all(steps):
            raise RuntimeError("PyTorch's profiler recorded no kernel")
        return list(sorted(steps, key=lambda each: each[-1].end - each[0].start)[len(steps) // 2])
