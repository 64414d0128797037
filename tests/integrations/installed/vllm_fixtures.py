"""Fixtures that have vLLM load a model from disk."""

import contextlib
import logging
from unittest import mock

import pytest

from . import vllm_on_cpu as engine
from .checkpoint import CHECKPOINTS


@pytest.fixture
def load(tmp_path):
    """Returns the configuration, the model, the kernels to compile and what Sennit logged."""
    from vllm.config import set_current_vllm_config

    records, handler, logger = [], logging.Handler(), logging.getLogger("vllm.sennit")
    handler.emit = records.append

    def load(name, **arguments):
        config = engine.configure(CHECKPOINTS[name].write(tmp_path), **arguments)
        stack.enter_context(engine.process_groups(config, tmp_path / "rendezvous"))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        loaded = engine.load(config)
        stack.enter_context(set_current_vllm_config(config))
        (report,) = (each.getMessage() for each in records if "layer" in each.getMessage())
        return config, *loaded, report

    with contextlib.ExitStack() as stack:
        yield load


@pytest.fixture
def unloaded():
    """vLLM's own back ends need a GPU to prepare their weights."""
    with mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
        yield
