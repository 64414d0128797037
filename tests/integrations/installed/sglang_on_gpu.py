"""A program that starts SGLang's engine on a checkpoint, and saves the tokens and scores that it gives.

Its arguments are the checkpoint's folder and the file to write.
"""

import json
import os
import random
import sys
from pathlib import Path
from typing import Any

VOCABULARY = 4096
LENGTHS = (1, 5, 17, 64, 130, 300)  # the last two pass the sliding window, and the last a page
NEW_TOKENS = 12
_SCORED = (24, 9)  # sequences, and tokens in each

_ENVIRONMENT = {
    # These compile for every batch size, or take minutes to.
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_OPT_DEEPGEMM_HC_PRENORM": "0",
    "SGLANG_OPT_USE_TOPK_V2": "0",
    "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH": "1",  # no sequence is long enough for the indexer to drop a key
    # It needs no network.
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_ARGUMENTS = {
    "skip_tokenizer_init": True,
    "log_level": "info",
    "decode_log_interval": 4,
    "random_seed": 0,
    "context_length": 1024,
    "chunked_prefill_size": 1024,
    "max_running_requests": _SCORED[0],
    "disable_radix_cache": True,
    # The count of tokens sets the cache's size. A small fraction would fail when other engines take memory.
    "max_total_tokens": 32768,
    "swa_full_tokens_ratio": 0.75,
    "mem_fraction_static": 0.9,
    "cuda_graph_bs_decode": [1, 8],
    "disable_prefill_cuda_graph": True,
    "disable_flashinfer_autotune": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
}


def _tokens(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(2, VOCABULARY), k=length)


def _generate(engine: Any, prompts: list[list[int]], count: int, **options: int) -> Any:
    sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    return engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, **options)


def _scores(engine: Any, sequences: list[list[int]]) -> list[list[float]]:
    """The log-probability of each token but the first, from a prefill."""
    outputs = _generate(engine, sequences, 1, logprob_start_len=0)
    return [[entry[0] for entry in each["meta_info"]["input_token_logprobs"][1:]] for each in outputs]


def _measure(engine: Any) -> dict[str, list[Any]]:
    prompts = [_tokens(length, length) for length in LENGTHS]
    outputs = _generate(engine, prompts, NEW_TOKENS)
    generated = [each["output_ids"] for each in outputs]
    print("Generated", generated, flush=True)
    whole = [prompt + new for prompt, new in zip(prompts, generated, strict=True)]
    given = [_tokens(_SCORED[1], -1 - seed) for seed in range(_SCORED[0])]
    return {
        "generated": generated,
        "decoded": [entry[0] for each in outputs for entry in each["meta_info"]["output_token_logprobs"]],
        "prefilled": [value for each in _scores(engine, whole) for value in each[-NEW_TOKENS:]],
        "alone": [value for each in given for value in _scores(engine, [each])[0]],
        "together": [value for each in _scores(engine, given) for value in each],
    }


def main(checkpoint: str, results: str) -> None:
    os.environ.update(_ENVIRONMENT)
    import sglang

    engine = sglang.Engine(model_path=checkpoint, **_ARGUMENTS)
    try:
        Path(results).write_text(json.dumps(_measure(engine)))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
