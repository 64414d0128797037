"""The benchmark runs the engines' files without the engines. They must still choose their fastest kernels."""

import json
import os
import subprocess
import sys

from .engines import folder_of

# TileLang and DeepGEMM only note what is launched.
PROGRAM = """
import json, sys, types, torch
from sennit.bench.mhc.peers import partial_import
from sennit.bench.mhc.peers import engines
from sennit.bench.mhc import problem as mhc_problem

launched, early = [], [False]

class Kernel:
    def __init__(self, function):
        self.name = function.__name__
    def __call__(self, *_, **__):
        launched.append(self.name)
    def compile(self, **_):
        return self

supplied = {"tilelang.jit": lambda function=None, **_: Kernel(function) if function else Kernel}
sys.meta_path.insert(0, partial_import.Importer("tilelang", "", (), supplied))
sys.modules["deep_gemm"] = types.SimpleNamespace(
    get_pdl=lambda: early[-1],
    set_pdl=early.append,
    tf32_hc_prenorm_gemm=lambda *args, **_: launched.append(f"{len(args[2])} splits, early: {early[-1]}"),
)
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(multi_processor_count=132)

found = {}
for peer, shifted in (("vllm", False), ("vllm", True), ("sglang", False)):
    for tokens in (16, 200):
        copies = mhc_problem.Problem(tokens, 4096, shifted).copies(torch.device("cpu"))
        launched = found[f"{peer} {tokens}{' shifted' * shifted}"] = []
        getattr(engines, peer)(copies)(copies[0])
assert sys.modules["vllm.model_executor.kernels.mhc.tilelang_kernels"].ENABLE_PDL and not early[-1]
print(json.dumps(found))
"""


def test_the_engines_choose_as_they_do_on_hopper(tmp_path):
    for engine in ("vllm", "sglang"):  # without their dependencies
        (tmp_path / engine).symlink_to(folder_of(engine) / engine)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env={**os.environ, "PYTHONPATH": path})
    post, last = "mhc_post_tilelang", "mhc_pre_big_fuse_with_norm_tilelang"
    assert json.loads(printed) == {
        "vllm 16": ["mhc_fused_tilelang", last],
        "vllm 200": [post, "33 splits, early: True", last],
        "vllm 16 shifted": ["mhc_fused_tilelang", last],
        "vllm 200 shifted": [post, "16 splits, early: True", last],
        "sglang 16": ["mhc_fused_post_pre_fma_tilelang", last],
        "sglang 200": [post, "33 splits, early: True", last],
    }
