"""Runs marked autograd nodes on their partition.

The engine runs a node on the stream of its forward, its *home*, and believes that the gradients are ready
there. Hooks move the node to the partition's stream. The engine's belief stays harmless because only one of
the two streams is active at a time, and at each switch the new one waits for the old. So work runs in the
order in which it was queued, as on one stream, and memory that the allocator reuses is no longer in use.

The engine takes nodes by falling sequence number, and a region's numbers are consecutive. So once one of its
nodes has a gradient waiting, nothing outside runs before it but gradient accumulators, which follow the
active stream, and nested regions, which switch it. The partition can stay active until the region's edge.

Other threads may allocate on either stream meanwhile. So the allocator is told of each gradient that crosses,
and saved tensors are kept until the switch back. Telling it of those too would double the activations'
memory whenever the host runs a step ahead.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sennit._runtime import torch_private
from sennit._runtime.torch_private import (
    AccumulateGrad,
    Node,
    current_backward_pass,
    current_node,
    never_compiled,
    sequence_number,
)
from sennit.partition import _cublas, _report, _streams
from sennit.partition._split import Partition

Gradients = Sequence[Tensor | None]

# Keys of Node.metadata
REGION = "sennit.region"
_FOLLOWS = "sennit.follows"


@dataclass(eq=False)
class Region:
    """The nodes that one call of a routed module, or one `tag` block, recorded."""

    partition: Partition
    label: _report.Label
    retile: bool
    # Nodes whose outputs could be used outside, by sequence number. They may get a gradient from any stream.
    exposed: set[int] = field(default_factory=set)
    # Whether the engine's order is known. It is not where several threads record or run the nodes.
    ordered: bool = False


class Marker:
    """Gives nodes to a region."""

    def __init__(self, region: Region) -> None:
        self._region = region
        # It comes first, so that the user's hooks run on the partition.
        self._hook_entry = torch_private.as_tensor_hook(functools.partial(_enter, region))
        self._leave = functools.partial(_leave, region)

    def mark(self, node: Node) -> None:
        node.metadata[REGION] = self._region
        self._hook_entry(node)
        node.register_hook(self._leave)


def make_follow(node: Node) -> None:
    """If `node` is a gradient accumulator, lets it run on the active stream."""
    if type(node) is AccumulateGrad and _FOLLOWS not in node.metadata:
        before = node.register_prehook(_enter_accumulator)
        if len(before.hooks_dict_ref()) == 1:
            node.metadata[_FOLLOWS] = (before, node.register_hook(_leave_accumulator))
        else:  # an earlier hook would read the gradient at home
            before.remove()


class _StreamSwitch:
    """The active stream of one backward pass on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.region: Region | None = None  # whose partition is active
        self.home = self.away = _streams.current(device)
        self.visited: dict[int, Any] = {}
        self.waiting: defaultdict[Region, set[int]] = defaultdict(set)
        self.kept: list[Tensor] = []
        self.produced: dict[int, weakref.ref[Tensor]] = {}  # gradients, by id, since the last switch
        self.sums = _SumsOnPartition(self)
        self.undo_tiling: Callable[[], None] | None = None
        self.visits = 0
        self.node: Node = None  # the one that is running on the partition
        self.span: _report.Clock | None = None
        # A capture admits no other thread's work, and could not reuse reserved memory until it ended.
        self.reserves = device.type == "cuda" and not _streams.is_capturing(device)

    def to_partition(self, region: Region, home: Any) -> None:
        self.to_home()
        self.region, self.home, self.away = region, home, region.partition.stream
        self.visited[self.away.stream_id] = self.away
        self.wait_for_home()
        if region.retile:
            self.undo_tiling = _cublas.tile_for(self.device, _cublas.sms_to_tile_for(region.partition))
        self.span = _report.start("backward", region.label, region.partition, self.away)

    def wait_for_home(self) -> None:
        _streams.wait(self.away, self.home)

    def to_home(self) -> None:
        if self.region is not None:
            self.region = None
            if self.undo_tiling is not None:
                self.undo_tiling()
                self.undo_tiling = None
            if self.span is not None:
                self.span.stop(self.away)
            _streams.wait(self.home, self.away)
            self.kept.clear()
            if self.produced:
                _streams.reserve([gradient() for gradient in self.produced.values()], self.home)
                self.produced.clear()

    def begin_node(self, node: Node) -> None:
        self.visits += 1
        self.node = node
        torch_private.keep_for_this_node("sennit.visit", _Visit(self))
        _streams.activate(self.away)

    def end_node(self) -> None:
        self.node = None
        # On a GPU the engine restores the stream, once the node's other hooks have run.
        if self.region is None or self.device.type == "cpu":
            _streams.activate(self.home)

    def receive(self, values: Sequence[object]) -> None:
        """The partition is going to read these."""
        if self.reserves:
            for value in values:
                known = self.produced.get(id(value))
                if known is None or known() is not value:
                    _streams.reserve((value,), self.away)

    def produce(self, values: Sequence[object]) -> None:
        """Home may read those that are still alive at the switch back."""
        if self.reserves:
            for value in values:
                if type(value) is Tensor:
                    self.produced[id(value)] = weakref.ref(value)

    @never_compiled
    def finish(self) -> None:
        """The engine calls this last, on the stream of backward's caller, which may be no node's home."""
        self.to_home()
        for stream in self.visited.values():
            _streams.wait(_streams.current(self.device), stream)

    def __del__(self) -> None:
        self.to_home()  # a failed backward drops its callbacks


class _Visit:
    """Switches back if a node raises, or is skipped because only its incoming gradient was wanted.

    No hook runs in either case, but the engine drops its thread's state after each node, and this with it.
    """

    __slots__ = ("number", "switch", "thread")

    def __init__(self, switch: _StreamSwitch) -> None:
        self.switch, self.number, self.thread = switch, switch.visits, threading.get_ident()

    @never_compiled
    def __del__(self) -> None:
        switch = self.switch
        if switch.node is not None and switch.visits == self.number:
            switch.node = None
            switch.to_home()
            if switch.device.type == "cpu" and self.thread == threading.get_ident():
                _streams.activate(switch.home)


class _SumsOnPartition(torch_private.DispatchMode):
    """Moves the sums that the engine makes, after a node, of gradients for a tensor that was used twice."""

    def __init__(self, switch: _StreamSwitch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.switch = weakref.proxy(switch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        switch, here = self.switch, _streams.current(self.switch.device)
        # The engine has made the current stream wait for the earlier gradient, wherever that came from.
        _streams.wait(switch.away, here)
        switch.receive(args)
        _streams.activate(switch.away)
        try:
            total = func(*args, **(kwargs or {}))
        finally:
            _streams.activate(here)
        switch.produce((total,))
        return total


# By backward pass and device. The engine owns them, through their callbacks.
_switches: weakref.WeakValueDictionary[tuple[int, torch.device], _StreamSwitch] = (
    weakref.WeakValueDictionary()
)


@never_compiled
def _enter(region: Region, gradient: Tensor | None) -> None:
    node = current_node()
    if node is None or torch.compiler.is_compiling():
        raise RuntimeError("compiled autograd cannot run a routed backward: turn it off, or remove the route")
    device = region.partition.device
    # A custom function's device is not known earlier.
    if gradient is not None and gradient.device != device:
        if gradient.is_cpu:
            return
        raise ValueError(f"partition: expected one of {gradient.device}, got {region.partition}")
    switch = _switches.get((current_backward_pass(), device))
    if switch is None:
        switch = _switches[current_backward_pass(), device] = _StreamSwitch(device)
        torch_private.after_backward(switch.finish)
    if torch.is_grad_enabled():  # this thread is recording a double backward, which will lead into the region
        region.ordered = False

    number, home = sequence_number(node), _streams.current(device)
    if switch.region is not region or switch.home.stream_id != home.stream_id:
        switch.to_partition(region, home)
    elif number in region.exposed:
        switch.wait_for_home()
    switch.waiting[region].discard(number)
    if switch.reserves:
        switch.kept += torch_private.saved_tensors(node)
        switch.receive((gradient,))  # now, since a hook may replace it
    switch.begin_node(node)


@never_compiled
def _leave(region: Region, results: Gradients, gradients: Gradients) -> None:
    switch = _switches.get((current_backward_pass(), region.partition.device))
    if switch is None or switch.node is None or switch.node is not current_node():
        return
    if len(gradients) > 1:
        switch.receive(gradients[1:])
    switch.produce(results)
    if switch.span is not None:
        switch.span.count += 1
    waiting = switch.waiting[region]
    if _stays_inside(switch.node, region, waiting) and waiting and region.ordered:
        switch.end_node()
        torch_private.enter_for_this_node(switch.sums)
    else:
        switch.to_home()
        switch.end_node()


def _stays_inside(node: Node, region: Region, waiting: set[int]) -> bool:
    """Whether only the partition will touch the node's results. Adds those who get them to `waiting`."""
    inside = True
    for consumer, _ in node.next_functions:
        if consumer is None:
            continue
        if type(consumer) is AccumulateGrad:
            # A parameter's own hooks run before any of the node's.
            inside &= _FOLLOWS in consumer.metadata and not torch_private.has_gradient_hooks(
                consumer.variable
            )
        elif torch_private.will_run(consumer):
            if consumer.metadata.get(REGION) is region:
                number = sequence_number(consumer)
                waiting.add(number)
                inside &= number not in region.exposed
            else:
                inside = False
    return inside


@never_compiled
def _enter_accumulator(_: Gradients) -> None:
    node = current_node()
    if node is None or _FOLLOWS not in node.metadata:
        return
    switch = _switches.get((current_backward_pass(), node.variable.device))
    if switch is None:  # no longer routed, but DDP keeps its accumulators
        for handle in node.metadata.pop(_FOLLOWS):
            handle.remove()
    elif switch.region is not None:
        home = _streams.current(switch.device)
        if home.stream_id == switch.home.stream_id:
            switch.begin_node(node)
        else:
            _streams.wait(home, switch.away)
            switch.to_home()


@never_compiled
def _leave_accumulator(_: Gradients, gradients: Gradients) -> None:
    node = current_node()
    switch = (
        _switches.get((current_backward_pass(), node.variable.device))
        if type(node) is AccumulateGrad
        else None
    )
    if switch is not None and switch.node is not None:
        switch.produce((node.variable.grad,))
        switch.end_node()
