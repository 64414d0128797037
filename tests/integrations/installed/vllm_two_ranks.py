"""A program that starts vLLM with two tensor-parallel workers, and saves the tokens and scores that it gives.

Its arguments are the checkpoint's folder, the file to write and the graphs' mode.
"""

import json
import os
import sys
from pathlib import Path

import torch

from sennit.bench.engine.model import tokens
from sennit.bench.engine.vllm import ENVIRONMENT

LENGTHS = (1, 5, 33, 130, 343)  # together, too many tokens for a fused boundary
NEW_TOKENS = 12
_SCORED = (24, 9)  # sequences, and tokens in each
_MOST_SERVED = 2048  # tokens, whose sums are the largest that Sennit takes

_ARGUMENTS = {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "mp",  # or it counts the cards
    "worker_cls": "vllm_worker.Worker",
    "numa_bind": False,
    "skip_tokenizer_init": True,
    "kv_cache_dtype": "fp8",
    "block_size": 256,
    "enable_prefix_caching": False,
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,  # whose sums are too large for Sennit
    "max_num_seqs": 64,
    # With the cache's size given, vLLM does not profile the memory that other processes use too.
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.05,
    "kernel_config": {"enable_jit_warmup": False},
}
# vLLM's own all-reduces need a card for each rank, so on one it has NCCL alone.
_ONE_CARD = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}

# For an older PyTorch than vLLM's. The workers import this file too.
vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)


def _generate(llm, prompts, count, **options):
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)


def _chosen(places, ids):
    return [place[token].logprob for place, token in zip(places, ids, strict=True)]


def _scores(llm, sequences):
    """The log-probability of each token but the first, from a prefill."""
    outputs = _generate(llm, sequences, 1, prompt_logprobs=0)
    return [_chosen(each.prompt_logprobs[1:], each.prompt_token_ids[1:]) for each in outputs]


def _measure(llm):
    prompts, given = [tokens(1, length)[0] for length in LENGTHS], tokens(*_SCORED)
    answers = [each.outputs[0] for each in _generate(llm, prompts, NEW_TOKENS, logprobs=0)]
    generated = [list(each.token_ids) for each in answers]
    print("Generated", generated, flush=True)
    whole = [prompt + new for prompt, new in zip(prompts, generated, strict=True)]
    *prefilled, _ = _scores(llm, whole + tokens(1, _MOST_SERVED - sum(map(len, whole))))
    return {
        "generated": generated,
        "decoded": [value for each in answers for value in _chosen(each.logprobs, each.token_ids)],
        "prefilled": [value for each in prefilled for value in each[-NEW_TOKENS:]],
        "alone": [value for each in given for value in _scores(llm, [each])[0]],
        "together": [value for each in _scores(llm, given) for value in each],
        "workers": llm.collective_rpc("observations"),
    }


def main(checkpoint, results, graphs):
    one_card = torch.cuda.device_count() < 2
    os.environ.update(ENVIRONMENT | (_ONE_CARD if one_card else {}))
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    from vllm import LLM

    compilation = {"mode": 0, "cudagraph_mode": graphs, "cudagraph_capture_sizes": [1, 16, 64]}
    llm = LLM(checkpoint, compilation_config=compilation, disable_custom_all_reduce=one_card, **_ARGUMENTS)
    try:
        Path(results).write_text(json.dumps(_measure(llm)))
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
