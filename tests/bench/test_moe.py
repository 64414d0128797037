"""`sennit bench moe`: what it checks, what it rotates over and what its summary says."""

import json
import sys
import types

import pytest
import torch

from bench.test_linear import CPU, HERE, summary_of
from sennit import cli, moe
from sennit.bench import machine, report, timer
from sennit.bench.comparison import Comparison
from sennit.bench.fp8.problem import dequantize
from sennit.bench.moe import cases, peers, summary
from sennit.bench.moe.problem import Data, Problem
from sennit.bench.report import Report, Result, Row

BF16 = "PyTorch in bf16"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Every call takes 2 microseconds."""
    monkeypatch.setattr(timer, "prepare", lambda *_: lambda _: 2)
    monkeypatch.setattr(machine, "survey", lambda _: HERE)

    def run(*options):
        path = tmp_path / "results.json"
        status = cli.main(["bench", "moe", "--device", "cpu", "--tokens", "8", *options, "--json", str(path)])
        return status, {
            name: part["rows"][0]["results"] for name, part in json.loads(path.read_text()).items()
        }

    return run


def test_it_runs_every_case_and_ends_with_a_summary_that_a_saved_run_gives_too(bench, capsys, tmp_path):
    status, parts = bench()
    assert status == 0
    columns = {name: ["sennit", BF16] for name in cases.CASES} | {"route": ["sennit", "PyTorch"]}
    assert {name: list(row) for name, row in parts.items()} == columns
    assert all(result["microseconds"] for row in parts.values() for result in row.values())
    lines = summary_of(capsys.readouterr().out)
    assert lines[-1] == ["route", "8", "3 µs", "least 1x", "1.500x", "1.500x", "T=8 E=256", "1 of 1"]

    assert cli.main(["bench", "moe", "--from", str(tmp_path / "results.json")]) == 0
    assert summary_of(capsys.readouterr().out) == lines


@pytest.mark.parametrize(
    ("case", "name", "wrong"),
    [
        ("mxfp4-experts", "experts", {"swiglu_limit": None}),
        ("fp8-width", "experts", {"first_expert": 1}),
        ("route", "route", {"scaling": 1.501}),
    ],
)
def test_a_wrong_answer_gets_no_time(bench, monkeypatch, case, name, wrong):
    right = getattr(moe, name)
    monkeypatch.setattr(moe, name, lambda *inputs, **options: right(*inputs, **options | wrong))
    status, parts = bench("--case", case, "--peers", "none")
    assert status == 1
    assert parts[case]["sennit"]["microseconds"] is None
    assert "the error of" in parts[case]["sennit"]["failure"]


def test_a_peer_that_fails_or_crashed_stops_no_other(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setattr(peers, "precompile", lambda *_: {"triton"})
    status, parts = bench("--case", "fp8-experts", "--peers", "deep-gemm,triton,humming,eager")
    row = parts["fp8-experts"]
    assert status == 0
    assert "deep_gemm" in row["DeepGEMM"]["failure"]
    assert "crashed" in row["Triton"]["failure"]
    assert [name for name in row if row[name]["microseconds"]] == ["sennit", BF16]


@pytest.mark.parametrize("layout", ["contiguous", "masked"])
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.02, False)])
def test_products_alone_are_checked_without_their_padding(bench, monkeypatch, layout, factor, passes):
    def product(x, weight, out, expert, rows):
        assert x[1].stride(0) == 1
        wide = dequantize(weight[0][expert], weight[1][expert], (128, 128))
        out[rows] = (factor * dequantize(*x, (1, 128))[rows] @ wide.t()).bfloat16()

    def contiguous(x, weight, out, experts):
        out.fill_(torch.nan)
        for start in range(0, len(out), 4):
            product(x, weight, out, experts[start], slice(start, start + (experts[start:][:4] >= 0).sum()))

    def masked(x, weight, out, counts, _):
        out.fill_(torch.nan)
        for expert in counts.nonzero().flatten():
            product([each[expert] for each in x], weight, out[expert], expert, slice(counts[expert]))

    stand_in = types.SimpleNamespace(
        set_pdl=bool,
        get_mk_alignment_for_contiguous_layout=lambda: 4,
        m_grouped_fp8_gemm_nt_contiguous=contiguous,
        fp8_m_grouped_gemm_nt_masked=masked,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    monkeypatch.setattr(
        Comparison, "fastest", lambda _, calls: (calls.get(f"{layout}, pdl=True") or calls[None], None)
    )
    _, parts = bench("--case", "fp8-experts", "--peers", "deep-gemm", "--tokens", "64")
    failure = parts["fp8-experts"]["DeepGEMM"]["failure"]
    assert failure is None if passes else "the error of gate_up" in failure


def test_each_turn_gives_the_same_work_to_other_experts(monkeypatch):
    monkeypatch.setattr(timer, "copies_needed", lambda *_: 3)
    data = Data(Problem("mxfp4", 8, 32, 128, 128), CPU)
    counts = torch.stack([data.counts(turn) for turn in range(3)])
    assert (counts > 0).sum(0).max() == 1
    assert len(counts.sort().values.unique(dim=0)) == 1
    assert data.bytes_read == counts[0].count_nonzero() * 3 * 128 * 128 * 17 // 32


def test_the_summary_takes_the_fastest_peer_at_each_shape_and_names_those_that_are_missing(capsys):
    def row(tokens, times):
        results = {name: Result(time, failure=None if time else "broken") for name, time in times.items()}
        return Row({"T": tokens}, 8, results)

    rows = [
        row(64, {"sennit": 10, "Humming 1x128": 10, "Humming rows": None, "vLLM Humming": 20}),
        row(32768, {"sennit": 20, "Humming 1x128": 90, "Humming rows": 80}),
    ]
    summary.show([Report(cases.TITLES["mxfp4-experts"], HERE, rows)], report.console())
    absent = "Humming bf16: absent"
    assert [line[1:2] + line[4:] for line in summary_of(capsys.readouterr().out)] == [
        ["64,32768", "2.000x", "1.000x", "T=64", "2 of 2", f"Humming rows: failed at 1; {absent}"],
        ["32768", "4.000x", "4.000x", "T=32768", "1 of 1", absent],
        ["64", "0.800x", "0.800x", "T=64", "1 of 1"],
        ["64", "2.000x", "2.000x", "T=64", "1 of 1"],
    ]
