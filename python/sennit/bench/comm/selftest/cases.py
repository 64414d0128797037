"""Calls with known results. Every rank draws all ranks' inputs, so a reference needs no communication."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit import mhc, pack
from sennit.bench.comm import boundaries, collectives, operands
from sennit.bench.comm.separate import boundary
from sennit.bench.mhc.problem import Inputs, Problem
from sennit.comm import Communicator

Outputs = Sequence[Tensor | None]

BOUNDARIES = tuple(boundaries.TOKENS)
CALLS = (*collectives.NAMES, *BOUNDARIES)
SPLITTING = ("all_gather", "reduce_scatter", "post_pre_sharded")
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_LARGEST_INTEGER = 8  # bf16 holds any sum of eight


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable[[Communicator, Any], Outputs]
    inputs: Sequence[Any]
    right: Outputs
    op: str  # and `shape`, as the pack knows it
    shape: pack.Shape

    def run(self, comm: Communicator) -> Outputs:
        return self.call(comm, self.inputs)


class Cases:
    """`sizes` gives each rank's rows. A call that splits nothing takes their sum."""

    def __init__(self, rank: int, world: int, device: torch.device, seed: int, integers: bool) -> None:
        self._rank, self._world, self._device, self._integers = rank, world, device, integers
        self._generator = torch.Generator().manual_seed(seed)  # cards of two kinds would draw differently

    def even(self, unit: int = 1) -> list[int]:
        return [unit] * self._world

    def uneven(self, unit: int = 1) -> list[int]:
        return [unit * (1 + 3 * rank % 5) for rank in range(self._world)]

    def with_idle_ranks(self, unit: int = 1) -> list[list[int]]:
        """The first, the last, and all but one."""
        sizes = self.uneven(unit)
        return [[0, *sizes[1:]], [*sizes[:-1], 0], [0, 3 * unit, *[0] * (self._world - 2)]]

    def draw(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._integers:
            values = torch.randint(-_LARGEST_INTEGER, _LARGEST_INTEGER, shape, generator=self._generator)
        else:
            values = torch.randn(shape, generator=self._generator)
        return values.to(dtype).to(self._device)

    def of(self, name: str, sizes: Sequence[int], width: int = 1024) -> Case:
        return (self.boundary if name in BOUNDARIES else self.collective)(name, sizes, width)

    def collective(
        self,
        name: str,
        sizes: Sequence[int],
        width: int,
        dtype: str = "bf16",
        dim: int = 0,
        explicit: bool = False,
    ) -> Case:
        """With `explicit` it passes `sizes=` even if they are equal."""
        lengths = sizes if name == "all_gather" else [sum(sizes)] * self._world
        xs = [self.draw((width, length) if dim else (length, width), TYPES[dtype]) for length in lengths]
        right = torch.cat(xs, dim) if name == "all_gather" else operands.total(xs)
        if name == "reduce_scatter":
            right = right.split(list(sizes), dim)[self._rank]
        split = {"sizes": list(sizes)} if explicit else operands.sizes_option(sizes)
        options = {"dim": dim, **split} if name in SPLITTING else {}
        return Case(
            _name(name, f"{dtype} {list(xs[self._rank].shape)}", options),
            lambda comm, inputs: [getattr(comm, name)(*inputs, **options)],
            [xs[self._rank]],
            [right],
            f"comm.{name}",
            {"ranks": self._world, "bytes": max(x.nbytes for x in xs)},
        )

    def boundary_inputs(self, problem: Problem, dtype: str = "bf16") -> tuple[Inputs, list[Tensor]]:
        """What all ranks have in common, and each one's `x`."""

        def placed(each: Any) -> Any:
            if not isinstance(each, Tensor):
                return each
            return each.to(self._device, TYPES[dtype] if each.dtype == torch.bfloat16 else None)

        common = Inputs._make(map(placed, problem.draw(self._generator)))
        return common, [self.draw(common.x.shape, common.x.dtype) for _ in range(self._world)]

    def boundary(
        self,
        name: str,
        sizes: Sequence[int],
        hidden: int,
        dtype: str = "bf16",
        shifted: bool = False,
        quant: mhc.Quant | None = None,
        **options: Any,
    ) -> Case:
        problem = Problem(sum(sizes), hidden, shifted, quant)
        common, xs = self.boundary_inputs(problem, dtype)
        right = boundary(mhc.post_pre, common, operands.total(xs), **options)
        own, shape = common._replace(x=xs[self._rank]), boundaries.pack_shape(problem, self._world)
        if name in SPLITTING:
            rows = operands.slices(sizes)[self._rank]
            own, right = boundaries.shard(own, rows), boundaries.shard_of_result(right, rows)
            gather = "y" if quant is None else "fp8" if right.y is None else "both"
            shape |= {"tokens": self._world * max(sizes), "gather": gather}
            options |= operands.sizes_option(sizes)
        return Case(
            _name(name, dtype, {**dataclasses.asdict(problem), **options}),
            lambda comm, inputs: boundary(getattr(comm, name), inputs, inputs.x, **options),
            own,
            right,
            f"comm.{name}",
            shape | {"dtype": dtype},
        )


def _name(call: str, x: str, options: dict[str, Any]) -> str:
    return f"{call}({', '.join([x, *(f'{key}={value}' for key, value in options.items())])})"
