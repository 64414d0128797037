"""Sequences of calls for a group, which can be run, or replayed with new inputs and checked on the GPU."""

import torch

from mhc.cases import make_case

from .groups import MAX_BYTES, capture
from .reference import DTYPES, as_bytes, assert_same_bits, call, draw, expected, in_one_launch, total


class Program:
    def __init__(self, group):
        self.group = group
        self._steps = []  # each rank's input, what a rank does with its own, and what all should get
        self._lent = group.register(
            [torch.empty(MAX_BYTES, dtype=torch.uint8, device=group.device) for _ in group.comms]
        )
        for dtype in DTYPES:  # loads the kernels of _place
            self._place(group.comms[0], torch.ones(8, dtype=dtype, device=group.device))

    def add(self, name, shape, dtype, dim=0, registered=False):
        def body(comm, x):
            return call(comm, name, self._place(comm, x) if registered else x, dim)

        self._add(shape, dtype, body, lambda xs: expected(name, xs, dim))

    def add_boundary(self, tokens, hidden, dtype):
        case = make_case(self.group.device, tokens, hidden, dtype=dtype)

        def body(comm, x):
            with in_one_launch(case):
                return comm.post_pre(**case.but(x=x).arguments("post_pre")).y

        self._add(case.x.shape, dtype, body, lambda xs: [case.but(x=total(xs)).run().y] * len(xs))

    def run_and_check(self):
        assert_same_bits(self.group.run(self._body), self._expected(), "[rank][step]")

    def capture(self, before_step=lambda: None):
        """Returns a function that replays it on new inputs, and counts the wrong bytes of each rank."""
        graphs, outputs = self.group.capture(lambda comm: self._body(comm, before_step))
        wrong = torch.zeros(self.group.world, dtype=torch.int64, device="cuda")

        def compare():
            for count, *pair in zip(wrong, outputs, self._expected(), strict=True):
                ours, right = (torch.cat([as_bytes(tensor) for tensor in side]) for side in pair)
                count += (ours != right).sum()

        with torch.cuda.stream(torch.cuda.Stream()):
            redraw, _ = capture(lambda: [x.normal_() for xs, _, _ in self._steps for x in xs])
            check, _ = capture(compare)
        torch.cuda.synchronize()

        def replay():
            redraw.replay()
            self.group.replay(graphs)
            check.replay()
            return wrong

        replay.outputs = outputs  # keeps their memory
        return replay

    def _add(self, shape, dtype, body, right):
        xs = draw(self.group.world, shape, dtype, self.group.device, seed=len(self._steps))
        self._steps.append((xs, body, right))

    def _place(self, comm, x):
        """Every step overwrites the same registered bytes, so a peer that read them late would show."""
        return torch.mul(x, 1, out=self._lent[comm.rank][: x.nbytes].view(x.dtype).view(x.shape))

    def _body(self, comm, before_step=lambda: None):
        outputs = []
        for xs, body, _ in self._steps:
            before_step()
            outputs.append(body(comm, xs[comm.rank]))
        return outputs

    def _expected(self):
        return list(zip(*(right(xs) for xs, _, right in self._steps), strict=True))
