"""The boundaries, with their barrier state set to what no test could wait for."""

from ctypes import byref, c_size_t, c_uint32, c_uint64, sizeof

import pytest
import torch

import sennit

from .cases import TUNED, each_tier, make_case
from .checks import assert_same_bits
from .gpu import capture, cu, editing_argument, has_hopper_kernels, need_hopper_kernels

pytestmark = pytest.mark.gpu

USUAL_TIMEOUT_NS = 10_000_000_000
CLAIMS = (128, 256)  # their offsets in sm90::State, for each parity of the epoch
EPOCH_LENGTH = 4096
SLICE_COUNTERS = 256  # their offset in portable::State


def capture_with_state(case):
    """A graph of the call with a timeout of 50 ms, its outputs, and the address of its state."""
    graph, replayed = capture(case.run, keep=True)
    with editing_argument(graph) as words:
        timeout = list(words).index(USUAL_TIMEOUT_NS)
        words[timeout] = 50_000_000
        return graph, replayed, words[timeout - 2]  # as in the Arguments of both


def write(address, value):
    cu("cuMemcpyHtoD_v2", c_uint64(address), byref(value), c_size_t(sizeof(value)))
    torch.cuda.synchronize()


@each_tier
@pytest.mark.parametrize("tokens", [1, 4096])
def test_work_that_never_comes_is_an_error_and_no_hang(tokens, hidden):
    case = make_case("cuda", tokens, hidden)
    graph, replayed, state = capture_with_state(case)
    # As if a block had claimed the first strand or slice, and died.
    if hidden == TUNED and has_hopper_kernels():
        for claims in CLAIMS:
            write(state + claims, c_uint32(1))
    else:
        write(state + SLICE_COUNTERS, c_uint32(-1))
    graph.replay()
    torch.cuda.synchronize()
    assert replayed.y[0].isnan().all()
    with pytest.raises(RuntimeError, match="a wait ran out"):
        case.run()

    case.redraw()
    graph.replay()
    assert_same_bits(replayed, case.run())
    sennit.check("cuda")


def test_the_epoch_passes_its_wrap_around():
    need_hopper_kernels()
    case = make_case("cuda", 200, 7168)
    graph, replayed, state = capture_with_state(case)
    # The count of arrivals and the epoch each pass 32 bits, and then the count wraps.
    for last in (1 << 32, EPOCH_LENGTH << 32, 1 << 63, 1 << 64):
        write(state, c_uint64(last - 2 * EPOCH_LENGTH))
        for _ in range(4):
            case.redraw()
            graph.replay()
            assert_same_bits(replayed, case.run())
        torch.cuda.synchronize()
