"""Making and removing routes, and what is refused."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
from torch import nn

from sennit import partition

from .support import Ledger, batch, stream_id, transformer


def places(model, device):
    ledger = Ledger(device)
    y = model(batch(device))
    with ledger.watching():
        y.sum().backward()
    return set(ledger.streams_of("gelu_backward"))


def test_a_removed_route_leaves_the_model_as_it_was(device, parts):
    model = transformer(device)
    before, signature = dict(vars(model)), inspect.signature(model.forward)
    handle = partition.route_backward(model, parts[0])
    assert inspect.signature(model.forward) == signature
    assert places(model, device) == {parts[0].stream.stream_id}
    handle.remove()
    handle.remove()
    assert vars(model) == before
    assert places(model, device) == {stream_id(device)}


def test_a_copy_has_its_own_weights_and_no_route(device, parts):
    model, file = transformer(device), io.BytesIO()
    partition.route_backward(model, parts[0])
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert places(other, device) == {stream_id(device)}
        assert other[0].weight.grad is not None
        assert model[0].weight.grad is None


@pytest.mark.parametrize("duplicate", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_uses_its_own_weights_and_has_no_route(duplicate, device, parts):
    layer, x = transformer(device)[0], batch(device)
    before = sorted(vars(layer))
    with partition.route_backward(layer, parts[0]):
        other = duplicate(layer)
        other._parameters = {}
        other.weight, other.bias = torch.zeros_like(layer.weight, requires_grad=True), None
        assert not other(x).any()
        assert "forward" not in vars(other)
        assert "forward" in vars(layer)
    assert sorted(vars(layer)) == before


def test_activations_are_freed_without_the_collector(device, parts):
    model, seen = transformer(device), []
    model[1].mlp[2].register_forward_hook(lambda _, args, y: seen.append(weakref.ref(y)))
    partition.route_backward(model, parts[0])
    gc.disable()
    try:
        model(batch(device))
        model(batch(device)).sum().backward()
        with torch.inference_mode():
            model(batch(device))
        assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()


def test_wrong_arguments_leave_the_model_as_it_was(device, parts):
    model = transformer(device)
    before = dict(vars(model))
    parts[1].release()
    for arguments, error, message in [
        ((model.forward, parts[0]), TypeError, "module: expected a torch.nn.Module"),
        ((nn.ModuleList([model]), parts[0]), ValueError, "module: a ModuleList is never called"),
        ((model, parts[0].stream), TypeError, "partition: expected one that split"),
        ((model, parts[1]), ValueError, "partition: .* was released"),
        ((transformer("meta"), parts[0]), ValueError, "partition: expected one of meta"),
    ]:
        with pytest.raises(error, match=message):
            partition.route_backward(*arguments)
    with pytest.raises(TypeError, match="name: expected a string"):
        partition.route_backward(model, parts[0], name=3)
    with pytest.raises(TypeError, match="partition"):
        partition.tag(16)
    assert vars(model) == before
    with partition.route_backward(model, parts[0]), pytest.raises(ValueError, match="already has a route"):
        partition.route_backward(model, parts[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_partition_of_another_device(parts, other):
    with pytest.raises(ValueError, match=f"partition: expected one of {other}"):
        partition.route_backward(transformer(other), parts[0])
    x = batch(other).requires_grad_()
    with pytest.raises(ValueError, match=f"partition: expected one of {other}"), partition.tag(parts[0]):
        x.sin()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ops_that_no_mode_sees_are_found_or_refused(device, parts):
    model = torch.jit.trace(transformer(device, 1), batch(device), check_trace=False)
    with torch.jit.optimized_execution(False):
        with partition.route_backward(model, parts[0]):
            assert places(model, device) == {parts[0].stream.stream_id}
        with pytest.raises(RuntimeError, match="tag: cannot find all"), partition.tag(parts[0]):
            model(batch(device))
