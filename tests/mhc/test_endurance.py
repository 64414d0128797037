"""Long runs and vast batches. `-m "not endurance"` leaves them out."""

from collections import deque

import pytest
import torch

from .cases import PER_TOKEN, Result, each_form, make_case
from .checks import assert_accurate
from .gpu import capture, next_turn

pytestmark = [pytest.mark.gpu, pytest.mark.endurance]

VARIANTS = 61
BETWEEN_LOOKS = 100  # replays, after which the neighbour's queue is filled up


def changing_replays(tokens, hidden, shifted):
    """A graph that checks one call and changes its inputs, the memory that it uses, and its counts."""
    case = make_case("cuda", VARIANTS * tokens, hidden, shifted=shifted)
    expected = case.run()  # of every variant at once, which batch invariance allows
    assert_accurate(case, expected)
    names = [name for name in PER_TOKEN if getattr(case, name) is not None]
    tensors = [*(getattr(case, name) for name in names), *expected[:5]]
    columns = [tensor.view(VARIANTS, -1).view(torch.long) for tensor in tensors]
    widths = [column.shape[1] for column in columns]
    table, input_words = torch.cat(columns, 1), sum(widths[: len(names)])

    live = table[0].clone()
    live[input_words:] = -1
    parts = zip(live.split(widths), tensors, strict=True)
    views = [part.view(like.dtype).view(tokens, *like.shape[1:]) for part, like in parts]
    current, out = case.but(**dict(zip(names, views, strict=False))), Result(*views[len(names) :])
    counts = torch.zeros(1 + min(128, len(live) // 1024), dtype=torch.long, device="cuda")

    def turn():
        current.run(out=out)
        next_turn(live, table, input_words, counts)

    turn()  # loads the checker
    return capture(turn)[0], (table, case, live), counts


class Neighbour:
    """Keeps another stream busy with kernels that take SMs, and with some that fill the memory's queues."""

    def __init__(self):
        self.square = torch.randn(512, 512, dtype=torch.bfloat16, device="cuda")
        self.ballast = torch.zeros(1 << 20, device="cuda")
        self.stream, self.queued = torch.cuda.Stream(), deque()
        with torch.cuda.stream(self.stream):
            self.chores()  # cuBLAS sets itself up
        self.graph, _ = capture(self.chores, self.stream)

    def chores(self):
        for _ in range(200):
            self.square @ self.square
            self.ballast.add_(1)

    def fill_up(self):
        while self.queued and self.queued[0].query():
            self.queued.popleft()
        with torch.cuda.stream(self.stream):
            while len(self.queued) < 16:
                self.graph.replay()
                self.queued.append(self.stream.record_event())


# The most replays go to the smallest call, or they would take minutes.
@pytest.mark.parametrize(
    ("replays", "tokens", "hidden", "shifted"),
    [(1_000_000, 3, 4096, False), (50_000, 17, 7168, True), (10_000, 200, 5120, False)],
)
def test_replays_beside_a_busy_neighbour_give_no_mismatch(replays, tokens, hidden, shifted):
    graph, (table, *_held), counts = changing_replays(tokens, hidden, shifted)
    neighbour = Neighbour()
    for _ in range(replays // BETWEEN_LOOKS):
        neighbour.fill_up()
        for _ in range(BETWEEN_LOOKS):
            graph.replay()
    neighbour.stream.synchronize()  # before its memory can be anyone else's
    assert counts[:2].tolist() == [0, 1 + replays]

    table[:, -1] ^= 1  # the check would have noticed
    graph.replay()
    assert counts[0].item() == 1


@each_form
def test_131072_tokens_are_right_to_the_last(shifted):
    tokens, hidden = 131072, 7168
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 * tokens * hidden + (6 << 30):
        pytest.skip("too little free GPU memory")
    case = make_case("cuda", tokens, hidden, shifted=shifted)
    assert_accurate(case, case.run())  # on a GPU that holds every token to the bound
    del case
    torch.cuda.empty_cache()
