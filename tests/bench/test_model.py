"""`sennit bench model`."""

import json

import pytest
import torch

from sennit import cli
from sennit.bench import machine
from sennit.bench.model import suite
from sennit.integrations.transformers import _fused

pytest.importorskip("transformers")


@pytest.fixture
def arguments(monkeypatch):
    monkeypatch.setattr(machine, "_CPU_COPY_BYTES", 1 << 20)
    monkeypatch.setattr(suite, "_ROUNDS", 1)
    monkeypatch.setattr(suite, "_STEPS", {"decode": 1, "train": 1})
    monkeypatch.setattr(suite, "_PROMPT", 8)
    monkeypatch.setattr(suite, "_SHRUNK", suite._SHRUNK_FOR_CPU)
    return ["bench", "model", "--hidden=128", "--tokens=8"]


def test_it_reports_both_models(arguments, device, tmp_path, capsys):
    assert cli.main([*arguments, f"--device={device}", f"--json={tmp_path / 'report.json'}"]) == 0
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    measures = ["decode step", "training step", "peak memory in training"][: 2 if device == "cpu" else 3]
    assert [row["measure"] for row in rows] == measures
    assert all(row["unpatched"] > 0 and row["patched"] > 0 for row in rows)
    assert "training step, ms" in capsys.readouterr().out


def test_a_wrong_answer_gets_no_time(arguments, monkeypatch, capsys):
    right = _fused.head_forward

    def wrong_in_bf16(head, streams):  # right on the miniature that `patch` tries, which is in fp32
        y = right(head, streams)
        return -y if y.dtype == torch.bfloat16 else y

    monkeypatch.setattr(_fused, "head_forward", wrong_in_bf16)
    assert cli.main([*arguments, "--device=cpu"]) == 1
    assert "the patched model's logits differ" in capsys.readouterr().err
