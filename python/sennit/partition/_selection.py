"""The `select` argument of `route_buckets`."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]

Select = int | nn.Module | Iterable[int | nn.Module] | Callable[[GradBucket], object]


class Selection:
    def __init__(self, model: nn.Module, select: Any) -> None:
        self._predicate = select if callable(select) and not isinstance(select, nn.Module) else None
        self._indices: set[int] = set()
        self._parameters: set[int] = set()
        self._description = "a predicate"
        if self._predicate is not None:
            return
        names = {id(value): name for name, value in model.named_parameters() if value.requires_grad}
        several = isinstance(select, Iterable) and not isinstance(select, nn.Module | str)
        for item in select if several else [select]:
            self._add(item, names)
        if not self._indices and not self._parameters:
            raise ValueError("select: expected at least one bucket index or module, got none")
        parts = [
            *(f"bucket {i}" for i in sorted(self._indices)),
            *sorted(map(names.__getitem__, self._parameters)),
        ]
        self._description = ", ".join(parts)

    def _add(self, item: Any, names: dict[int, str]) -> None:
        if isinstance(item, nn.Module):
            found = names.keys() & map(id, item.parameters())
            if not found:
                raise ValueError(f"select: this {type(item).__name__} has no parameter that the model trains")
            self._parameters |= found
        elif isinstance(item, bool) or not hasattr(item, "__index__"):
            raise TypeError(
                f"select: expected bucket indices, modules or a predicate, got {type(item).__name__}"
            )
        elif not 0 <= item < len(names):
            raise ValueError(f"select: expected an index from 0 to at most {len(names) - 1}, got {item}")
        else:
            self._indices.add(operator.index(item))

    def __str__(self) -> str:
        """The same on ranks that select alike."""
        return self._description

    def matches(self, bucket: GradBucket) -> bool:
        if self._predicate is not None:
            return bool(self._predicate(bucket))
        return bucket.index() in self._indices or not self._parameters.isdisjoint(
            map(id, bucket.parameters())
        )

    def check(self, matched: list[bool]) -> None:
        """`matched` has an entry for each of DDP's final buckets."""
        if self._indices and max(self._indices) >= len(matched):
            raise ValueError(
                f"select: there is no bucket {max(self._indices)}, since DDP made {len(matched)}"
            )
        if not any(matched):
            raise ValueError(f"select: {self} matches none of DDP's {len(matched)} buckets")
