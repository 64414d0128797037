"""The steps in which a rank misbehaves. Each failure uses up a communicator of its own."""

import contextlib
import time

from sennit.bench.comm.selftest.cases import CALLS, SPLITTING, Case, Outputs
from sennit.bench.comm.selftest.rank import Rank

_LATE_SECONDS = 0.1
_TIMEOUTS = {"cpu": 2.0, "cuda": 4.0}  # they bound set-up too, in which a GPU maps its peers' memory


def late_rank(rank: Rank) -> None:
    with rank.communicator() as comm:
        cases = rank.cases(comm)
        for turn, name in enumerate(CALLS):
            case, late = cases.of(name, cases.with_idle_ranks()[0]), turn % rank.world
            rank.meet()
            if rank.index == late:
                time.sleep(_LATE_SECONDS)
            rank.verify(comm, case, f" with rank {late} late")


def disagreeing_ranks(rank: Rank) -> None:
    cases, is_odd = rank.cases(), rank.index == rank.world - 1
    sizes = cases.uneven()
    for name in CALLS:
        others = sizes[::-1] if name in SPLITTING else cases.uneven(2)
        _expect_failure(rank, cases.of(name, others if is_odd else sizes), "ranks disagree")
    _expect_failure(
        rank, cases.of("reduce_scatter" if is_odd else "all_reduce", cases.even()), "ranks disagree"
    )


def absent_rank(rank: Rank) -> None:
    cases, absent = rank.cases(), rank.world - 1
    for name in (CALLS[0], CALLS[-1]) if rank.settings.quick else CALLS:
        case = cases.of(name, cases.uneven())
        _expect_failure(rank, None if rank.index == absent else case, f"rank {absent} did not arrive")


def _expect_failure(rank: Rank, case: Case | None, phrase: str) -> None:
    """A rank with no `case` makes no call."""
    comm = rank.communicator(timeout=_TIMEOUTS[rank.device.type])
    if case is not None:
        outputs: Outputs = ()
        try:
            outputs = case.run(comm)
            rank.finish(comm)
            faults = ["it raised no error"]
        except RuntimeError as error:
            faults = [] if phrase in str(error) else [f"it raised {str(error)!r}"]
        given = [output for output in outputs if output is not None]  # on a GPU, where a call is only queued
        if given and not given[-1].isnan().all():
            faults.append("its result is not NaN")
        rank.note(f"{case.name}, which should fail with {phrase!r}", faults)
    rank.meet()
    with contextlib.suppress(RuntimeError):  # a rank that made no call hears of the failure here
        comm.close()
