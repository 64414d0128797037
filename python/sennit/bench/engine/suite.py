"""The engines start side by side, which shares the wait for their compilers, and are timed in turn."""

import argparse
import contextlib
import functools
import importlib.metadata
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from sennit.bench import machine, report
from sennit.bench.engine import results, summary
from sennit.bench.engine.model import Model, choose
from sennit.bench.engine.process import EngineError, Process
from sennit.bench.engine.results import Results, Run, Setup
from sennit.bench.engine.vllm import MOST_BATCH, Engine
from sennit.integrations import _plugins

_BATCHES = (1, 16, 64)


def run(args: argparse.Namespace) -> int:
    batches = sorted(set(args.tokens or _BATCHES))
    if batches[-1] > MOST_BATCH:
        raise ValueError(f"--tokens: expected batches of up to {MOST_BATCH}, got {batches[-1]}")
    if not all(map(_plugins.parse, args.plugins)):
        raise ValueError("--plugins: expected settings that are not empty, since stock always runs")
    setups = [*(Setup(moe_backend=each) for each in args.moe_backend), *map(Setup, args.plugins)]
    model, here = choose(args.model, args.experts, args.layers), _survey(args.device)
    found = Results(f"vLLM {here.versions['vllm']}: {model}", here, list(map(Run, dict.fromkeys(setups))))
    logs = args.logs or Path(tempfile.mkdtemp(prefix="sennit-bench-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"starting {len(found.runs)} engines, whose logs are in {logs}", file=sys.stderr)
    for each in _measure(found, model, batches, logs, args.timeout):
        print(f"{each.setup}: {each.failure or 'timed'}", file=sys.stderr)
        if args.json:  # after each engine, so that a run cut short keeps what it has measured
            results.write(found, args.json)
    return _present(found, args.plot)


def show_saved(args: argparse.Namespace) -> int:
    if len(args.saved) > 1:
        raise ValueError("--from: expected one file, since only engines of one run can be compared")
    return _present(results.read(args.saved[0]), args.plot)


def _survey(name: str | None) -> machine.Machine:
    device = machine.choose_device(name)
    if device.type != "cuda":
        raise ValueError("this benchmark needs a GPU")
    if device.index:
        raise ValueError("--device: vLLM takes the first GPU, so choose another with CUDA_VISIBLE_DEVICES")
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        release = _plugins.plugin_for("vllm").releases[-1]
        raise ImportError(f"this benchmark needs vLLM: run `pip install vllm=={release}`") from None
    here = machine.survey(device)
    here.versions["vllm"] = version
    return here


def _measure(
    found: Results, model: Model, batches: Sequence[int], logs: Path, seconds: float
) -> Iterator[Run]:
    """Fills in each run, and yields it when it is complete."""
    with contextlib.ExitStack() as stack:
        engines = []
        for each in found.runs:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            log = logs / f"{str(each.setup).replace(', ', '-')}.log"
            process = Process(functools.partial(Engine, folder, model, each.setup, batches), log, seconds)
            stack.callback(process.close)
            process.begin("warm_up")
            engines.append((each, process, log))
        for each, process, log in engines:
            with _ending_on_failure(each, process, log):
                each.accuracy = process.result()
                if each.setup.plugins:  # which come after the stock engines
                    casts = "linear" in _plugins.parse(each.setup.plugins)
                    allowance = model.family.cast_allowance if casts else 0
                    _refuse(results.inaccuracy(each.accuracy, found.reference, allowance))
        for each, process, log in engines:
            if not each.failure:
                with _ending_on_failure(each, process, log):
                    process.begin("measure")
                    steps = process.result()
                    _refuse(results.misattribution(each.setup, steps))
                    each.steps = steps
            yield each


def _refuse(reason: str | None) -> None:
    if reason:
        raise EngineError(reason)


@contextlib.contextmanager
def _ending_on_failure(each: Run, process: Process, log: Path) -> Iterator[None]:
    """An engine that has hung must not share the GPU with one that is being timed."""
    try:
        yield
    except EngineError as error:
        each.failure = f"{error} (see {log})"
        process.close()


def _present(found: Results, plot: Path | None) -> int:
    summary.show(found, report.console())
    if plot and found.timed:
        from sennit.bench.engine.plot import draw  # Matplotlib is optional

        draw(found, plot)
    return 0 if found.succeeded else 1
