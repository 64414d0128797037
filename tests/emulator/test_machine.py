"""The emulator itself: it finds the faults that it is there to find."""

import ctypes
import struct
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from . import build, runner

BLOCKS, THREADS = 12, 256


@pytest.fixture(params=[("gfx1250", 32), ("gfx942", 64)], ids=["32 lanes", "64 lanes"])
def run(request):
    target, lanes = request.param

    def run(name, wrong=False, seed=0, resident=3):
        words = torch.zeros(BLOCKS * THREADS + 1, dtype=torch.int32)
        kernel = getattr(build.kernels(target, Path(__file__).with_name("faults.cu")), name)
        argument = struct.pack("PP?", words.data_ptr(), words[-1].data_ptr(), wrong)
        geometry = {"blocks": BLOCKS, "threads": THREADS, "shared_bytes": 4 * THREADS, "lanes": lanes}
        runner.seed(seed)
        runner.run(runner.Launch.of(kernel, argument, resident=resident, **geometry))
        return words[:-1]

    run.lanes = lanes
    return run


def test_the_seed_alone_decides_the_order_of_blocks(run):
    first, again, other = (run("order", seed=seed)[:BLOCKS].tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == list(range(BLOCKS)) != first


def test_a_missing_barrier_gives_a_wrong_answer(run):
    right = torch.arange(BLOCKS * THREADS).view(BLOCKS, THREADS).flip(1).flatten().int()
    assert torch.equal(run("reverse"), right)
    assert not torch.equal(run("reverse", wrong=True), right)


def test_waiting_for_a_block_that_is_not_resident_is_a_deadlock(run):
    right = list(range(1, BLOCKS + 1))
    assert run("chain")[:BLOCKS].tolist() == right
    assert run("chain", wrong=True, resident=BLOCKS)[:BLOCKS].tolist() == right
    with pytest.raises(runner.EmulatorError, match="deadlock"):
        run("chain", wrong=True)


def test_an_exchange_needs_the_whole_wave(run):
    assert run("diverge")[:THREADS].tolist() == [run.lanes] * THREADS
    with pytest.raises(runner.EmulatorError, match="diverges"):
        run("diverge", wrong=True)


@pytest.mark.parametrize(("name", "error"), [("overrun", "past its shared"), ("misalign", "misaligned")])
def test_a_bad_address_is_an_error(run, name, error):
    run(name)
    with pytest.raises(runner.EmulatorError, match=error):
        run(name, wrong=True)


@pytest.mark.parametrize("name", ["mask", "index"])
def test_a_mask_or_an_array_for_32_lanes_is_an_error_at_64(run, name):
    with pytest.raises(runner.EmulatorError, match="past its") if run.lanes == 64 else nullcontext():
        run(name)


@pytest.mark.parametrize(("index", "name"), list(enumerate(("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"), 2)))
def test_fp8_conversions_are_pytorch_s(index, name):
    dtype = getattr(torch, f"float8_{name}")
    machine = build.machine()
    machine.from_fp8.restype, machine.to_fp8.restype = ctypes.c_float, ctypes.c_uint8
    exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    got = torch.tensor([machine.from_fp8(index, code) for code in range(256)])
    torch.testing.assert_close(got, exact, rtol=0, atol=0, equal_nan=True)

    finite = exact[exact.isfinite()].unique()
    ties = (finite[1:] + finite[:-1]) / 2
    values = torch.cat([exact, ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2)])
    codes = [machine.to_fp8(index, ctypes.c_float(value)) for value in values.tolist()]
    got = torch.tensor(codes, dtype=torch.uint8).view(dtype).float()
    torch.testing.assert_close(got, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
