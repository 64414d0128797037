"""The example and the benchmark under torchrun, and the tables that choose among the kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sennit
from sennit import pack, tune
from sennit.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
SENNIT = Path(sennit.__file__).with_name("__main__.py")


def torchrun(*arguments, options=(), ranks=2, status=0, environment=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--start-method", "fork", "--run-path"]  # so that PyTorch is imported once
    done = subprocess.run(
        [*command, *options, "--nproc-per-node", str(ranks), *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(environment or {})},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == status, done.stderr
    return done.stdout


def test_the_example():
    printed = torchrun(EXAMPLE)
    assert "the same bits on every rank: True" in printed
    assert float(printed.partition("relative difference from one rank: ")[2].split()[0]) < 2e-2


def bench_on_the_cpu(tmp_path, *options):
    """Its one row's shape, the contenders that were right and so were timed, and what it printed."""
    path = tmp_path / "comm.json"
    printed = torchrun(SENNIT, "bench", "comm", "--device", "cpu", *options, "--json", path)
    (row,) = json.loads(path.read_text())["rows"]
    return row["shape"], {name for name, result in row["results"].items() if result["microseconds"]}, printed


def test_the_benchmark_runs_beside_torch_distributed(tmp_path):
    shape, timed, printed = bench_on_the_cpu(tmp_path, "--bytes", "4096")
    assert shape == {"bytes": 4096, "ranks": 2}
    assert timed == {"sennit", "registered", "gloo"}
    assert printed.count("Against gloo") == 1


def test_the_sharded_boundary_is_timed_beside_its_calls(tmp_path):
    options = ["--collective", "post_pre_sharded", "--tokens", "3", "--hidden", "128", "--quant", "1x32"]
    shape, timed, _ = bench_on_the_cpu(tmp_path, *options, "--mode", "shifted")
    assert shape == {"T": 3, "H": 128, "ranks": 2}
    assert timed == {"sennit", "three-calls", "four-calls", "unsharded", "gloo", "gloo-unsharded"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "collective",
    [
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "post_pre",
        "post_pre_sharded",
        "post_pre_sharded --quant 1x128",
    ],
)
def test_the_benchmark_on_one_gpu(tmp_path, collective):
    table, path = tmp_path / "tuned.csv", tmp_path / "comm.json"
    options = ["--ranks", "2", "--bytes", "4096", "--tokens", "3", "--table", str(table), "--json", str(path)]
    assert main(["bench", "comm", "--collective", *collective.split(), *options]) == 0
    assert [call.op for call in pack.read_calls(table)] == [f"comm.{collective.split()[0]}"]
    (row,) = json.loads(path.read_text())["rows"]
    assert [result["failure"] for result in row["results"].values() if result["failure"]] == []


@pytest.mark.parametrize("op", ["comm.post_pre", "comm.post_pre_sharded"])
def test_a_boundary_is_explained_and_left_to_the_benchmark_to_tune(op, capsys):
    assert main(["explain", op, "--target", "sm_90a", "--sm-count", "132", "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert {(report["op"], report["shape"]["ranks"]) for report in reports} == {(op, 2), (op, 8)}
    with pytest.raises(ValueError, match=f"--collective {op.removeprefix('comm.')} --table"):
        tune.family_of(op).prepare(op, reports[0]["shape"], None)


def kernel_for(ranks, size):
    call = pack.Call("comm.all_reduce", {"ranks": ranks, "bytes": size}, target="sm_90a", sm_count=132)
    return call, pack.explain(call)["kernel"].removeprefix("comm_all_reduce_")


def test_rules_choose_one_shot_or_two():
    kernels = [kernel_for(*shape)[1] for shape in ((8, 14336), (8, 400_000), (2, 1 << 22), (8, 1 << 22))]
    assert kernels == ["push_one_shot", "push_two_shot", "pull_one_shot", "pull_two_shot"]


def test_a_row_of_a_table_overrides_the_rule(tmp_path, monkeypatch):
    pack.record(kernel_for(8, 14336)[0], "comm_all_reduce_pull_two_shot", 1.0, tmp_path / "tuned.csv")
    with monkeypatch.context() as patch:
        patch.setenv("SENNIT_PATH", str(tmp_path))
        pack.reload()
        chosen = [kernel_for(ranks, 14000)[1] for ranks in (8, 4)]
    pack.reload()
    assert chosen == ["pull_two_shot", "push_one_shot"]


@pytest.mark.parametrize(("tokens", "kernel"), [(256, "sm90_two_shot"), (8, "sm90_steps")])
def test_a_row_chooses_between_one_launch_and_two(tmp_path, monkeypatch, tokens, kernel):
    shape = {"dtype": "bf16", "streams": 4, "hidden": 7168, "ranks": 8, "tokens": tokens}
    call = pack.Call("comm.post_pre", shape, target="sm_90a", sm_count=132)
    by_rule = pack.explain(call)["kernel"]
    pack.record(call, f"comm_post_pre_{kernel}", 1.0, tmp_path / "tuned.csv")
    with monkeypatch.context() as patch:
        patch.setenv("SENNIT_PATH", str(tmp_path))
        pack.reload()
        by_row = pack.explain(call)["kernel"]
    pack.reload()
    assert by_rule != by_row == f"comm_post_pre_{kernel}"
