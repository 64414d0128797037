"""SGLang's experts on two ranks, whose sums meet over Gloo."""

import pytest

from moe.checks import BOUND

from . import sglang_on_cpu as engine
from .checkpoint import CHECKPOINTS, EXPERTS


def run(rank, folder, name, ep_size):
    engine.start()
    with engine.loaded(folder, rank, tp_size=2, ep_size=ep_size) as model:
        experts = engine.moe_block(model).experts
        error = engine.moe_error(model, CHECKPOINTS[name].moe_case())
        return type(experts.quant_method).__name__, len(experts.w13_weight), error


@pytest.mark.parametrize("ep_size", [1, 2], ids=["by width", "by experts"])
@pytest.mark.parametrize("name", ["V4", "V4 base", "V4.1"])
def test_the_ranks_parts_add_up(on_two_ranks, tmp_path, name, ep_size):
    for method, experts, error in on_two_ranks(run, engine.write(CHECKPOINTS[name], tmp_path), name, ep_size):
        assert (method, experts) == ("SennitMoEMethod", EXPERTS // ep_size)
        assert error < 2 * BOUND  # each rank rounds its part, and then the sum is rounded
