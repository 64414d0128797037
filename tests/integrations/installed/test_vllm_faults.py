"""A fault on the device stops vLLM's workers."""

from unittest import mock

import pytest

import sennit
from sennit._runtime import native

from . import vllm_on_cpu as engine

engine.start()

FAULT = "a wait ran out in an earlier Sennit kernel, whose outputs are not valid"


@pytest.fixture
def fault():
    with mock.patch.object(sennit, "check", side_effect=RuntimeError(FAULT)) as check:
        yield check


def test_a_fault_is_raised_after_the_step_has_ended_and_before_its_tokens_leave(fault):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    output = mock.MagicMock()
    output._has_fault = None
    with pytest.raises(RuntimeError, match="a wait ran out"):
        AsyncOutput.get_output(output)
    output.copy_event.synchronize.assert_called_once()


@pytest.mark.parametrize("step", ["execute_model", "execute_dummy_batch", "sample_tokens"])
@pytest.mark.parametrize(("ranks", "error"), [(1, RuntimeError), (2, SystemExit)])
def test_a_fault_on_any_rank_stops_its_next_step(fault, step, ranks, error):
    from vllm.v1.worker.gpu_worker import Worker

    worker = mock.MagicMock()
    worker.parallel_config.world_size = ranks
    with pytest.raises(error):
        getattr(Worker, step)(worker)
    assert not worker.model_runner.mock_calls


@pytest.mark.parametrize(("message", "error"), [(FAULT, SystemExit), ("out of memory", RuntimeError)])
def test_a_fault_that_an_op_raises_within_a_step_stops_the_worker_too(message, error):
    from vllm.v1.worker.gpu_worker import Worker

    assert FAULT.encode() in native.library_path("sennit").read_bytes()
    worker = mock.MagicMock()
    worker.parallel_config.world_size = 2
    worker.model_runner.sample_tokens.side_effect = RuntimeError(message)
    with pytest.raises(error):
        Worker.sample_tokens(worker, None)
