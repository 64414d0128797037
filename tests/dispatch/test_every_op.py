"""What each op must do above its back end. An op is tested here from the day that it is registered."""

import pytest
import torch
from torch.autograd import forward_ad

from .walk import Call, each_op

# tests/mhc has their values, and test_derivatives.py their FP8 outputs.
DIFFERENTIABLE = {f"sennit_mhc_{name}" for name in ("post_pre", "pre", "expand_pre", "post", "head")}
# tests/comm has these.
DIFFERENTIABLE |= {f"sennit_comm_{name}" for name in ("all_reduce", "all_gather", "reduce_scatter")}
DIFFERENTIABLE |= {"_collective", "_post_pre_sharded_separately"}


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str)
def test_each_output_has_a_gradient_for_each_input_or_refuses_one(op, dtype):
    for place in Call(op).read:
        source = torch.ones(2, 3, requires_grad=True)
        for output in Call(op, dtype).run({place: source}):
            assert output.requires_grad
            if op._opname not in DIFFERENTIABLE:
                with pytest.raises(NotImplementedError, match="has no backward pass"):
                    torch.autograd.grad(output, source, torch.ones_like(output), retain_graph=True)


@each_op
def test_a_tangent_is_refused_before_anything_runs(op):
    call = Call(op)
    with forward_ad.dual_level():
        for place in call.places:
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                call.run({place: forward_ad.make_dual(torch.ones(2, 3), torch.ones(2, 3))})
        assert call.seen is None
        call.run()
    assert call.seen is not None


@each_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_learns_of_each_tensor_that_is_filled_and_of_no_other(op, mode):
    call = Call(op)
    with mode():
        call.run()
    assert [place for place in call.places if call.tensors[place]._version != 0] == call.written


@each_op
def test_a_leaf_that_requires_grad_is_not_filled(op):
    call, leaf = Call(op), torch.ones(2, 3, requires_grad=True)
    for place in call.written:
        for given in (leaf, leaf[:]):
            with pytest.raises(RuntimeError, match=f"{call.parameters[place].name}: .* got a leaf"):
                call.run({place: given})
    assert call.seen is None


LAZY = {
    "negated": lambda: torch._neg_view(torch.full((2, 3), 5.0)),
    "conjugated": lambda: torch.full((2, 3), 5j).conj(),
    "zero": lambda: torch._efficientzerotensor((4, 3))[1:3],
}


@each_op
@pytest.mark.parametrize("kind", LAZY)
def test_the_back_end_gets_a_lazy_tensors_values(op, kind):
    call = Call(op)
    for place in call.read:
        call.run({place: LAZY[kind]()})
        seen = call.seen[place]
        assert (seen.is_neg(), seen.is_conj(), seen._is_zerotensor()) == (False, False, False)
        assert seen.tolist() == [[{"negated": -5, "conjugated": -5j, "zero": 0}[kind]] * 3] * 2


@each_op
def test_lazy_outputs_all_get_their_values_or_are_refused(op):
    call = Call(op)
    negated = {place: LAZY["negated"]() for place in call.written}
    call.run(negated)
    assert all(tensor.eq(2).all() for tensor in negated.values())
    for place in call.written:
        with pytest.raises(RuntimeError, match=f"{call.parameters[place].name}: .* got a zero tensor"):
            call.run({place: LAZY["zero"]()})


@each_op
def test_vmap_gives_each_entry_its_call(op):
    call = Call(op)
    places = [*call.read[:1], *call.written]
    batches = [torch.arange(30.0).view(5, 2, 3) for _ in places]
    outputs = torch.vmap(lambda *given: (*call.run(dict(zip(places, given, strict=True))), given[0]))(
        *batches
    )
    assert all(output.shape == (5, 2, 3) for output in outputs)
    assert torch.equal(call.seen[places[0]], batches[0][-1])
    assert all(batch.eq(2).all() for batch in batches[len(call.read[:1]) :])
    if call.written and call.read:
        with pytest.raises(RuntimeError, match="expected it to be batched"):
            torch.vmap(lambda x: call.run({places[0]: x}))(batches[0])
