"""What safety under replay costs the Hopper boundary, against a build without it. It needs nvcc."""

import argparse
import functools
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

import sennit
from sennit import mhc, pack
from sennit.bench import timer
from sennit.bench.mhc.problem import Inputs, Problem

KERNEL = "mhc_sm90_mix_s3"
SHARE = Path(sennit.__file__).parent / "share" / "sennit"
TURNS = 3


def build_unsafe_pack(folder: Path, nvcc: str) -> None:
    """A copy of the shipped pack, in which the boundary is compiled with this folder's Epoch."""
    shutil.copytree(SHARE / "pack", folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    (entry,) = (
        own for target in manifest["targets"] for own in target["objects"] if KERNEL in own["kernels"]
    )
    cubin = folder / entry["file"]
    flags = ["-std=c++20", "-O3", "-cubin", "-gencode", "arch=compute_90a,code=sm_90a"]
    flags += [f"-D{define}" for define in entry["defines"]]
    flags += [f"-I{Path(__file__).parent}", f"-I{SHARE / 'src'}"]
    subprocess.run([nvcc, *flags, SHARE / "src" / entry["source"], "-o", cubin], check=True)
    entry["sha256"] = hashlib.sha256(cubin.read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def call(inputs: Inputs) -> mhc.Boundary:
    return mhc.post_pre(*inputs[:8])


def measure(copies: list[Inputs], path: str) -> tuple[float, mhc.Boundary]:
    os.environ["SENNIT_PATH"] = path
    pack.reload()
    with pack.force("mhc.post_pre", KERNEL):
        calls = [functools.partial(call, inputs) for inputs in copies]
        return timer.measure(calls, copies[0].x.device, seconds=0.01), call(copies[0])


def report(unsafe: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, µs a call")
    print(f"{'H':>5} {'T':>3} {'safe':>6} {'unsafe':>6} {'cost':>6}")
    for hidden in (7168, 5120, 4096):
        for tokens in (1, 16, 64):
            copies = Problem(tokens, hidden).copies(torch.device("cuda"))
            turns = [[measure(copies, path) for path in ("", str(unsafe))] for _ in range(TURNS)]
            torch.testing.assert_close(turns[0][1][1][:5], turns[0][0][1][:5], rtol=0, atol=0)
            ours, without = (statistics.median(turn[side][0] for turn in turns) for side in range(2))
            print(f"{hidden:5} {tokens:3} {ours:6.2f} {without:6.2f} {ours - without:+6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvcc", default="nvcc")
    nvcc = parser.parse_args().nvcc
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        parser.exit(1, "needs a Hopper GPU\n")
    with tempfile.TemporaryDirectory() as folder:
        build_unsafe_pack(Path(folder) / "pack", nvcc)
        report(Path(folder) / "pack")


if __name__ == "__main__":
    main()
