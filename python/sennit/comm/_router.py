"""Picks each collective's route, and counts the calls that are refused."""

import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from sennit._runtime import calls, dispatch, schemas, torch_private
from sennit._runtime.rendezvous import Rendezvous
from sennit.comm import _ops as ops
from sennit.comm._fallback import Fallback
from sennit.comm._ops import Sizes
from sennit.comm._peers import Peers

_by_key: "weakref.WeakValueDictionary[int, Router]" = weakref.WeakValueDictionary()
_keys_without_peers = itertools.count(-1, -1)
os.register_at_fork(after_in_child=_by_key.clear)

_COUNTED = "_sennit_counted"  # marks an exception, which may pass through several calls of `skip`


class Router:
    """One rank's two routes. An op finds it by `key`, which is the C ABI's id where there is one."""

    def __init__(
        self, rank: int, world_size: int, device: torch.device, max_bytes: int, rendezvous: Rendezvous | None
    ) -> None:
        self.rank, self.world_size, self.device, self.max_bytes = rank, world_size, device, max_bytes
        self.rendezvous = rendezvous
        self.key = 0
        self.peers: Peers | None = None
        self.fallback: Fallback | None = None
        self.unusable: str | None = None  # why

    def open(self, peers: Peers | None, fallback: Fallback | None) -> None:
        self.peers, self.fallback = peers, fallback
        self.key = next(_keys_without_peers) if peers is None else peers.id
        _by_key[self.key] = self

    def end(self, reason: str) -> None:
        self.unusable = reason
        self.peers = self.fallback = self.rendezvous = None

    def expect_usable(self) -> None:
        if self.unusable is not None:
            raise ValueError(f"comm: {self.unusable}")
        if self.rendezvous is not None:
            self.rendezvous.check()
        if self.peers is not None and not torch.compiler.is_compiling():
            self.peers.forget_interruption()

    def is_direct(self, x: Tensor, dim: int = 0, sizes: Sizes = None) -> bool:
        """With no fallback every call is, and the C ABI refuses one that is too large."""
        if self.fallback is None:
            return True
        return self.peers is not None and _largest_input(x, dim, sizes) <= self.max_bytes

    def skip(self, refusal: Exception) -> None:
        """A rank that goes on after a refusal must not pair its next call with the others' present one."""
        if hasattr(refusal, _COUNTED):
            return
        setattr(refusal, _COUNTED, True)
        if self.peers is not None:
            self.peers.raise_interruption()
        with contextlib.suppress(RuntimeError):  # a stream that takes no launch must not hide the refusal
            if self.peers is not None:
                on_gpu = self.device.type == "cuda"
                self.peers.skip(torch.cuda.current_stream(self.device).cuda_stream if on_gpu else None)
            elif self.fallback is not None:
                self.fallback.skip()

    def collective(self, op: int, x: Tensor, dim: int, sizes: object, out: Tensor | None) -> Tensor:
        """A call as the user gives it."""
        self.expect_usable()
        try:
            ops.expect_dim(dim)
            calls.expect_tensor("x", x)
            ops.expect_summable(op, x)
            listed = None if sizes is None else ops.expect_sizes(sizes, self.world_size)
            if not torch.compiler.is_compiling():
                return self.run(op, x, dim, listed, out)
            result = self.run(op, x, dim, listed, None)  # only a functional op is kept in order
            if out is None:
                return result
            return ops.copy_to(ops.expect_output(out, x, list(result.shape)), result)
        except Exception as refusal:
            self.skip(refusal)
            raise

    def run(self, op: int, x: Tensor, dim: int, sizes: Sizes, out: Tensor | None) -> Tensor:
        """A boundary's `op` stands for the collective that it starts with."""
        if not self.is_direct(x, dim, sizes):
            return self._distributed(op, x, dim, sizes, out)
        op = ops.PLAIN[op]
        if out is None:
            split = () if op == ops.ALL_REDUCE else (dim, self.world_size, sizes, self.rank)
            result: Tensor = ops.OPS[op].dispatch((x, self.key, *split))
            return result
        source = x.contiguous() if out is x else x
        ops.OPS[op].out.dispatch((source, self.key, *((out,) if op == ops.ALL_REDUCE else (dim, out, sizes))))
        return out

    def _distributed(self, op: int, x: Tensor, dim: int, sizes: Sizes, out: Tensor | None) -> Tensor:
        if out is None:
            result: Tensor = calls.call(COLLECTIVE, (x, self.key, op, dim, self.world_size, sizes, self.rank))
            return result
        calls.call(_DISTRIBUTED_OUT, (x, self.key, op, dim, sizes, out))
        return out


def _largest_input(x: Tensor, dim: int, sizes: Sizes) -> int:
    """The bytes of the largest `x` that any rank gives."""
    if sizes is None:
        return x.numel() * x.element_size()
    shape, dim = list(x.shape), ops.split_dimension(x, dim)
    shape[dim] = max(shape[dim], *sizes)
    return math.prod(shape) * x.element_size()


def find(key: int) -> Router:
    router = _by_key.get(key)
    if router is None:
        raise ValueError("comm: it has been closed, or belongs to the process that this one was forked from")
    router.expect_usable()
    return router


def skip(key: int, refusal: Exception) -> None:
    if (router := _by_key.get(key)) is not None:
        router.skip(refusal)


@contextlib.contextmanager
def counting_refusals(key: int) -> Iterator[Router]:
    """For an op's kernel, which a compiled graph or a backward pass calls with no `Communicator` above it."""
    router = find(key)
    try:
        yield router
    except Exception as refusal:
        router.skip(refusal)
        raise


def _collective(x: Tensor, key: int, op: int, dim: int, world_size: int, sizes: Sizes, rank: int) -> Tensor:
    with counting_refusals(key) as router:
        if router.fallback is not None and not router.is_direct(x, dim, sizes):
            return router.fallback.run(op, x, dim, sizes)
        if op == ops.REDUCE_SCATTER and x.nbytes > router.max_bytes:
            raise RuntimeError(
                f"x: expected at most max_bytes, {router.max_bytes}, got {x.nbytes} bytes, and "
                "Communicator.local has no other route. This reduce_scatter may be the backward pass of an "
                "all_gather, whose whole result must then fit"
            )
        return router.run(op, x, dim, sizes, None)


def _collective_fake(
    x: Tensor, key: int, op: int, dim: int, world_size: int, sizes: Sizes, rank: int
) -> Tensor:
    return x.new_empty(ops.output_shape(op, x, dim, world_size, rank, sizes))


def _distributed_out(x: Tensor, key: int, op: int, dim: int, sizes: Sizes, out: Tensor) -> None:
    fallback = find(key).fallback
    assert fallback is not None
    fallback.run(op, x, dim, sizes, out)


# For the calls through `torch.distributed`, and for backward passes, whose route it picks as it runs.
COLLECTIVE = schemas.define(
    "_collective(Tensor x, int key, int op, int dim, int world_size, SymInt[]? sizes, int rank) -> Tensor",
    _collective,
    _collective_fake,
)
_DISTRIBUTED_OUT = schemas.define(
    "_distributed_collective_out(Tensor x, int key, int op, int dim, SymInt[]? sizes, Tensor(a!) out) -> ()",
    _distributed_out,
    lambda *_: None,
)
dispatch.register(COLLECTIVE)
dispatch.register(_DISTRIBUTED_OUT)
torch_private.keep_in_order(COLLECTIVE)
