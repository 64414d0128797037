"""tools/gpu-report, with a script in place of the Python of a machine that has a GPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from sennit import cli

SCRIPT = Path(__file__).parents[1] / "tools/gpu-report"
STAND_IN = """#!/bin/sh
case "$*" in
  -c*) test -n "$VENDOR" && echo "$VENDOR" ;;
  *"$FAILS"*) echo "FAILED tests/mhc/test_accuracy.py"; exit 1 ;;
  *"$HANGS"*) exec sleep 60 ;;
  *) echo "ran $*" ;;
esac
"""


@pytest.fixture
def report(tmp_path):
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)

    def run(*steps, **settings):
        """The exit status, each step's verdict, and the report."""
        defaults = {
            "VENDOR": "AMD",
            "FAILS": "?",
            "HANGS": "?",
            "PYTHON": str(python),
            "BUILD": str(tmp_path),
        }
        out = tmp_path / "out"
        status = subprocess.call([SCRIPT, out, *steps], env={**os.environ, **defaults, **settings})
        if not out.exists():
            return status, None, None
        lines = [line.split(maxsplit=3) for line in (out / "summary.txt").read_text().splitlines()]
        return status, {step: verdict for step, _, _, verdict in lines}, (out / "report.md").read_text()

    return run


def test_on_an_amd_card_it_tests_and_benchmarks_every_op(report):
    status, verdicts, text = report()
    assert status == 0
    assert {step for step, verdict in verdicts.items() if verdict != "passed"} == {
        "cpp",
        "memcheck",
        "racecheck",
    }
    assert text.startswith("# Sennit on an AMD GPU")
    assert " -m gpu " in text
    commands = [shlex.split(line)[3:] for line in text.splitlines() if line.startswith("ran -m sennit")]
    benchmarks = [
        "mhc",
        "mhc-cast",
        "mhc-sweep",
        "mhc-host",
        "fp8",
        "linear",
        "moe",
        "mhc-backward",
        "comm",
        "partition",
    ]
    assert [words[1] for words in commands[2:]] == benchmarks
    for words in commands:
        assert callable(cli._parser().parse_args(words).run)


def test_on_an_nvidia_card_it_leaves_out_rocms_headers(report):
    assert report("declarations", VENDOR="NVIDIA")[1]["declarations"].startswith("skipped")


def test_a_step_that_fails_or_hangs_is_reported_and_the_rest_still_run(report):
    status, verdicts, text = report(
        "tests", "demo", "info", FAILS="pytest ", HANGS="sennit demo", STEP_SECONDS="1"
    )
    assert (status, verdicts) == (1, {"tests": "FAILED", "demo": "TIMED OUT", "info": "passed"})
    assert "FAILED tests/mhc/test_accuracy.py" in text


def test_it_writes_nothing_without_a_gpu_or_for_an_unknown_step(report):
    assert report(VENDOR="") == (1, None, None)
    assert report("abacus") == (2, None, None)
