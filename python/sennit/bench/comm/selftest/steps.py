"""The steps of a report, in order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sennit.bench.comm.selftest import faults, gradients, results, timings
from sennit.bench.comm.selftest.rank import Rank


class Step(NamedTuple):
    about: str
    run: Callable[[Rank], None]


STEPS = {
    "direct": Step("The ranks can reach each other's memory", results.direct_route),
    "collectives": Step("The collectives' bits, in three types and sizes", results.plain_collectives),
    "uneven": Step("`sizes=`, with equal, uneven and idle ranks", results.uneven_collectives),
    "registered": Step("Calls on registered buffers", results.registered_buffers),
    "post_pre": Step(
        "The bits of the sum and then `mhc.post_pre`", partial(results.fused_boundary, "post_pre")
    ),
    "post_pre_sharded": Step(
        "The same, with each rank on its own tokens", partial(results.fused_boundary, "post_pre_sharded")
    ),
    "kernels": Step("Each kernel that a tuned row could choose", results.each_kernel),
    "gradients": Step("Every call's backward pass", gradients.check),
    "replay": Step("A graph of every call, replayed on new inputs", results.replay),
    "distributed": Step("Every call through `torch.distributed`", results.through_distributed),
    "late": Step("A late rank is waited for", faults.late_rank),
    "disagree": Step("Ranks that disagree all get an error", faults.disagreeing_ranks),
    "absent": Step("A rank that never comes is named", faults.absent_rank),
    "time-all_reduce": Step("`all_reduce`", partial(timings.measure, "all_reduce", None)),
    "time-all_gather": Step("`all_gather`", partial(timings.measure, "all_gather", None)),
    "time-reduce_scatter": Step("`reduce_scatter`", partial(timings.measure, "reduce_scatter", None)),
    "time-post_pre": Step("`post_pre`", partial(timings.measure, "post_pre", None)),
    "time-post_pre_sharded": Step("`post_pre_sharded`", partial(timings.measure, "post_pre_sharded", None)),
    "time-post_pre_sharded-fp8": Step(
        "`post_pre_sharded`, gathering FP8 alone", partial(timings.measure, "post_pre_sharded", "1x128")
    ),
}
