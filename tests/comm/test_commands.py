"""The example and the benchmark under torchrun, and the tables that choose among the kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sennit
from sennit import pack
from sennit.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
SENNIT = Path(sennit.__file__).with_name("__main__.py")


def torchrun(*arguments, options=()):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--start-method", "fork", "--run-path"]  # so that PyTorch is imported once
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, *options, "--nproc-per-node", "2", *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example():
    printed = torchrun(EXAMPLE)
    assert "the same bits on every rank: True" in printed
    assert float(printed.partition("relative difference from one rank: ")[2].split()[0]) < 2e-2


def test_the_benchmark_runs_beside_torch_distributed(tmp_path):
    path = tmp_path / "comm.json"
    printed = torchrun(SENNIT, "bench", "comm", "--device", "cpu", "--bytes", "4096", "--json", path)
    (row,) = json.loads(path.read_text())["rows"]
    assert row["shape"] == {"bytes": 4096, "ranks": 2}
    assert {name for name, result in row["results"].items() if result["microseconds"]} == {
        "sennit",
        "registered",
        "gloo",
    }
    assert printed.count("Against gloo") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter", "post_pre"])
def test_the_benchmark_on_one_gpu(tmp_path, collective):
    table = tmp_path / "tuned.csv"
    options = [
        "--collective",
        collective,
        "--ranks",
        "2",
        "--bytes",
        "4096",
        "--tokens",
        "3",
        "--table",
        str(table),
    ]
    assert main(["bench", "comm", *options]) == 0
    assert [call.op for call in pack.read_calls(table)] == [f"comm.{collective}"]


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
