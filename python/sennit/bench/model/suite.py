"""`sennit bench model`: a DeepSeek-V4 of transformers, with and without `patch`.

Its layers have the real model's widths, but they are few and have few experts. Times are by the wall
clock, since eager transformers is bound by the host as often as by the GPU.
"""

import argparse
import dataclasses
import gc
import importlib
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import sennit
from sennit.bench import machine
from sennit.integrations.transformers import patch

_SHRUNK = {"num_hidden_layers": 4, "n_routed_experts": 8, "vocab_size": 8192}
_SHRUNK_FOR_CPU = {
    **_SHRUNK,
    "num_hidden_layers": 2,
    "vocab_size": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_lora_rank": 64,
}
_SEQUENCE = 512  # a training step's tokens are cut into sequences of at most this many
_PROMPT = 128
_ROUNDS = 3  # the two take turns, so that a drift in the machine's speed reaches both
_STEPS = {"decode": 9, "train": 3}  # a round, after one that is not timed
_TOLERANCE = 0.05  # between two bf16 runs' logits, in relative L2


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    tokens: int
    hidden: int
    unpatched: float
    patched: float


def run(args: argparse.Namespace) -> int:
    if args.plot:
        raise ValueError("--plot: this benchmark has no plot")
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this benchmark needs transformers: run `pip install transformers`")
    device = machine.choose_device(args.device)
    gpu, here = device.type == "cuda", machine.survey(device)
    here.versions["transformers"] = importlib.import_module("transformers").__version__
    shrunk = _SHRUNK if gpu else _SHRUNK_FOR_CPU
    title = (
        f"DeepseekV4ForCausalLM of transformers {here.versions['transformers']}: bf16, "
        f"{shrunk['num_hidden_layers']} layers, {shrunk['n_routed_experts']} experts"
    )
    rows: list[Row] = []
    for hidden in args.hidden or ((4096, 7168) if gpu else (1024,)):
        model = _build(device, hidden_size=hidden, **shrunk)
        _check(model)
        rows += _compare(model, "decode", 1)
        for tokens in args.tokens or ((4096,) if gpu else (256,)):
            rows += _compare(model, "train", tokens)
        sennit.check(device)
        print(f"timed H={hidden}", file=sys.stderr)
        if args.json:  # after each width, so that a run cut short keeps what it has measured
            report = {"title": title, "machine": here, "rows": rows}
            args.json.write_text(json.dumps(report, indent=2, default=dataclasses.asdict) + "\n")
        del model
        gc.collect()
    _show(f"{title}\n{here}", rows)
    return 0


def _build(device: torch.device, **sizes: int) -> Any:
    transformers = importlib.import_module("transformers")
    # Routed by token id, so that both runs use the same experts however they round.
    config = transformers.DeepseekV4Config(**sizes, mlp_layer_types=["hash_moe"] * sizes["num_hidden_layers"])
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(("_hc", "hc_head")):  # as in a checkpoint
            module.float()
        if hasattr(module, "tid2eid"):
            ranks = torch.rand(config.vocab_size, config.n_routed_experts).argsort(1)
            module.tid2eid.copy_(ranks[:, : config.num_experts_per_tok])
    return model


def _ids(model: Any, tokens: int) -> Tensor:
    length = next(length for length in range(min(tokens, _SEQUENCE), 0, -1) if tokens % length == 0)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (tokens // length, length), generator=generator)
    return ids.to(model.device)


@torch.no_grad()
def _check(model: Any) -> None:
    ids = _ids(model, _PROMPT)
    expected = model(ids).logits.float()
    handle = patch(model)
    error = float((model(ids).logits - expected).norm() / expected.norm())
    handle.remove()
    if not error <= _TOLERANCE:
        raise RuntimeError(f"the patched model's logits differ by {error:.1e}, past {_TOLERANCE:.1e}")


def _decoder(model: Any, _tokens: int) -> Callable[[], object]:
    """One token of one sequence, after a prompt."""
    prompt = _ids(model.eval(), _PROMPT)
    with torch.no_grad():
        output = model(prompt, use_cache=True)
    name = "cache" if "cache" in output else "past_key_values"  # transformers has renamed it
    cache = {name: output[name]}
    return torch.no_grad()(lambda: model(prompt[:, -1:], use_cache=True, **cache))


def _trainer(model: Any, tokens: int) -> Callable[[], object]:
    """Forward and backward, with no optimiser and no checkpointing."""
    ids = _ids(model.train(), tokens)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def _compare(model: Any, kind: str, tokens: int) -> list[Row]:
    gpu = model.device.type == "cuda"
    times: tuple[list[float], list[float]] = ([], [])
    peaks = [0.0, 0.0]
    for patched in (False, True) * _ROUNDS:
        handle = patch(model) if patched else None
        step = (_decoder if kind == "decode" else _trainer)(model, tokens)
        _milliseconds(step, gpu)
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        times[patched].extend(_milliseconds(step, gpu) for _ in range(_STEPS[kind]))
        if gpu:
            peaks[patched] = torch.cuda.max_memory_allocated() / 2**30
        if handle:
            handle.remove()
    shape = (tokens, model.config.hidden_size)
    label = "decode step" if kind == "decode" else "training step"
    rows = [Row(label, "ms", *shape, statistics.median(times[False]), statistics.median(times[True]))]
    if gpu and kind == "train":  # PyTorch keeps no such count for the CPU
        rows.append(Row("peak memory in training", "GiB", *shape, *peaks))
    return rows


def _milliseconds(step: Callable[[], object], gpu: bool) -> float:
    start = time.perf_counter()
    step()
    if gpu:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def _show(title: str, rows: list[Row]) -> None:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("T", "H", "unpatched", "patched", "gain"):
        table.add_column(heading, justify="right")
    for row in rows:
        figures = (f"{row.unpatched:.2f}", f"{row.patched:.2f}", f"{row.unpatched / row.patched:.2f}x")
        table.add_row(f"{row.measure}, {row.unit}", str(row.tokens), str(row.hidden), *figures)
    console = Console(markup=False, highlight=False)
    console.print(title, soft_wrap=True)
    console.print(table)
