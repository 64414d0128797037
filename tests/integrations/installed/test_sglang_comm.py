"""`SENNIT_PLUGINS=comm` in SGLang on two ranks: the calls that it serves, and when it stands aside."""

import contextlib
from unittest import mock

import pytest
import torch

import sennit
from moe.checks import BOUND
from sennit.integrations import _report

from .. import trials
from . import sglang_on_cpu as engine
from .checkpoint import CHECKPOINTS, HIDDEN


@contextlib.contextmanager
def on_rank(rank, folder, **arguments):
    """Yields the tensor-parallel group, the model and what Sennit logged."""
    engine.start()
    from sglang.srt.distributed import parallel_state
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import process_model_config

    with (
        engine.loaded(folder, rank, tp_size=2, **arguments) as model,
        mock.patch.object(parallel_state, "_is_cpu", True),  # its torch ops are for GPUs
        mock.patch.object(parallel_state, "is_shm_available", return_value=False),
        mock.patch.object(_report, "logger") as logger,
    ):
        runner = mock.MagicMock(model=model, model_config=process_model_config())
        ModelRunner.load_model(runner)
        report = logger().info.call_args.args[0]
        ModelRunner.load_model(runner)  # as for a draft model
        assert "tp group" not in logger().info.call_args.args[0]
        yield parallel_state._TP, model, report


def rows(count, rank):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(rank)).bfloat16()


def calls(rank, folder):
    def served(call):
        """Sennit's calls for it, once its result is known to be that of SGLang alone."""
        with trials.counted() as counts:
            got = call()
        with mock.patch.object(ours, "limits", {}):
            torch.testing.assert_close(got, call(), rtol=0, atol=0)
        return dict(counts)

    def scatter_and_gather(count):
        """In place, as under data-parallel attention."""
        whole = rows(count, rank)
        group.reduce_scatter_tensor(whole.chunk(2)[rank], whole)
        group.all_gather_into_tensor(whole, whole.chunk(2)[rank].clone())
        return whole

    with trials.quick(), on_rank(rank, folder) as (group, model, report):
        ours, x, sizes = group.sennit_verdict.collectives, rows(6, rank), [0, 6]
        assert served(lambda: group.all_reduce(x.clone())) == {"all_reduce": 1}
        assert served(lambda: group._all_reduce_out_place(x, "auto")) == {"all_reduce": 1}
        assert served(lambda: scatter_and_gather(6)) == {"all_gather": 1, "reduce_scatter": 1}
        assert not served(lambda: [group.all_reduce(rows(257, rank)), group.all_reduce(x.int())])
        assert not served(lambda: scatter_and_gather(258))
        with mock.patch.object(group, "_can_use_flashinfer_allreduce", return_value=True):
            assert not served(lambda: group.all_reduce(x.clone()))

        assert served(lambda: group.all_gatherv([x, x.int()], [6, 6])) == {"all_gather": 2}
        assert served(lambda: group.reduce_scatterv(x)) == {"reduce_scatter": 1}
        output, own = torch.empty_like(x), x[: sizes[rank]]  # Gloo has no uneven calls to compare with
        assert group.all_gatherv(own, sizes, output)[0] is output
        assert torch.equal(output, rows(6, 1))
        assert torch.equal(group.reduce_scatterv(x, sizes=sizes), (rows(6, 0) + rows(6, 1))[: sizes[rank]])

        with trials.counted() as counts:
            assert engine.moe_error(model, CHECKPOINTS["V4"].moe_case()) < 2 * BOUND
        assert counts == {"all_reduce": 1}
    assert not hasattr(ours, "comm")
    return report


def test_the_groups_calls_are_served_up_to_their_limit(on_two_ranks, tmp_path):
    for report in on_two_ranks(calls, engine.write(CHECKPOINTS["V4"], tmp_path)):
        for kind in ("all-reduce", "all-gather", "reduce-scatter"):
            assert report.count(f"Sennit serves the tp group's {kind} up to 256 KiB") == 1


def aside(rank, folder, reason):
    cause = trials.obstacles(rank)[reason]
    with trials.quick(), cause(), on_rank(rank, folder) as (group, _, report), trials.counted() as counts:
        sennit.check()
        assert torch.equal(group.all_reduce(rows(3, rank)), rows(3, 0) + rows(3, 1))
        assert not counts
        return report


@pytest.mark.parametrize("reason", ["differs", "slower", "another machine"])
def test_it_stands_aside_on_every_rank_and_says_why(on_two_ranks, tmp_path, reason):
    first, second = on_two_ranks(aside, engine.write(CHECKPOINTS["V4"], tmp_path), reason)
    trials.assert_stood_aside(first, second, reason)


def test_the_hooks_take_what_sglangs_methods_take():
    engine.start()
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    from sennit.integrations.sglang._comm import _Hooks

    for name in _Hooks.METHODS:
        assert trials.parameters(_Hooks, name)[2:] == trials.parameters(GroupCoordinator, name)[1:]
