"""The backward pass through the C ABI: the caller's workspace, and what is refused."""

import pytest
import torch

from . import abi
from .cases import DTYPES, OPS, TUNED, bits, each_tier, make_case
from .gpu import copy_late
from .gradients import assert_same_gradients, gradients, make_upstream
from .test_workspace import GUARD, SUCCESS, bytes_on

INVALID_TYPE = 2


class Call:
    """One backward call, whose outputs start poisoned and have guards on both sides."""

    def __init__(self, case, op="post_pre"):
        self.op = op
        self.upstream = make_upstream(case, op)
        self.forward = {name: value for name, value in case.arguments(op).items() if torch.is_tensor(value)}
        self.memory = {
            name: bytes_on(case.x.device, tensor.nbytes + 2 * GUARD) for name, tensor in self.forward.items()
        }
        self.wanted = {
            name: self.memory[name][GUARD:-GUARD].view(tensor.dtype).view(tensor.shape)
            for name, tensor in self.forward.items()
        }
        self.gradients = {f"grad_{name}": tensor for name, tensor in self.wanted.items()}
        for name, tensor in self.upstream.items():
            self.gradients["grad_y" if name == "y" else f"grad_new_{name}"] = tensor
        if op in ("post_pre", "expand_pre"):
            self.forward["new_residual"] = case.run(op).residual
        self.size = abi.workspace_size(case.x.device, case.x.dtype, *case.residual.shape, backward=True)
        self.workspace = bytes_on(case.x.device, self.size)

    def run(self):
        return abi.backward(self.op, self.forward, self.gradients, self.workspace)

    def assert_refused(self, status, name):
        got, message = self.run()
        assert got == status
        assert name in message
        assert all((memory == 0xFF).all() for memory in self.memory.values())


@each_tier
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("tokens", "state"), [(1, 0x00), (43, 0xFF)])
def test_it_writes_its_gradients_and_its_workspace_and_nothing_else(device, op, hidden, tokens, state):
    case = make_case(device, tokens, hidden, shifted=True)
    call = Call(case, op)
    memory = bytes_on(device, call.size + 2 * GUARD, state)
    call.workspace = memory[GUARD:-GUARD]
    assert call.run() == SUCCESS
    expected = gradients(case, op, call.upstream)
    assert_same_gradients(call.wanted, {name: expected[name][: len(g)] for name, g in call.wanted.items()})
    assert (torch.cat([memory[:GUARD], memory[-GUARD:]]) == state).all()
    for memory in call.memory.values():
        assert (torch.cat([memory[:GUARD], memory[-GUARD:]]) == 0xFF).all()


@pytest.mark.gpu
@each_tier
@pytest.mark.parametrize("op", OPS)
def test_an_input_written_by_the_kernel_just_before(op, hidden):
    """The writer releases its dependents before it has written."""
    call = Call(make_case("cuda", 44, hidden, shifted=True), op)
    assert call.run() == SUCCESS
    expected = {name: gradient.clone() for name, gradient in call.wanted.items()}
    for target in (*call.forward.values(), *call.upstream.values()):
        source = target.clone()
        for spoilt in (target, call.workspace, *call.wanted.values()):
            spoilt.zero_()
        copy_late(target, source)
        assert call.run() == SUCCESS
        assert_same_gradients(call.wanted, expected)


@pytest.mark.parametrize(("streams", "hidden"), [(1, 3), (4, 1000), (4, 7168), (4, 65536), (8, 4096)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_workspace_is_bounded_and_never_shrinks(dtype, streams, hidden):
    batches = [*range(70), 200, 1025, 4096, 32768, 1 << 30]
    sizes = [
        abi.workspace_size(torch.device("cuda"), dtype, t, streams, hidden, backward=True) for t in batches
    ]
    assert sizes == sorted(sizes)
    for tokens, size in zip(batches, sizes, strict=True):
        fn = 4 * streams * (streams + 2) * streams * hidden
        assert size <= max(44e6, 1.1 * fn) + tokens * (1000 + 0.08 * streams * hidden * dtype.itemsize)
    assert abi.workspace_size(torch.device("cpu"), dtype, 4096, streams, hidden, backward=True) == 0


def test_no_tokens_write_nothing(device):
    call = Call(make_case(device, 0, TUNED))
    assert call.run() == SUCCESS
    assert (bits(call.wanted["fn"]) == -1).all()


@pytest.mark.parametrize("fault", ["shape", "type", "stride"])
def test_each_wrong_gradient_is_refused_by_name(device, fault):
    call = Call(make_case(device, 3, 64, shifted=True))
    right = call.gradients
    for name, tensor in right.items():
        wrong = {
            "shape": tensor[1:].clone(),
            "type": tensor.half(),
            "stride": tensor.new_empty(*tensor.shape, 2)[..., 0],
        }[fault]
        call.gradients = right | {name: wrong}
        call.assert_refused(INVALID_TYPE if fault == "type" else abi.INVALID_VALUE, f"{name}: ")


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("post_pre", "grad_pre_mix"),
        ("pre", "grad_x"),
        ("pre", "grad_new_residual"),
        ("expand_pre", "grad_residual"),
        ("post", "grad_y"),
        ("post", "grad_fn"),
        ("head", "grad_new_comb_mix"),
    ],
)
def test_a_gradient_of_what_the_op_lacks_is_refused(op, name):
    call = Call(make_case("cpu", 3, 64), op)
    call.gradients[name] = Call(make_case("cpu", 3, 64, shifted=True)).gradients[name]
    call.assert_refused(abi.INVALID_VALUE, f"{name}: expected none")


def test_overlaps_and_missing_arguments_are_refused(device):
    case = make_case(device, 3, 64)
    call = Call(case)
    call.gradients["grad_residual"] = call.gradients["grad_new_residual"]
    call.assert_refused(abi.INVALID_VALUE, "grad_residual")
    call = Call(case)
    del call.forward["new_residual"]
    call.assert_refused(abi.INVALID_VALUE, "new_residual")
    call.forward = None
    call.assert_refused(abi.INVALID_VALUE, "forward")


@pytest.mark.gpu
@each_tier
def test_a_short_workspace_is_refused(hidden):
    call = Call(make_case("cuda", 9, hidden))
    call.workspace = call.workspace[:-1]
    call.assert_refused(abi.INVALID_VALUE, "workspace")
