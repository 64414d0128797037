"""`sennit bench comm --report`, and the model that it sets beside its times."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from sennit.bench.comm import model
from sennit.bench.comm.selftest import hardware
from sennit.bench.comm.selftest.findings import Findings
from sennit.bench.comm.selftest.protocol import START, Outcome, Settings
from sennit.bench.comm.selftest.steps import STEPS
from sennit.cli import main

from .test_commands import SENNIT, torchrun

MANUAL = Path(__file__).parents[2] / "docs" / "comm.md"

# Python runs it at the start of each worker.
PLANTED = """
import os, sys, time

if "RANK" in os.environ:
    from sennit.comm import Communicator

    Communicator.register = lambda *_: time.sleep(1000)
    if os.environ["RANK"] == "1":
        right = Communicator.all_gather

        def wrong(*arguments, **options):
            result = right(*arguments, **options)
            result[-1, -1] += 1
            return result

        Communicator.all_gather = wrong
        Communicator.post_pre_sharded = lambda *_, **__: os._exit(7)
"""


def written(folder):
    return json.loads((folder / "report.json").read_text()), (folder / "report.md").read_text("utf-8")


def report(folder, device, *options, **settings):
    torchrun(SENNIT, "bench", "comm", "--report", folder, "--device", device, "--quick", *options, **settings)
    return written(folder)


def statuses(data):
    return {name: step["status"] for name, step in data["steps"].items()}


def test_every_step_passes_and_is_reported(tmp_path, device, capsys):
    data, page = report(tmp_path, device)
    skipped = ("kernels", "replay") if device == "cpu" else ()
    assert statuses(data) == {name: "skipped" if name in skipped else "passed" for name in (START, *STEPS)}
    assert all(data["steps"][name]["cases"] for name in STEPS if name not in skipped)
    assert (data["version"], data["passed"], len(data["ranks"])) == (1, True, 2)
    assert data["multi_gpu"] == (device == "cuda" and torch.cuda.device_count() > 1)
    assert ("These are not multi-GPU figures" in page) != data["multi_gpu"]

    backend = "gloo" if device == "cpu" else "nccl"
    assert list(data["tables"]) == [name for name in STEPS if name.startswith("time-")]
    for name, table in data["tables"].items():
        for row in table["rows"]:
            assert all(result["microseconds"] for result in row["results"].values()), (name, row)
            assert backend in row["results"]
    assert {"sennit sizes", "sennit uneven"} <= set(data["tables"]["time-all_gather"]["speedups"])
    assert [entry["bytes"] for entry in data["model"]["times"] if entry["chosen"]] == [14 << 10, 896 << 10]
    assert main(["bench", "--from", str(tmp_path / "report.json")]) == 0
    assert "Against three-calls" in capsys.readouterr().out


def test_a_wrong_result_a_hang_and_a_crash_each_fail_only_their_step(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANTED)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    expected = {
        "collectives": "failed",
        "registered": "failed",
        "post_pre": "passed",
        "post_pre_sharded": "failed",
    }
    options = ["--step-timeout", "6", "--steps", *expected]
    data, page = report(tmp_path, "cpu", *options, status=1, environment={"PYTHONPATH": path})
    assert statuses(data) == {START: "passed", **expected}
    assert not data["passed"]
    assert all(note.startswith("rank 1: all_gather(") for note in data["steps"]["collectives"]["notes"])
    for phrase in (
        "**FAILED",
        "is wrong",
        "did not finish within 6 s",
        "rank 1: its process ended with status 7",
    ):
        assert phrase in page
    assert "in registered_buffers" in (tmp_path / "rank0.log").read_text()


@pytest.mark.parametrize(
    ("cards", "placement", "cells"),
    [
        ("abc", hardware.SEPARATE, "| none | 1 |"),
        ("aab", hardware.SHARED, "| 1 | 2 |"),
    ],
)
def test_only_ranks_with_a_card_each_give_multi_gpu_figures(tmp_path, cards, placement, cells):
    facts = {**hardware.describe(torch.device("cpu"), 0), "peer_access": {"b": True, "c": False}}
    findings = Findings(["direct"], 3, Settings(None, quick=False, step_timeout=1))
    findings.add(START, [Outcome(data={**facts, "card": card}) for card in cards], 0)
    findings.write(tmp_path)
    data, page = written(tmp_path)
    assert (data["placement"], data["multi_gpu"]) == (placement, placement == hardware.SEPARATE)
    assert ("not multi-GPU figures" in page) != data["multi_gpu"]
    assert re.search(r"^\| 0 \|.*", page, re.M)[0].endswith(cells)
    assert "UNFINISHED" in page
    assert not data["passed"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("comm --quick", "needs --report"),
        ("mhc --report out", "is for comm"),
        ("comm --report out --ranks 2", "takes no --ranks"),
        ("comm --report out --steps sums", "expected some of direct, collectives"),
    ],
)
def test_wrong_usage(options, phrase, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options.split()])
    assert phrase in capsys.readouterr().err


@pytest.mark.parametrize(
    ("world", "phrase"), [(None, "run `torchrun"), ("1", "got 1"), ("9", "2 to 8 ranks")]
)
def test_it_needs_torchrun_and_two_to_eight_ranks(tmp_path, monkeypatch, capsys, world, phrase):
    monkeypatch.delenv("RANK", raising=False)
    if world:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", world)
    assert main(["bench", "comm", "--report", str(tmp_path / "report")]) == 1
    assert phrase in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def section():
    return MANUAL.read_text("utf-8").partition("### A model of 8 GPUs")[2].partition("\n## ")[0]


def table_with(heading):
    """Its rows, each by its columns' headings."""
    (text,) = (
        block for block in section().split("\n\n") if block.startswith("|") and f"| {heading} |" in block
    )
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def modelled(kernel, size):
    """Both as the manual writes them."""
    number, unit = size.split()
    return model.microseconds(name_of(kernel), 8, int(float(number) * {"KiB": 1 << 10, "MiB": 1 << 20}[unit]))


def name_of(kernel):
    return "_".join(kernel.replace(",", "").removesuffix("s").split())


def test_the_manual_has_the_models_constants_and_times():
    for value in (f"{model.BASE:g} µs", f"{model.LATENCY:g} µs", f"{model.BANDWIDTH / 1e9:g} GB/s"):
        assert f"| {value} |" in section()
    rows = table_with("crossings")
    crossings = {name_of(row["kernel"]): int(row["crossings"]) for row in rows}
    assert crossings == {name: kernel.crossings for name, kernel in model.KERNELS.items()}
    for row in rows:
        for size, cell in row.items():
            if size.endswith("iB") and cell != "too large":
                assert cell == f"{modelled(row['kernel'], size):.0f} µs"


def test_the_model_fits_the_published_times():
    for row in table_with("published"):
        ours = modelled(row["modelled as"], row["size"])
        assert row["model"] == f"{ours:.1f}"
        assert ours == pytest.approx(float(row["published"]), rel=0.125)


def test_the_sharded_boundarys_exchange_is_the_models():
    gathered = (1 + 4 / 128) / 2  # FP8 values and their scales, over bf16
    for row in table_with("exchange"):
        fixed, whole = (modelled(row["modelled as"], size) for size in ("0 KiB", row["size"]))
        cast = fixed + (whole - fixed) * (1 + gathered) / 2
        assert (row["exchange"], row["with FP8 alone"]) == (f"{whole:.0f}", f"{cast:.0f}")
