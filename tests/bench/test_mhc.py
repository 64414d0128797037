"""The benchmark must time only right answers, and its baselines must compute the same boundary."""

import os
import subprocess
import sys
import time
import weakref
from unittest import mock

import pytest
import torch

from integrations.calls import Launches
from sennit import cli, mhc
from sennit.bench import foreign, timer
from sennit.bench.comparison import Comparison
from sennit.bench.machine import Machine, survey
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc import suite, sweep
from sennit.bench.mhc.problem import Problem
from sennit.bench.mhc_backward import training
from sennit.bench.report import Report, Result, Row

CPU = torch.device("cpu")
TOLERANCES = {"residual": 4e-3, "mixes": 1e-4, "y": 6e-3, "y_fp8": 4e-2}
VARIANTS = [(False, None), (True, "1x128"), (False, "1x32")]


def measure(function, problem, device=CPU, **tolerances):
    comparison = Comparison(device, problem.copies(device), mhc_problem.errors)
    return comparison.measure(lambda: (function, None), TOLERANCES | tolerances)


def test_the_floor_counts_the_least_traffic():
    assert Problem(4096, 7168).bytes_moved == 20 * 4096 * 7168 + 384 * 7168
    assert Problem(4096, 7168, quant="1x128").bytes_moved == 21 * 4096 * 7168 + 384 * 7168


@pytest.mark.parametrize("cold", [False, True])
def test_a_foreign_kernel_runs_before_each_call_and_its_time_is_taken_off(monkeypatch, cold):
    here, sweep = survey(CPU), mock.Mock(wraps=foreign.sweeper(CPU))
    monkeypatch.setattr(foreign, "sweeper", lambda _device: sweep)

    def count_kernels(calls, _device):
        sweep.reset_mock()
        with Launches() as launches, mock.patch.object(torch, "neg", wraps=torch.neg) as neg:
            calls[0]()
        assert (neg.call_count, sweep.call_count) == (1, cold)
        return lambda _seconds: 2 + 5 * launches.counts["post_pre"]

    monkeypatch.setattr(timer, "prepare", count_kernels)
    row = suite.measure(Problem(3, 256), here, after_foreign=not cold, cold=cold)
    assert {name: result.microseconds for name, result in row.results.items()} == {"sennit": 5}


def test_a_benchmark_that_cannot_sweep_refuses_to(capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", "linear", "--cold"])
    assert "argument --cold: it is for mhc, and not for linear" in capsys.readouterr().err


@pytest.mark.parametrize(("shifted", "quant"), VARIANTS)
def test_the_eager_peer_agrees_with_sennit(shifted, quant):
    inputs = Problem(9, 512, shifted, quant).copies(CPU)[0]
    ours = mhc.post_pre(*inputs[:8], pre_mix=inputs.pre_mix, quant=quant)
    for result in (ours, mhc_problem.eager(inputs)):
        errors = mhc_problem.errors(inputs, result)
        assert ("y_fp8" in errors) == (quant is not None)
        assert all(error <= TOLERANCES[name] for name, error in errors.items()), errors


@pytest.mark.parametrize("shifted", [False, True])
def test_the_compiled_peers_source_has_the_same_gradients(shifted):
    (step,) = training.make_steps(Problem(33, 256, shifted), CPU)
    errors = training.errors(training.exact_gradients(step), training.through(mhc_problem.fusable)(step))
    assert all(error <= 2e-2 for error in errors.values()), errors


@pytest.mark.parametrize("field", mhc.Boundary._fields)
@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_wrong_last_token_gets_no_time(field, value):
    def spoiled(inputs):
        result = mhc_problem.eager(inputs)
        getattr(result, field)[-1] = value
        return result

    result = measure(spoiled, Problem(200, 128, quant="1x128"))
    assert result.microseconds is None
    assert "the error of" in result.failure


def test_a_peer_that_raises_is_reported():
    def broken(inputs):
        raise AssertionError("unsupported architecture")

    assert measure(broken, Problem(1, 128)).failure == "AssertionError: unsupported architecture"


def test_speedups_count_only_shapes_where_both_ran():
    def row(ours, theirs):
        return Row({"T": 1}, 1.0, {"sennit": Result(ours), "peer": Result(theirs)})

    machine = Machine("cpu", "any", "plain", 1, 1e9, 1e9, {})
    report = Report("", machine, [row(1.0, 2.0), row(1.0, 8.0), row(1.0, None)])
    assert report.speedups() == {"peer": {"geometric_mean": pytest.approx(4), "least": 2, "shapes": 2}}
    assert report.succeeded
    report.rows.append(row(None, 1.0))
    assert not report.succeeded


def test_a_peer_may_keep_its_pre_mix_only_in_the_normal_form():
    def secretive(inputs):
        return mhc_problem.eager(inputs)._replace(pre_mix=None)

    assert measure(secretive, Problem(9, 512)).failure is None
    assert measure(secretive, Problem(9, 512, shifted=True)).failure


@pytest.mark.parametrize("change", [1.2, 1 / 1.2])
def test_the_sweep_tells_a_step_from_larger_noise(change):
    spikes = set(range(150, 8192, 600))

    def sample(sizes):
        times = [
            (6 + size / 20) * (change if size > 5000 else 1) * (3 if size in spikes else 1) for size in sizes
        ]
        spikes.clear()
        return times

    curve, steps = sweep.largest_steps(sample, 8192)
    assert (len(curve), curve[149], steps[0]) == (8192, 13.5, 5000)


@pytest.mark.gpu
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("peer", ["vllm", "vllm-cute", "sglang", "tile-kernels", "flashinfer"])
def test_peers_that_are_installed_are_right(peer, shifted):
    machine = survey(torch.device("cuda", torch.cuda.current_device()))
    if obstacle := suite._obstacle(suite.PEERS[peer], machine):
        pytest.skip(obstacle)
    # In a process of its own, since a partly imported engine lasts.
    options = [
        "--peers",
        peer,
        "--tokens",
        "16,200",
        "--hidden",
        "4096",
        "--mode",
        "shifted" if shifted else "normal",
    ]
    assert "failed" not in subprocess.check_output(
        [sys.executable, "-m", "sennit", "bench", *options], text=True
    )


@pytest.mark.gpu
def test_the_portable_kernel_is_timed_when_asked_for():
    machine = survey(torch.device("cuda", torch.cuda.current_device()))
    portable = suite.measure(Problem(16, 1024), machine, ["portable"]).results["portable"]
    assert portable.failure is None
    assert "portable" in portable.config


def test_the_timer_gives_the_median_microseconds_a_call(monkeypatch):
    now = [0.0]
    durations = iter([9, 9, 1, 1, 2, 2, 3, 3, 4, 4, 50, 50])  # the first round warms up

    def call():
        now[0] += next(durations)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert timer.measure([call, call], CPU) == 3e6


def test_a_prepared_timer_keeps_what_its_calls_read(device):
    weight = torch.ones(8, device=device)
    stopwatch, alive = timer.prepare([weight.neg], weight.device), weakref.ref(weight)
    del weight
    assert stopwatch(0) > 0
    assert alive() is not None


@pytest.mark.gpu
def test_the_timer_replays_every_copy_alike():
    device = torch.device("cuda")
    counters = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(3)]
    assert timer.measure([lambda counter=counter: counter.add_(1) for counter in counters], device) > 0
    first, second, third = map(int, counters)
    assert first - 1 == second == third > 5
    assert timer.copies_needed(1 << 20, device) << 20 > torch.cuda.get_device_properties(device).L2_cache_size


@pytest.mark.gpu
@pytest.mark.parametrize(("shifted", "quant"), VARIANTS)
def test_three_launches_are_right(shifted, quant):
    pytest.importorskip("triton")
    from sennit.bench.mhc.peers.three_launches import ThreeLaunches

    for config in (ThreeLaunches(16, 20, 2), ThreeLaunches(64, 3, 2), ThreeLaunches(128, 1, 2)):
        result = measure(config, Problem(70, 1536, shifted, quant), torch.device("cuda"), mixes=5e-3)
        assert result.failure is None


# Triton's interpreter truncates where a GPU rounds to nearest, so its errors are larger.
INTERPRETED = """
import torch
from triton.runtime import interpreter
from sennit.bench.mhc import problem as mhc_problem
from sennit.bench.mhc.peers.three_launches import ThreeLaunches

# Triton 3.6 reads a loop's bound with int() of an array, which NumPy no longer allows.
def patch(tensor, scope, original=interpreter._patch_lang_tensor):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

interpreter._patch_lang_tensor = patch

limits = {"residual": 5e-3, "mixes": 1e-4, "y": 5e-3, "y_fp8": 0.15}
for rows, splits, shifted, quant in [(16, 20, False, None), (64, 3, True, "1x128"), (128, 1, False, "1x32")]:
    inputs = mhc_problem.Problem(17, 1152, shifted, quant).copies(torch.device("cpu"))[0]
    errors = mhc_problem.errors(inputs, ThreeLaunches(rows, splits, 4)(inputs))
    print(errors)
    assert all(error <= limits[name] for name, error in errors.items()), errors
"""


def test_three_launches_are_right_in_the_interpreter():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}  # read when a kernel is defined
    subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, check=True)
