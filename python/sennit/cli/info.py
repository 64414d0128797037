"""`sennit info`: what a bug report needs. It says all it can, and exits 1 if anything is broken."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from typing import Any

from sennit import pack
from sennit._runtime import native

_OPTIONAL_PACKAGES = ("triton", "transformers")
_SETTINGS = (
    *("SENNIT_", "PYTORCH_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_", "ROC_GLOBAL_CU_MASK", "GPU_MAX_HW_QUEUES"),
)
_PROBE: pack.Shape = {"dtype": "bf16", "streams": 4, "hidden": 7168, "tokens": 4096}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("info", help="show versions, devices, exact targets and packs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    facts = _collect()
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        for label, text in _lines(facts):
            print(f"{label:<13} {text}")
    return 1 if facts["problems"] else 0


def _collect() -> dict[str, Any]:
    installation = pack.describe()
    problems: list[str] = installation["problems"]

    @contextlib.contextmanager
    def attempt(what: str) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            problems.append(f"{what}: {error}")

    versions = {"sennit": native.version(), "python": platform.python_version()}
    torch_gpus = None
    with attempt("the torch ops do not load"):
        import torch

        versions["torch"] = str(torch.__version__)
        importlib.import_module("sennit.mhc")
        torch_gpus = torch.cuda.device_count()
    for package in _OPTIONAL_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)

    devices: list[dict[str, Any]] = []
    with attempt("cpu"):
        devices.append({"device": "cpu", **native.describe(native.Device(native.CPU, 0))._asdict()})
    with attempt("the GPU driver"):
        own = native.gpu_type()
        for index in range(native.device_count(own)):
            info = native.describe(native.Device(own, index))
            versions["driver"] = info.driver
            devices.append({"device": f"cuda:{index}", **info._asdict()})
            if torch_gpus == 0:
                problems.append(f"cuda:{index}: this build of PyTorch does not see it")
            with attempt(f"cuda:{index}"):
                devices[-1]["kernel"] = pack.explain(pack.Call("mhc.post_pre", _PROBE, index))["kernel"]
        if len(devices) < 2 and native.device_count(native.ROCM) > 0:
            problems.append("this machine's GPUs are AMD's, which need a ROCm build of PyTorch")

    return {
        "versions": versions,
        "system": platform.platform(),
        "prefix": str(native.PREFIX),
        "devices": devices,
        "packs": installation["packs"],
        "tables": installation["tables"],
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)},
        "problems": problems,
    }


def _lines(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from facts["versions"].items()
    yield "system", facts["system"]
    yield "prefix", facts["prefix"]
    for device in facts["devices"]:
        unit = (
            "cores" if device["device"] == "cpu" else "CUs" if device["target"].startswith("gfx") else "SMs"
        )
        kernel = f"; a model's boundary runs {device['kernel']}" if device.get("kernel") else ""
        yield device["device"], f"{device['name']} ({device['target']}, {device['sm_count']} {unit}){kernel}"
    for found in facts["packs"]:
        yield "pack", f"{found['path']}: {', '.join(target['target'] for target in found['targets'])}"
    if not facts["packs"]:
        yield "pack", "none, so only the CPU back end runs"
    for table in facts["tables"]:
        yield "table", f"{table['path']}: {table['rows']} rows"
    for name, value in facts["settings"].items():
        yield "setting", f"{name}={value}"
    for problem in facts["problems"]:
        yield "problem", problem
