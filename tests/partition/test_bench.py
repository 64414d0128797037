"""`sennit bench partition`."""

import json
from unittest import mock

from sennit.bench import machine
from sennit.bench.partition import suite as bench
from sennit.cli import main


def test_it_reports_what_it_timed_and_labels_the_stand_in(device, tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.svg")]
    with mock.patch.object(bench, "_ROUNDS", 1), mock.patch.object(machine, "_CPU_COPY_BYTES", 1 << 20):
        assert (
            main(["bench", "partition", "--device", device, "--tokens", "16", "--hidden", "128", *files]) == 0
        )
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    on_a_gpu = [bench.BESIDE, bench.BESIDE, bench.RETILED] if device == "cuda" else []
    assert [row["timed"] for row in rows] == [bench.ROUTING, *on_a_gpu]
    assert all(row["change"] == row["routed_milliseconds"] / row["plain_milliseconds"] - 1 for row in rows)
    assert "stand-in" in capsys.readouterr().out
    assert bench.ROUTING in (tmp_path / "out.svg").read_text()
