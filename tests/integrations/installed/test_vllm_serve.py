"""`vllm serve` with `SENNIT_PLUGINS=all` answers requests, with its own choice of compilation and graphs."""

import contextlib
import http.client
import json
import math
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from sennit.bench.engine.model import tokens
from sennit.bench.engine.results import Accuracy
from sennit.bench.engine.vllm import ENVIRONMENT

from . import random_v4

HOST = "127.0.0.1"
SECONDS = 900  # to start, or to answer: vLLM compiles its own kernels as it first needs them
LENGTHS = (1, 2, 7, 33, 130, 600, 1500, 3000)
GENERATED = 16
MOST_DISTANCE = 0.12  # stock vLLM is 0.05 from itself in another batch, and unrelated values are 1.1 apart
OPTIONS = {
    "served-model-name": "v4",
    "kv-cache-dtype": "fp8",
    "block-size": 256,
    "max-model-len": 4096,
    "max-num-batched-tokens": 2048,  # so that the longest prompt takes two steps
    "max-num-seqs": len(LENGTHS),
    "kv-cache-memory-bytes": 1 << 30,
    "gpu-memory-utilization": 0.05,  # vLLM wants this much free
    "compilation-config": json.dumps({"cudagraph_capture_sizes": [1, 8, 64]}),
    "kernel-config": json.dumps({"enable_jit_warmup": False}),
}


def ask(port: int, path: str, body: dict[str, Any] | None = None) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=SECONDS)) as connection:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    assert response.status == 200, answer
    return answer


@contextlib.contextmanager
def server(log: Path) -> Iterator[int]:
    """Yields its port. Its log is printed at the end, so pytest shows it with any failure."""
    with tempfile.TemporaryDirectory() as folder, log.open("w") as file:
        random_v4.write(Path(folder))
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            folder,
            "--skip-tokenizer-init",
        ]
        command += [f"--{name}={value}" for name, value in (OPTIONS | {"host": HOST, "port": port}).items()]
        settings = {"SENNIT_PLUGINS": "all", "VLLM_ENGINE_READY_TIMEOUT_S": str(SECONDS)}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | ENVIRONMENT | settings)
        try:
            wait_until_ready(process, port)
            yield port
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()
            print(log.read_text(errors="replace"))


def wait_until_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            ask(port, "/health")
            return
        time.sleep(0.5)
    pytest.fail(f"the server has not started, and its status is {process.returncode}")


def complete(port: int, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
    """The prompt with what follows it, and the log-probability of each of those tokens but the first."""
    body = {"model": "v4", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {
        "logprobs": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    answer = json.loads(ask(port, "/v1/completions", body))
    (choice,), usage = answer["choices"], answer["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), count)
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", count)
    given = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
    values = [place[str(token)]["logprob"] for place, token in given] + choice["logprobs"]["token_logprobs"]
    assert len(values) == len(prompt) + count - 1
    assert all(math.isfinite(value) and -100 < value <= 0 for value in values)  # vLLM sends -inf as -9999
    return prompt + choice["token_ids"], values


@pytest.mark.gpu
def test_requests_of_mixed_lengths_get_at_once_what_they_get_alone(tmp_path: Path) -> None:
    """Alone, the generated tokens are given too. So a prefill checks the decode steps' graphs."""
    log, prompts = tmp_path / "server.log", [tokens(1, length)[0] for length in LENGTHS]
    with server(log) as port, ThreadPoolExecutor(len(LENGTHS)) as pool:
        together = list(pool.map(lambda each: complete(port, each, GENERATED), prompts))
        alone = [complete(port, sequence, 1)[1][:-1] for sequence, _ in together]
        ask(port, "/health")

    distances = {
        length: (Accuracy(first, second).noise, Accuracy(first[-GENERATED:], second[-GENERATED:]).noise)
        for length, (_, first), second in zip(LENGTHS, together, alone, strict=True)
    }
    print("By the prompt's length, the distances of all tokens and of the generated ones:", distances)
    assert max(map(max, distances.values())) < MOST_DISTANCE
    assert statistics.stdev(alone[-1]) > 0.5  # or any answers would be close

    text = log.read_text(errors="replace")
    assert re.search(r"Sennit serves .*mhc_fused_post_pre_tilelang", text)
    assert (
        "Sennit serves 19 linear layers (fused_wqa_wkv, wq_b, wo_a, wo_b, gate_up_proj, down_proj)." in text
    )
    assert "Sennit serves 3 MoE layers (experts)." in text
