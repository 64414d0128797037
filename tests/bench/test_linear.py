"""`sennit bench linear`: what it checks, what it subtracts and what its summary says."""

import gc
import json
import re
import sys
import types
import weakref

import pytest
import torch

from sennit import cli, fp8
from sennit.bench import machine, report, timer
from sennit.bench.fp8.problem import dequantize
from sennit.bench.linear import peers, summary
from sennit.bench.linear.layouts import LAYOUTS
from sennit.bench.linear.measure import measure
from sennit.bench.linear.problem import Candidate, Problem
from sennit.bench.report import Report, Result, Row

CPU = torch.device("cpu")
HERE = machine.Machine("cpu", "a CPU", "avx2", 1, 1e10, 1e10, {})


@pytest.fixture
def clock(monkeypatch):
    """A call takes 5 microseconds for each `fp8.linear` in it, 2 for each `torch.neg`, and else 1."""
    spent = []

    def costing(function, microseconds):
        return lambda *args, **kwargs: (spent.append(microseconds), function(*args, **kwargs))[1]

    def prepare(calls, _):
        spent.clear()
        calls[0]()
        total = sum(spent) or 1
        return lambda _: total

    monkeypatch.setattr(fp8, "linear", costing(fp8.linear, 5))
    monkeypatch.setattr(torch, "neg", costing(torch.neg, 2))
    monkeypatch.setattr(timer, "prepare", prepare)
    monkeypatch.setattr(machine, "survey", lambda _: HERE)


@pytest.fixture
def bench(tmp_path, clock):
    def run(*options):
        path = tmp_path / "results.json"
        sizes = ["--tokens", "16,80", "--hidden", "256", "--outputs", "144"]
        status = cli.main(["bench", "linear", "--device", "cpu", *sizes, *options, "--json", str(path)])
        parts = json.loads(path.read_text())
        return status, {name: [row["results"] for row in part["rows"]] for name, part in parts.items()}

    return run


def summary_of(text):
    """Each line's cells that are not empty."""
    lines = text.partition("Summary")[2].splitlines()[4:]
    return [re.split(r"\s{2,}", line.strip()) for line in lines if line.strip()]


def test_it_runs_every_layout_and_ends_with_a_summary_that_a_saved_run_gives_too(bench, capsys, tmp_path):
    status, parts = bench()
    assert status == 0
    bf16 = "PyTorch in bf16"
    assert {name: [list(row) for row in rows] for name, rows in parts.items()} == {
        "fp32": [["sennit", "sennit e8m0", bf16]] * 2,
        "32x32": [["sennit", "sennit 128x128", bf16], ["sennit", bf16]],
        "batched": [["sennit", bf16]] * 2,
    }
    assert all(result["microseconds"] for rows in parts.values() for row in rows for result in row.values())
    out, progress = capsys.readouterr()
    assert "32x32 M=80 N=144 K=256: sennit 5.00, PyTorch in bf16 1.00" in progress
    lines = summary_of(out)
    assert ["32x32, from FP8", "80", bf16, "0.200x", "0.200x", "M=80 N=144 K=256", "1 of 1"] in lines
    assert ["batched", "16,80", "DeepGEMM's einsum alone", "0 of 2", "DeepGEMM: absent"] in lines

    assert cli.main(["bench", "linear", "--from", str(tmp_path / "results.json")]) == 0
    assert summary_of(capsys.readouterr().out) == lines


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_wrong_answer_gets_no_time(bench, monkeypatch, layout):
    assert bench("--layout", layout)[0] == 0
    right = fp8.linear
    monkeypatch.setattr(fp8, "linear", lambda *inputs: 1.01 * right(*inputs))
    status, parts = bench("--layout", layout, "--peers", "none")
    assert status == 1
    assert [row["sennit"]["microseconds"] for row in parts[layout]] == [None, None]


def test_a_wrong_answer_in_a_further_column_fails_the_run(bench, monkeypatch):
    right = fp8.linear
    monkeypatch.setattr(
        fp8, "linear", lambda x, w, s: right(x, w, s) * (1 if s.element_size() == 4 else 1.01)
    )
    status, parts = bench("--layout", "fp32")
    assert status == 1
    assert all(row["sennit"]["microseconds"] and row["sennit e8m0"]["failure"] for row in parts["fp32"])


def test_a_peer_that_fails_or_crashed_stops_no_other(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gemm", None)
    monkeypatch.setattr(peers, "precompile", lambda *_: {"vllm-cutlass"})
    status, parts = bench("--layout", "e8m0", "--peers", "flashinfer,vllm-cutlass,eager")
    few, many = parts["e8m0"]
    assert status == 0
    assert "flashinfer" in few["FlashInfer"]["failure"]
    assert "crashed" in few["vLLM CUTLASS"]["failure"]
    assert few["PyTorch in bf16"]["microseconds"]
    assert list(many) == ["sennit", "PyTorch in bf16"]


def test_a_foreign_kernels_time_is_taken_off(bench):
    _, parts = bench("--layout", "fp32", "--after-foreign")
    for row in parts["fp32"]:
        assert (row["sennit"]["microseconds"], row["sennit e8m0"]["microseconds"]) == (5, 5)
        assert "no longer than torch.neg" in row["PyTorch in bf16"]["failure"]  # the clock has it free
        assert len(row) == 3


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.05, False)])
def test_a_peer_may_cast_in_its_own_way_but_no_worse(factor, passes):
    def prepare(data):
        x = fp8.quantize(data.x, scale_format="ue8m0")
        return Candidate([data.x], {None: lambda i: factor * fp8.linear(x, data.weights[i], data.scale)})

    peer = peers.Peer("peer", [], lambda _: True, prepare)
    results = measure(Problem(16, 256, 512, 128, "f32"), CPU, [peer], after_foreign=False)
    assert (results["peer"].failure is None) == passes


@pytest.mark.usefixtures("clock")
def test_a_shapes_data_is_freed_without_the_collector():
    """A large shape holds gigabytes."""
    seen = []

    def prepare(data):
        seen.append(weakref.ref(data.weights[0]))
        return peers.PEERS["eager"].prepare(data)

    gc.disable()
    try:
        measure(Problem(1, 128, 128, 128, "f32"), CPU, [peers.Peer("peer", [], bool, prepare)], True)
        assert [weight() for weight in seen] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("layout", ["e8m0", "batched"])
def test_deep_gemm_gets_scales_that_it_need_not_copy(bench, monkeypatch, layout):
    def gemm(x, weight, out, compiled_dims="nk"):
        assert x[0].is_contiguous()
        assert (x[1].dtype, weight[1].dtype) == (torch.float32, torch.float32)
        assert x[1].stride() == (1, {1: 4, 70: 72}[len(out)])
        out.copy_(dequantize(*x, (1, 128)) @ dequantize(*weight, (128, 128)).t())

    def einsum(_, x, weight, out, recipe):
        for g in range(out.shape[1]):
            gemm([each[:, g] for each in x], [each[g] for each in weight], out[:, g])

    stand_in = types.SimpleNamespace(set_pdl=bool, fp8_gemm_nt=gemm, fp8_einsum=einsum)
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    _, parts = bench("--layout", layout, "--peers", "deep-gemm", "--tokens", "1,70")
    assert [row["DeepGEMM"]["failure"] for row in parts[layout]] == [None, None]


def test_by_default_a_peer_is_timed_only_where_an_engine_would_take_it(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda _: list(peers.PEERS))

    def serving(m, block, batches=None):
        return peers.serving(Problem(m, 1024, 1024, block, "ue8m0", batches), None, CPU)

    assert serving(16, 128) == ["deep-gemm", "vllm-deep-gemm", "vllm-cutlass", "flashinfer"]
    assert serving(64, 128) == ["deep-gemm", "vllm-deep-gemm", "vllm-cutlass"]
    assert serving(512, 128) == serving(16, 128, batches=8) == ["deep-gemm"]
    assert serving(512, 32) == ["humming", "eager"]


def test_the_summary_takes_the_fastest_peer_at_each_shape_and_names_those_that_are_missing(capsys):
    def row(m, times):
        results = {name: Result(time, failure=None if time else "broken") for name, time in times.items()}
        return Row({"M": m, "N": 8, "K": 8}, 1, results)

    rows = [
        row(1, {"sennit": 2, "sennit e8m0": 4, "DeepGEMM": None, "vLLM DeepGEMM": 9, "FlashInfer": 8}),
        row(16, {"sennit": 4, "sennit e8m0": 2, "DeepGEMM": None, "vLLM DeepGEMM": 4, "FlashInfer": None}),
        row(512, {"sennit": 10, "sennit e8m0": 10, "DeepGEMM": 11}),
    ]
    summary.show([Report(LAYOUTS["fp32"].title(after_foreign=False), HERE, rows)], report.console())
    missing = "vLLM CUTLASS: absent; FlashInfer: failed at 1"
    assert [line[1:2] + line[3:] for line in summary_of(capsys.readouterr().out)] == [
        ["1,16", "0 of 2", "DeepGEMM: failed"],
        ["1,16", "2.000x", "1.000x", "M=16 N=8 K=8", "2 of 2", missing],
        ["512", "1.100x", "1.100x", "M=512 N=8 K=8", "1 of 1"],
        ["1,16,512", "1.000x", "0.500x", "M=1 N=8 K=8", "3 of 3"],
    ]
