"""Blackwell gets the tuned kernels, and a Hopper can run them with its plans."""

import json
import os
import subprocess
import sys

import pytest

from sennit import pack

from .gpu import need_hopper_kernels

# A B200 and an RTX PRO 6000.
ROOMS = {"sm_100f": (148, 227), "sm_120f": (188, 99)}

LAUNCH = """
import json
from mhc.cases import make_case
from mhc.checks import assert_accurate
from mhc.gpu import rooms_of
from mhc.gradients import assert_gradients_accurate, gradients, make_upstream

for hidden in (768, 2880, 7168):
    case = make_case("cuda", 1301, hidden)
    upstream = make_upstream(case, "post_pre")
    assert_accurate(case, case.run())
    assert_gradients_accurate(case, "post_pre", upstream, gradients(case, "post_pre", upstream))
print(json.dumps([rooms_of(case.run), rooms_of(lambda: gradients(case, "post_pre", upstream))]))
"""


def kernel_for(target, op, dtype, hidden, tokens):
    shape = {"dtype": dtype, "streams": 4, "hidden": hidden, "tokens": tokens}
    return pack.explain(pack.Call(op, shape, target=target, sm_count=ROOMS[target][0]))["kernel"]


@pytest.mark.parametrize("target", ROOMS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("op", ["mhc.post_pre", "mhc.head", "mhc_backward.sums", "mhc_backward.rows"])
def test_any_multiple_of_64_is_tuned(op, dtype, target):
    for tokens in (1, 4096):
        for hidden in (64, 2880, 7168, 65536):
            kernel = kernel_for(target, op, dtype, hidden, tokens)
            assert "_sm90_" in kernel
            assert kernel.endswith("_fp16") == (dtype == "fp16")
        assert "_portable_" in kernel_for(target, op, dtype, 2888, tokens)


@pytest.mark.parametrize(
    ("target", "hidden", "tokens", "kernel"),
    [
        ("sm_100f", 7168, 1, "decode"),
        ("sm_100f", 768, 4096, "mix_solo"),
        ("sm_120f", 4096, 1, "decode_compact"),
        ("sm_120f", 7168, 1, "mix_s3"),
        ("sm_120f", 768, 4096, "mix_s3"),
    ],
)
def test_little_shared_memory_rules_out_what_does_not_fit(target, hidden, tokens, kernel):
    assert kernel_for(target, "mhc.post_pre", "bf16", hidden, tokens) == f"mhc_sm90_{kernel}"


@pytest.mark.parametrize("op", ["mhc.post_pre", "mhc.pre", "mhc.expand_pre", "mhc.head"])
@pytest.mark.parametrize(("hidden", "tokens_an_sm"), [(1024, 2), (1536, 5), (2048, 24)])
def test_a_longer_row_needs_a_larger_batch_for_solo_warps(hidden, tokens_an_sm, op):
    most = tokens_an_sm * ROOMS["sm_100f"][0]
    assert kernel_for("sm_100f", op, "bf16", hidden, most).endswith("_s3")
    assert kernel_for("sm_100f", op, "bf16", hidden, most + 1).endswith("_solo")


def launch_in(room):
    """The variable is read once a process."""
    environment = os.environ | {"SENNIT_MHC_ROOM": room, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", LAUNCH]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=120)


@pytest.mark.gpu
@pytest.mark.parametrize(("sms", "kib"), ROOMS.values(), ids=list(ROOMS))
def test_a_stand_in_has_that_cards_grid_and_shared_memory(sms, kib):
    need_hopper_kernels()
    child = launch_in(f"{sms},{kib}")
    assert child.returncode == 0, child.stderr
    ((blocks, _),), both_passes = json.loads(child.stdout)
    assert blocks == sms
    assert max(shared for _, shared in both_passes) <= kib << 10


@pytest.mark.gpu
def test_a_stand_in_that_no_card_matches_is_refused():
    need_hopper_kernels()
    assert "SENNIT_MHC_ROOM: expected 1 to 2048 SMs, a comma, and 99 to 227 KiB" in launch_in("148").stderr
