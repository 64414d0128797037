"""Finds the autograd nodes that a block of code records, as it records them.

PyTorch has no hook for a new node. A torch function mode sees the result of each op, and a custom function
is seen when its context is made. Sequence numbers then tell which nodes behind those are the block's.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from sennit._runtime import torch_private
from sennit._runtime.torch_private import Node, never_compiled, next_sequence_number, sequence_number
from sennit.partition import _switching
from sennit.partition._switching import REGION, Region

_GRAPHED = (
    "cannot route the backward of {}: a CUDA graph keeps the SMs that it was captured on. "
    "Capture the whole routed step with torch.cuda.graph, or do without the graph"
)


class _Thread(threading.local):
    innermost: "Recording | None" = None


_thread = _Thread()


class Recording(TorchFunctionMode):
    """Marks, for `region`, the nodes that this thread records between `open` and `close`."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region
        self.marker = _switching.Marker(region)
        self.device = region.partition.device
        self.outer = _thread.innermost
        self.first = self.seen = next_sequence_number()
        self.marked = 0
        self.missed: set[int] = set()  # the last node of each stretch that was recorded out of sight
        self.stray: torch.device | None = None
        self.tensors: list[weakref.ref[Tensor]] = []
        self.function: weakref.ref[Node] | None = None  # a custom function that is yet to be marked
        self.functions: dict[int, weakref.ref[Node]] = {}
        self.outputs: set[tuple[int, int]] = set()  # those of custom functions that are among `tensors`
        self.graph_before: list[object] = []

    @never_compiled
    def open(self) -> None:
        _watch_custom_functions()
        if self.outer is not None:
            self.outer.catch_up()
        _thread.innermost = self
        self.__enter__()  # type: ignore[no-untyped-call]

    @never_compiled
    def close(self) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        _thread.innermost = self.outer
        if self.outer is not None:
            self.outer.seen = next_sequence_number()

    @never_compiled
    def finish(self, results: Iterable[object] = ()) -> None:
        """After `close`, if the block succeeded. `results` may come from ops that the mode cannot see."""
        with torch_private.without_function_modes():
            self.catch_up()
            for result in results:
                self.see(result)
            if self.stray is not None and not self.marked:
                raise self.wrong_device(self.stray)
            if self.graph_before and self.graph_before[0] is not torch_private.last_cuda_graph(self.device):
                raise RuntimeError(_GRAPHED.format("a module compiled with CUDA graphs"))
            self.find_exposed()
        self.region.ordered = self.stray is None
        if self.outer is not None:
            self.outer.seen = next_sequence_number()

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or _thread.innermost is not self:
            return func(*args, **(kwargs or {}))
        if self.functions or self.seen != next_sequence_number() or self.function is not None:
            with torch_private.without_function_modes():
                self.catch_up()
                self.watch_outputs_among(args)
        before = next_sequence_number()
        result = func(*args, **(kwargs or {}))
        if next_sequence_number() != before:
            with torch_private.without_function_modes():
                # Ops that return nothing, such as indexed assignment, change their first argument.
                self.see(args[0] if result is None and args else result)
            self.seen = next_sequence_number()
        return result

    def catch_up(self) -> None:
        """Accounts for what was recorded since the last op that the mode saw."""
        if next_sequence_number() > self.seen:
            self.missed.add(next_sequence_number() - 1)
        self.seen = next_sequence_number()
        node, self.function = None if self.function is None else self.function(), None
        if node is not None and _is_differentiable(node):
            if type(node).__name__ == "GraphedBackward":
                raise RuntimeError(_GRAPHED.format("a graphed callable"))
            self.functions[sequence_number(node)] = weakref.ref(node)
            self.claim(node)

    def expect_function(self, node: Node) -> None:
        """`node` is the context of a custom function, which has no edges or sequence number yet."""
        self.catch_up()
        self.function = weakref.ref(node)
        self.seen += 1
        if type(node).__name__ == "CompiledFunctionBackward" and not self.graph_before:
            self.graph_before.append(torch_private.last_cuda_graph(self.device))

    def see(self, value: object) -> None:
        if isinstance(value, tuple | list):
            for each in value:
                self.see(each)
        elif isinstance(value, Tensor) and (node := value.grad_fn) is not None:
            self.tensors.append(weakref.ref(value))
            if value.device == self.device:
                self.claim(node)
            elif sequence_number(node) >= self.first:
                if not value.is_cpu:
                    raise self.wrong_device(value.device)
                self.stray = value.device  # a GPU model's few CPU nodes stay on the CPU
                self.claim(node, routed=False)

    def claim(self, last: Node, routed: bool = True) -> None:
        nodes, end = [last], next_sequence_number()
        while nodes:
            node = nodes.pop()
            number = sequence_number(node)
            if number >= end:
                _switching.make_follow(node)  # accumulators have the highest number there is
            elif number < self.first:
                if self.outer is not None:
                    self.outer.claim(node, routed)
            elif REGION not in node.metadata:
                self.missed.discard(number)
                if routed:
                    self.marker.mark(node)
                    self.marked += 1
                else:
                    node.metadata[REGION] = None
                nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]

    def watch_outputs_among(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, Tensor) and isinstance(node := value.grad_fn, BackwardCFunction):
                self.tensors.append(weakref.ref(value))
                self.outputs.add((sequence_number(node), value.output_nr))

    def find_exposed(self) -> None:
        """Code outside can use only the tensors that Python still refers to, or that were never seen."""
        exposed = self.region.exposed
        for reference in self.tensors:
            if _is_referred_to(reference) and (tensor := reference()) is not None:
                for each in (tensor, torch_private.view_base(tensor)):
                    if each is not None and each.grad_fn is not None:
                        exposed.add(sequence_number(each.grad_fn))
                del tensor, each  # or they would count as references
        for number, function in self.functions.items():
            node = function()
            if node is not None and any(
                (number, i) not in self.outputs for i in range(torch_private.output_count(node))
            ):
                exposed.add(number)

    def wrong_device(self, device: torch.device) -> ValueError:
        return ValueError(
            f"partition: expected one of {device}, where the tensors are, got {self.region.partition}"
        )


@functools.cache
def _watch_custom_functions() -> None:
    """Their contexts have no constructor, so giving them one changes nothing else."""

    @never_compiled
    def announce(context: Node, *_: object, **__: object) -> None:
        if not torch.compiler.is_compiling() and _thread.innermost is not None:
            _thread.innermost.expect_function(context)

    BackwardCFunction.__init__ = announce  # type: ignore[method-assign, assignment]


def _is_differentiable(function: Node) -> bool:
    try:
        return bool(function.next_functions)
    except RuntimeError:  # its node is gone, though someone kept the context
        return False


def _references(reference: weakref.ref[Tensor]) -> int:
    tensor = reference()
    if tensor is None:
        return 0
    return sys.getrefcount(tensor) if torch_private.owners_in_cpp(tensor) > 0 else sys.maxsize


@functools.cache
def _references_of_pytorch() -> int:
    """What `_references` gives for a tensor that only PyTorch holds, as it does those saved for backward."""
    holder = torch.empty(0, device="cpu")
    holder.grad = torch.empty(0, device="cpu")
    return _references(weakref.ref(holder.grad))


def _is_referred_to(reference: weakref.ref[Tensor]) -> bool:
    return _references(reference) > _references_of_pytorch()
