"""`SENNIT_PLUGINS=comm` in vLLM on two ranks: the calls that it serves, and when it stands aside."""

from unittest import mock

import pytest
import torch

import sennit
from sennit.comm import Communicator

from .. import trials
from . import vllm_on_cpu as engine
from .checkpoint import CHECKPOINTS, HIDDEN

BY_WIDTH = {"tensor_parallel_size": 2}
BY_TOKENS = {"data_parallel_size": 2, "enable_expert_parallel": True}


def rows(count, rank):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(rank)).bfloat16()


def served(group, call):
    """Sennit's calls for it, once its result is known to be that of vLLM's communicator alone."""
    with trials.counted() as counts:
        got = call()
    with mock.patch.object(group.sennit_verdict.collectives, "limits", {}):
        torch.testing.assert_close(got, call(), rtol=0, atol=0)
    return dict(counts)


def tensor_parallel_calls(rank, folder):
    with engine.on_rank(rank, folder, **BY_WIDTH) as (_, _, report):
        from vllm.distributed import get_tp_group
        from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_reduce_scatter

        group, x, large = get_tp_group(), rows(6, rank), rows(258, rank)
        assert served(group, lambda: group.all_reduce(x)) == {"all_reduce": 1}
        for dim in (0, -1):
            assert served(group, lambda: group.all_gather(x, dim)) == {"all_gather": 1}  # noqa: B023
            assert served(group, lambda: group.reduce_scatter(x, dim)) == {"reduce_scatter": 1}  # noqa: B023
        both = served(group, lambda: sp_all_gather(sp_reduce_scatter(x[:5])))
        assert both == {"all_gather": 1, "reduce_scatter": 1}

        assert not served(group, lambda: [group.all_reduce(large), sp_all_gather(sp_reduce_scatter(large))])
        assert not served(group, lambda: [group.all_reduce(x.int()), group.reduce_scatter(x.view(2, 4, -1))])

        group.use_custom_op_call = True  # as on CUDA
        compiled = torch.compile(lambda x: group.all_reduce(x), backend="eager", fullgraph=True, dynamic=True)
        assert served(group, lambda: [compiled(x), compiled(large)]) == {"all_reduce": 1}
        ours = group.sennit_verdict.collectives
    assert not hasattr(ours, "comm")
    return report


def test_the_tensor_parallel_groups_calls_are_served_up_to_their_limit(on_two_ranks, tmp_path):
    for report in on_two_ranks(tensor_parallel_calls, CHECKPOINTS["V4"].write(tmp_path)):
        for kind in ("all-reduce", "all-gather", "reduce-scatter"):
            assert f"Sennit serves the tp group's {kind} up to 256 KiB" in report
        assert "the ep group" not in report


def uneven_calls(rank, folder):
    with engine.on_rank(rank, folder, **BY_TOKENS) as (config, model, report):
        from vllm.distributed import get_dp_group

        group, sizes, x = get_dp_group(), [0, 5], rows(5, rank)
        own = x[: sizes[rank]]
        assert served(group, lambda: group.all_gatherv(own, 0, sizes)) == {"all_gather": 1}
        assert served(group, lambda: group.all_gatherv([own, own.int()], 0, sizes)) == {"all_gather": 2}
        assert not served(group, lambda: group.all_gatherv([own, own.repeat(1, 64)], 0, sizes))
        assert served(group, lambda: group.reduce_scatterv(x, 0, sizes)) == {"reduce_scatter": 1}

        def into_output():
            output = torch.empty_like(own)
            group.reduce_scatterv_into_output(x, output, 0, sizes)
            return output

        assert served(group, into_output) == {"reduce_scatter": 1}
        counts = torch.tensor([6, 3])
        case = CHECKPOINTS["V4"].moe_case(int(counts[rank]))
        engine.moe_block(model).shared_experts.forward = torch.zeros_like  # it has kernels of vLLM's
        moe = served(group, lambda: engine.run_moe(config, model, case, counts))
        assert moe == {"all_gather": 3, "reduce_scatter": 1}  # the tokens, their shares and their ids
        return report


def test_ranks_with_different_numbers_of_tokens_or_none_are_served(on_two_ranks, tmp_path):
    for report in on_two_ranks(uneven_calls, CHECKPOINTS["V4"].write(tmp_path)):
        assert "Sennit serves the dp group's all-gather" in report


def aside(rank, folder, reason):
    engine.start()
    cause = {
        **trials.obstacles(rank),
        "on the batch": lambda: mock.patch("sennit.integrations.vllm._comm.envs", VLLM_BATCH_INVARIANT=True),
    }[reason]
    with cause(), engine.on_rank(rank, folder, **BY_WIDTH) as (_, model, report), trials.counted() as counts:
        from vllm.distributed import get_tp_group

        sennit.check()
        assert torch.equal(get_tp_group().all_reduce(rows(3, rank)), rows(3, 0) + rows(3, 1))
        assert not counts
        assert "forward" not in vars(engine.named(model, "0.attn"))
        return report


@pytest.mark.parametrize("reason", ["differs", "slower", "another machine", "on the batch"])
def test_it_stands_aside_on_every_rank_and_says_why(on_two_ranks, tmp_path, reason):
    first, second = on_two_ranks(aside, CHECKPOINTS["V4"].write(tmp_path), reason)
    trials.assert_stood_aside(first, second, reason)


def test_the_hooks_take_what_vllms_methods_take():
    engine.start()
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    from sennit.integrations.vllm._comm import _Hooks

    for name in _Hooks.METHODS:
        assert trials.parameters(_Hooks, name)[2:] == trials.parameters(CudaCommunicator, name)[1:]


def test_a_communicators_failure_stops_the_worker():
    engine.start()
    from vllm.v1.worker.gpu_worker import Worker

    comm, _absent = Communicator.local(["cpu", "cpu"], timeout=0.01)
    worker = mock.MagicMock()
    worker.parallel_config.world_size = 2
    worker.model_runner.sample_tokens = lambda _: comm.all_reduce(torch.ones(1))
    with pytest.raises(SystemExit) as stopped:
        Worker.sample_tokens(worker, None)
    assert "rank 1 did not arrive" in str(stopped.value.__cause__)
