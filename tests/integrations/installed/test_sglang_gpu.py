"""SGLang's engine generates on a GPU from a random V4 of three layers, stock and with `SENNIT_PLUGINS=all`.

Each engine is a program of its own, and all run side by side. Their logs stay in pytest's temporary folder.
"""

import contextlib
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from sennit.bench.engine.results import Accuracy, inaccuracy
from sennit.integrations import _support

from . import sglang_checkpoint, sglang_on_gpu

pytestmark = pytest.mark.gpu

_SECONDS = 900  # most of which go into SGLang's compiling, the first time
_LAYERS = len(sglang_checkpoint.RATIOS)


class Setup(NamedTuple):
    settings: dict[str, str]
    stock_settings: dict[str, str]
    linear_layers: set[str]
    scale_fmt: str | None = "ue8m0"


_DENSE = {"wqkv_a", "wq_b", "wo_b", "gate_up_proj", "down_proj"}
_SETUPS = {
    # Without DeepGEMM, SGLang's products would ignore a `scale_fmt`.
    "V4 base": Setup({"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}, {}, _DENSE, scale_fmt=None),
    # SGLang's own back end for MXFP4 takes many minutes to compile, so stock widens the experts to FP8.
    "V4": Setup({"SGLANG_OPT_FP8_WO_A_GEMM": "1"}, {"SGLANG_DSV4_FP4_DEQUANT": "1"}, _DENSE | {"wo_a"}),
}


@dataclass
class Engine:
    process: subprocess.Popen[bytes]
    folder: Path
    deadline: float

    def log(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, self.deadline - time.monotonic()))
        return (self.folder / "engine.log").read_text(errors="replace")

    def results(self) -> Any:
        log, saved = self.log(), self.folder / "results.json"
        if not saved.exists():
            pytest.fail(f"{self.folder.name} gave no results. Its log ends:\n{log[-6000:]}", pytrace=False)
        return json.loads(saved.read_text())

    def accuracy(self) -> Accuracy:
        return Accuracy(self.results()["alone"], self.results()["together"])

    def decoding_error(self) -> float:
        """How far the graphs' log-probabilities are from those of a prefill of the same tokens."""
        pairs = zip(self.results()["decoded"], self.results()["prefilled"], strict=True)
        return statistics.fmean(abs(decoded - prefilled) for decoded, prefilled in pairs)


@contextlib.contextmanager
def _started(checkpoint: Path, setup: Setup, kind: str) -> Iterator[Engine]:
    folder = checkpoint.with_name(f"{checkpoint.name}-{kind}")
    folder.mkdir()
    own = {"SENNIT_PLUGINS": ""} | setup.stock_settings if kind == "stock" else {"SENNIT_PLUGINS": "all"}
    with (folder / "engine.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, sglang_on_gpu.__file__, checkpoint, folder / "results.json"],
            env=os.environ | setup.settings | own,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its scheduler can be ended with it
        )
    try:
        yield Engine(process, folder, time.monotonic() + _SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


Engines = dict[tuple[str, str], Engine]


@pytest.fixture(scope="module")
def engines(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engines]:
    pytest.importorskip("sgl_kernel", reason="needs SGLang's GPU libraries")
    if reason := _support.card_obstacle():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        started = {}
        for name, setup in _SETUPS.items():
            folder = tmp_path_factory.mktemp(name.replace(" ", "-"), numbered=False)
            checkpoint = sglang_checkpoint.write(name, _SETUPS[name].scale_fmt, folder)
            for kind in ("sennit", "stock"):
                started[name, kind] = stack.enter_context(_started(checkpoint, setup, kind))
        yield started


EACH_MODEL = pytest.mark.parametrize("name", _SETUPS)


@EACH_MODEL
@pytest.mark.parametrize("kind", ["sennit", "stock"])
def test_the_engine_generates_from_prompts_of_mixed_lengths(engines: Engines, name: str, kind: str) -> None:
    results, log = engines[name, kind].results(), engines[name, kind].log()
    lengths = [len(each) for each in results["generated"]]
    assert lengths == [sglang_on_gpu.NEW_TOKENS] * len(sglang_on_gpu.LENGTHS)
    assert all(map(math.isfinite, results["decoded"] + results["alone"] + results["together"]))
    assert statistics.stdev(results["alone"]) > 0.5  # the logits' is 1, unless the model has lost its input
    assert re.search(r"Decode batch.*cuda graph: True", log)
    assert not re.search("not found in params_dict|not initialized from checkpoints", log)
    assert ("Sennit serves" in log) == (kind == "sennit")


@EACH_MODEL
def test_sennit_serves_the_boundary_the_linear_layers_and_the_experts(engines: Engines, name: str) -> None:
    log = engines[name, "sennit"].log()
    assert "Sennit serves the mHC boundary." in log
    assert f"Sennit serves {_LAYERS} MoE layers (experts)." in log
    (served,) = re.findall(r"Sennit serves \d+ linear layers \((.*)\)", log)
    assert set(served.split(", ")) == _SETUPS[name].linear_layers


@EACH_MODEL
def test_given_tokens_score_as_in_stock(engines: Engines, name: str) -> None:
    ours, stock = engines[name, "sennit"].accuracy(), engines[name, "stock"].accuracy()
    print(f"{name}: {ours.distance(stock):.4f} from stock, which is {stock.noise:.4f} from itself")
    assert inaccuracy(ours, stock) is None


@EACH_MODEL
def test_the_graphs_decode_as_a_prefill_scores(engines: Engines, name: str) -> None:
    ours, stock = engines[name, "sennit"].decoding_error(), engines[name, "stock"].decoding_error()
    print(f"{name}: decoding is {ours:.4f} from a prefill, and {stock:.4f} in stock")
    assert ours <= 2 * stock
