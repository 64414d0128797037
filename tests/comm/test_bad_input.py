"""Wrong arguments are refused by name, with nothing written."""

import pytest
import torch

from mhc.cases import make_case
from sennit.comm import Communicator

REFUSALS = {
    "not a tensor": (lambda c, x, out: c.all_reduce([1.0]), TypeError, "x"),
    "integers": (lambda c, x, out: c.all_reduce(x.long(), out=out), TypeError, "x"),
    "sparse": (lambda c, x, out: c.all_reduce(x.to_sparse(), out=out), TypeError, "x"),
    "no dimensions": (lambda c, x, out: c.all_gather(x[0, 0]), ValueError, "x"),
    "dim too large": (lambda c, x, out: c.all_gather(x, 2), ValueError, "dim"),
    "dim too small": (lambda c, x, out: c.reduce_scatter(x, -3), ValueError, "dim"),
    "dim a float": (lambda c, x, out: c.all_gather(x, 0.0), TypeError, "dim"),
    "uneven split": (lambda c, x, out: c.reduce_scatter(x, 1), ValueError, "x"),
    "sizes a number": (lambda c, x, out: c.all_gather(x, sizes=4), TypeError, "sizes"),
    "sizes a set": (lambda c, x, out: c.reduce_scatter(x, sizes={1, 3}), TypeError, "sizes"),
    "sizes a tensor": (lambda c, x, out: c.all_gather(x, sizes=torch.tensor([4, 4])), TypeError, "sizes"),
    "sizes of floats": (lambda c, x, out: c.reduce_scatter(x, sizes=[1.0, 3.0]), TypeError, "sizes"),
    "too few sizes": (lambda c, x, out: c.reduce_scatter(x, sizes=[4], out=out), ValueError, "sizes"),
    "no sizes": (lambda c, x, out: c.all_gather(x, sizes=[]), ValueError, "sizes"),
    "a negative size": (lambda c, x, out: c.reduce_scatter(x, sizes=[5, -1]), ValueError, "sizes"),
    "a vast size": (lambda c, x, out: c.all_gather(x, sizes=[4, 2**70]), ValueError, "sizes"),
    "sizes of another sum": (lambda c, x, out: c.reduce_scatter(x, sizes=[1, 2]), ValueError, "x"),
    "x not its own size": (lambda c, x, out: c.all_gather(x, sizes=[1, 3], out=out), ValueError, "x"),
    "sizes along no dim": (lambda c, x, out: c.all_gather(x, 2, sizes=[4, 4]), ValueError, "dim"),
    "out's shape": (lambda c, x, out: c.all_gather(x, out=out), ValueError, "out"),
    "out's type": (lambda c, x, out: c.all_reduce(x.half(), out=out), TypeError, "out"),
    "out a list": (lambda c, x, out: c.all_reduce(x, out=[]), TypeError, "out"),
    "out overlaps x": (lambda c, x, out: c.all_reduce(out[:3], out=out[1:]), ValueError, "out"),
    "out expanded": (lambda c, x, out: c.all_reduce(x, out=out[:1].expand(4, 3)), ValueError, "out"),
    "past max_bytes": (lambda c, x, out: c.all_reduce(x.repeat(99, 1)), RuntimeError, "x"),
    "register a list": (lambda c, x, out: c.register([]), TypeError, "tensor"),
    "register meta": (lambda c, x, out: c.register(x.to("meta")), ValueError, "tensor"),
}


@pytest.mark.parametrize("what", REFUSALS)
def test_a_wrong_call(make_group, device, what):
    wrong, kind, name = REFUSALS[what]
    group = make_group(device, 2, max_bytes=1024)
    x, out = torch.ones(4, 3, device=device), torch.zeros(4, 3, device=device)
    for comm in group.comms:
        with pytest.raises(kind, match=rf"^{name}: |overlaps {name}"):
            wrong(comm, x, out)
    assert not out.any()
    assert all(total.eq(2).all() for total in group.run(lambda comm: comm.all_reduce(x)))


def test_a_wrong_boundary(make_group, device):
    case, comm = make_case(device, 2, 1024), make_group(device, 2).comms[0]
    with pytest.raises(ValueError, match=r"^fn: "):
        comm.post_pre(**case.but(fn=case.fn[:5]).arguments("post_pre"))


@pytest.mark.gpu
def test_a_tensor_on_another_device(make_group):
    for own, other in (("cpu", "cuda"), ("cuda", "cpu")):
        with pytest.raises(ValueError, match=r"^x: expected it on"):
            make_group(own, 2).comms[0].all_reduce(torch.ones(3, device=other))


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"max_bytes": -1}, ValueError),
        ({"max_bytes": 2**31}, ValueError),
        ({"max_bytes": 1e6}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "long"}, TypeError),
        ({"device": "meta"}, ValueError),
        ({"group": "world"}, TypeError),
        ({"group": None}, ValueError),
    ],
    ids=str,
)
def test_wrong_settings(settings, kind):
    with pytest.raises(kind, match=f"^{next(iter(settings))}: "):
        Communicator(**settings)


@pytest.mark.parametrize("count", [0, 9])
def test_a_local_group_of_a_wrong_size(count):
    with pytest.raises(ValueError, match=r"^devices: "):
        Communicator.local(["cpu"] * count)


def test_a_closed_communicator(device):
    (comm,) = Communicator.local([device])
    comm.close()
    comm.close()
    with pytest.raises(ValueError, match="closed"):
        comm.all_reduce(torch.ones(3, device=device))


def test_a_call_with_out_has_no_backward_pass():
    with Communicator.local(["cpu"])[0] as comm, pytest.raises(NotImplementedError, match="backward"):
        comm.all_reduce(torch.ones(3, requires_grad=True), out=torch.empty(3)).sum().backward()
