"""`sennit bench engine`, with stand-ins for the engines. `.ci/engines` gives vLLM its model."""

import functools
import json
import os
import time

import pytest
import torch

from pack.manifests import packed_kernels
from sennit import cli, pack
from sennit.bench.engine import model, results, suite, trace
from sennit.bench.engine.process import EngineError, Process
from sennit.bench.engine.results import Accuracy, Step
from sennit.bench.engine.trace import IDLE, Kernel
from sennit.bench.machine import Machine

OURS = {"mhc_sm90_post": 1, "fp8_sm90_16x64": 1, "moe_sm90_narrow": 2}
THEIRS = {"mhc_post_tilelang_kernel": 3, "nvjet_tst_64x8": 1}


@pytest.mark.parametrize(
    ("kernels", "waits"),
    [
        ([("a", 0, 4), ("b", 5, 7), ("a", 7, 8)], {"a": 5, IDLE: 1, "b": 2}),
        ([("a", 0, 4), ("dependent", 1, 6), ("next", 2, 9)], {"a": 4, "dependent": 2, "next": 3}),
        ([("a", 0, 9), ("beside", 2, 5), ("b", 9, 10)], {"a": 9, "b": 1}),
        ([("a", 0, 2), ("short", 2, 4), ("long", 2, 8), ("join", 8, 9)], {"a": 2, "long": 6, "join": 1}),
        ([], {}),
    ],
    ids=["a gap", "dependent launch", "another stream", "a fork", "none"],
)
def test_the_critical_path_counts_overlapping_time_once(kernels, waits):
    assert trace.critical_path(Kernel(*each) for each in kernels) == waits


@pytest.mark.parametrize("seed", range(20))
def test_the_critical_path_is_as_long_as_the_step(seed):
    starts, lengths = torch.randint(1, 60, (2, 30), generator=torch.Generator().manual_seed(seed)).tolist()
    kernels = [
        Kernel(str(i), start, start + length // 8)
        for i, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]
    waits = trace.critical_path(kernels)
    assert min(waits.values()) >= 0
    assert sum(waits.values()) == max(each.end for each in kernels) - min(starts)


def test_only_the_gpus_events_are_read():
    events = [
        {"cat": "kernel", "name": "b", "ts": 5, "dur": 2},
        {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "ts": 0, "dur": 9},
        {"name": "process_name", "ph": "M"},
        {"cat": "gpu_memset", "name": "Memset", "ts": 1, "dur": 1},
    ]
    assert trace.kernels_in(events) == [("Memset", 1, 2), ("b", 5, 7)]


@pytest.mark.gpu
def test_a_graphs_kernels_are_recorded():
    x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    x.neg().exp()
    with torch.cuda.graph(graph):
        x.neg().exp()
    first, second = trace.record(graph.replay)
    assert ("neg" in first.name, "exp" in second.name) == (True, True)
    assert first.start < first.end <= second.end


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("mhc_pre_big_fuse_with_norm_tilelang_kernel", "boundary"),
        ("void deep_gemm::sm90_tf32_hc_prenorm_gemm_impl<24u, 16384u>", "boundary"),
        ("_fused_kv_compress_norm_rope_insert_sparse_attn", "attention"),
        ("_fused_inv_rope_fp8_quant_per_head", "attention"),
        ("fused_moe_kernel", "experts' products"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<128u, (deep_gemm::GemmType)1>", "experts' products"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<128u, (deep_gemm::GemmType)0>", "dense FP8 products"),
        ("void vllm::moe::topkGatingSoftplusSqrt<8, 256>", "routing, sorting and sums"),
        ("void per_token_group_quant_8bit_kernel<c10::BFloat16>", "casts"),
        ("nvjet_tst_64x8_64x16_4x1_v_bz_splitK_TNT", "bf16 products"),
        ("Memset (Device)", "the rest"),
    ],
)
def test_vllms_kernels_are_sorted_by_name(name, category):
    assert trace.category_of(name) == category


def test_sennits_kernels_are_sorted_by_their_ops():
    names = packed_kernels("sm_90a")
    if not names:
        pytest.skip("needs a pack for sm_90a")
    found = {}
    for name in names:
        found.setdefault(name.partition("_")[0], set()).add(trace.category_of(name))
    assert found["mhc"] == {"boundary"}
    assert found["fp8"] == {"dense FP8 products", "casts"}
    assert found["moe"] == {"experts' products", "routing, sorting and sums", "bf16 products"}
    (products,) = (op["kernels"] for op in pack.describe()["ops"] if op["name"] == "moe.experts")
    assert {name for name in names if trace.category_of(name) == "experts' products"} == set(products)
    assert trace.parts_served(names) == {"mhc", "linear", "moe"}


def test_the_prompts_are_the_same_in_every_process():
    torch.manual_seed(1)
    first = model.tokens(3, 5)
    torch.manual_seed(2)
    assert model.tokens(3, 5) == first
    assert len({tuple(each) for each in first}) == 3


class Behaving:
    def answer(self):
        print("to the log")
        return os.getpid()

    def fail(self):
        raise MemoryError("out of memory")

    def die(self):
        os._exit(7)

    def hang(self):
        time.sleep(600)


@pytest.mark.parametrize(
    ("method", "message"),
    [("fail", "MemoryError: out of memory"), ("die", "status 7"), ("hang", "no answer")],
)
def test_an_engine_that_fails_dies_or_hangs_gives_an_error(tmp_path, method, message):
    process = Process(Behaving, tmp_path / "log", seconds=120)
    try:
        process.begin("answer")
        pid = process.result()
        process._seconds = 0.2 if method == "hang" else 120
        process.begin(method)
        with pytest.raises(EngineError, match=message):
            process.result()
    finally:
        process.close()
    assert (tmp_path / "log").read_text().startswith("to the log\n")
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


class StandIn:
    """In place of both the process and its engine. Its setup says how it goes wrong."""

    def __init__(self, build, log, seconds, closed):
        *_, self.setup, self.batches = build.args
        self.close = functools.partial(closed.add, str(self.setup))

    def begin(self, method):
        self.result = getattr(self, method)

    def warm_up(self):
        if self.setup.moe_backend == "marlin":
            raise EngineError("the driver is too old")
        shift = {"": 0, "linear": 0.3, "mhc,moe": float("nan")}.get(self.setup.plugins, 0.15)
        return Accuracy([1 + shift, 2 - shift], [1.1 + shift, 2.1 - shift])

    def measure(self):
        kernels = OURS if self.setup.plugins == "all" else THEIRS
        time = {"stock": 6000, "stock, triton": 5000}.get(str(self.setup), 4000)
        steps = [Step("decode", batch, time, len(kernels), kernels) for batch in self.batches]
        return [*steps, Step("prefill", 4000, 10 * time, len(kernels), kernels)]


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Returns the exit status and what was printed, with runs of spaces closed up."""
    machine = Machine("cuda:0", "a stand-in", "sm_90a", 132, 1.0, 1.0, {"vllm": "0.36.0"})
    monkeypatch.setattr(suite, "_survey", lambda _: machine)

    def bench(*arguments):
        closed = set()
        monkeypatch.setattr(suite, "Process", functools.partial(StandIn, closed=closed))
        status = cli.main(["bench", "engine", f"--logs={tmp_path}", *map(str, arguments)])
        printed = capsys.readouterr()
        assert closed or "starting" not in printed.err
        return status, " ".join((printed.out or printed.err).split())

    return bench


def test_the_gain_is_on_the_fastest_stock_engine_that_runs(bench):
    status, printed = bench("--moe-backend", "marlin", "auto", "triton", "--tokens=16")
    assert status == 0
    assert "decode, batch 16 stock stock, triton Sennit, all" in printed
    assert "boundary 4.500 3.750 1.000" in printed
    assert "in all 6.000 5.000 4.000 gain 0.83x 1.00x 1.25x launches 2 2 3" in printed
    assert "stock, marlin failed: the driver is too old (see" in printed
    assert "Sennit, all: log-probabilities are 0.1500 from stock's, and 0.1000 from its own" in printed


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--plugins=linear"], "its log-probabilities are 0.3000 from stock's, and the most is 0.2000"),
        (["--plugins=mhc,moe"], "its log-probabilities are nan from stock's"),
        (["--plugins=moe"], "Sennit launched no kernel for moe"),
        (["--plugins=mhc"], "Sennit launched no kernel for mhc"),
        (["--moe-backend=marlin"], "no stock engine has started"),
    ],
)
def test_an_engine_that_is_wrong_or_is_not_sennit_gets_no_time(bench, tmp_path, arguments, reason):
    status, printed = bench(*arguments, f"--json={tmp_path / 'out.json'}")
    assert (status, reason in printed) == (1, True)
    assert results.read(tmp_path / "out.json").runs[-1].steps == []


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        ([], "DeepSeek-V4-Flash, 43 layers, MXFP4 experts"),
        (["--experts=fp8"], "DeepSeek-V4-Flash, 24 layers, FP8 experts"),
        (["--model=v4.1", "--layers=3"], "DeepSeek-V4.1-Flash, 3 layers, MXFP4 experts"),
        (["--model=glm-5"], "GLM-5.3-Flash, 24 layers, FP8 experts"),
    ],
)
def test_the_title_names_the_model(bench, arguments, title):
    assert f"vLLM 0.36.0: one rank of eight of {title}" in bench(*arguments)[1]


def test_v41s_linear_layers_may_differ_by_their_casts(bench):
    assert "Sennit launched no kernel for linear" in bench("--model=v4.1", "--plugins=linear")[1]


def test_v41_at_its_own_depth_shares_its_caches_as_the_model_does():
    config = model.Model("mxfp4", 40, "v4.1").config()["text_config"]
    assert config["compress_ratios"] == [0] * 2 + [2] * 18 + [1] * 20
    assert config["kv_source_layer_ids"] == [2, 8, 14, 20]
    assert config["index_source_layer_ids"] == [2, 8, 14, 20, 24, 28, 32, 36]


def test_a_saved_run_is_shown_and_drawn_again(bench, tmp_path):
    pytest.importorskip("matplotlib")
    saved, plot = tmp_path / "out.json", tmp_path / "step.svg"
    first = bench(f"--json={saved}")
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    assert bench("--from", saved, f"--plot={plot}") == first
    drawn = plot.read_text("utf-8")
    assert all(text in drawn for text in ("decode, batch 64", "prefill of 4000", "4.00 ms, 1.50", "casts"))

    saved.write_text(json.dumps(json.loads(saved.read_bytes()) | {"version": 2}))
    status, printed = bench("--from", saved)
    assert (status, "'version': 2}, and this release reads" in printed) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plugins=gemm"], "expected 'all', or a list of mhc, linear, moe"),
        (["--plugins="], "--plugins: expected settings that are not empty"),
        (["--tokens=129"], "--tokens: expected batches of up to 128"),
        (["--model=v4.1", "--experts=fp8"], "--experts: expected mxfp4 for v4.1, got fp8"),
        (["--model=v4.1", "--layers=2"], "--layers: expected at least 3 for v4.1, got 2"),
        (["--from", "a", "b"], "--from: expected one file"),
        (["--from", __file__], "expected what `sennit bench engine --json` writes"),
    ],
)
def test_bad_arguments_are_named(bench, arguments, message):
    status, printed = bench(*arguments)
    assert (status, message in printed) == (1, True)


def test_it_says_that_it_needs_a_gpu(capsys):
    assert cli.main(["bench", "engine", "--device=cpu"]) == 1
    assert "needs a GPU" in capsys.readouterr().err
