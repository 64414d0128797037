"""vLLM's experts on two ranks, whose tokens and sums meet through Sennit's collectives."""

import pytest
import torch

from fp8.cases import l2_error
from moe.checks import BOUND

from . import vllm_on_cpu as engine
from .checkpoint import CHECKPOINTS, EXPERTS

BY_EXPERTS = {"enable_expert_parallel": True}
SPLITS = {
    "by width": {"tensor_parallel_size": 2},
    "by experts": {"tensor_parallel_size": 2, **BY_EXPERTS},
    "by tokens and experts": {"data_parallel_size": 2, **BY_EXPERTS},
}


def run(rank, folder, name, split):
    with engine.on_rank(rank, folder, **SPLITS[split]) as (config, model, _):
        counts = torch.tensor([6, 3]) if config.parallel_config.data_parallel_size > 1 else None
        case = CHECKPOINTS[name].moe_case(6 if counts is None else int(counts[rank]))
        block = engine.moe_block(model)
        experts = block.experts.routed_experts
        if experts.quant_method.shared_expert is None:  # then it has kernels of vLLM's
            block.shared_experts.forward, case = torch.zeros_like, case.replace(shared=None)
        got = engine.run_moe(config, model, case, counts)
        return len(experts.w13_weight), l2_error(got, case.values())


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_ranks_parts_add_up(on_two_ranks, tmp_path, name, split):
    for experts, error in on_two_ranks(run, CHECKPOINTS[name].write(tmp_path), name, split):
        assert experts == (EXPERTS if split == "by width" else EXPERTS // 2)
        assert error < 2 * BOUND  # each rank rounds its part, and then the sum is rounded
