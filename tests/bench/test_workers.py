"""The processes that compile peers before they are timed."""

import os

import torch

from sennit.bench import workers

WORKER = """
import os, pathlib
from sennit.bench import workers

def do(device, job):
    if job == "raise":
        raise RuntimeError(job)
    if job == "crash":
        os._exit(1)
    pathlib.Path(__file__).with_name(job).touch()

workers.serve(do)
"""


def test_a_job_that_raises_stops_no_other_and_one_that_crashes_is_named(tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    groups = [["raise", "a.done"], ["b.done", "crash", "c.done"]]
    assert workers.run("worker", torch.device("cpu"), groups) == ["crash"]
    assert sorted(path.stem for path in tmp_path.glob("*.done")) == ["a", "b"]
