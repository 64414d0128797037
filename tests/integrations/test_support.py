"""Which cards, models and weights are served, and how that is reported."""

import pytest
import torch

from pack.manifests import packed_kernels
from sennit.integrations import _report, _support
from sennit.integrations._report import Finding


@pytest.mark.parametrize(
    ("target", "tuned"), [("sm_90a", True), ("sm_80", False), ("sm_100f", False), ("gfx942", False)]
)
def test_only_cards_with_tuned_kernels_are_served(target, tuned):
    if not packed_kernels(target):
        pytest.skip(f"needs a pack for {target}")
    assert _support.is_tuned(target=target, sm_count=132) == tuned


def test_without_a_gpu_nothing_is_served(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert _support.engine_obstacle("deepseek_v4", "auto") == "Sennit has no tuned kernels for this device"


def test_other_models_and_weights_that_may_be_shuffled_are_left():
    assert "the model is a llama" in _support.engine_obstacle("llama", "auto")
    assert "the load format sharded_state" in _support.engine_obstacle("deepseek_v4", "sharded_state")


@pytest.mark.parametrize(
    ("hidden", "width", "top_k", "block", "reason"),
    [
        (4096, 2048, 6, [128, 128], None),
        (5120, 288, 6, (1, 32), None),
        (4096, 192, 6, [128, 128], "their parts of 192 rows end inside a block of 128"),
        (4096, 48, 6, (1, 32), "their sizes, 4096 and 48, are not both multiples of 32"),
        (4096, 2048, 33, (1, 32), "a token takes 33 of them, and the most is 32"),
        (4096, 2048, 6, [64, 64], "their blocks are 64x64"),
        (4096, 2048, 6, None, "their scales are not by blocks"),
    ],
)
def test_experts_that_the_kernels_would_refuse_are_left(hidden, width, top_k, block, reason):
    assert _support.experts_obstacle(hidden, width, top_k, block) == reason


def test_the_report_has_a_line_for_each_reason():
    findings = [Finding("linear layer", "head", "it is bf16")]
    findings += [Finding("linear layer", f"layers.{i}.{name}") for i in range(2) for name in ("wq", "wo")]
    assert _report.text("vLLM", findings).splitlines() == [
        "Sennit serves 4 linear layers (wq, wo).",
        "Sennit leaves 1 linear layer (head) to vLLM, because it is bf16.",
    ]
