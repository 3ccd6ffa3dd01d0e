"""The references of tensors that outlive their graph, as those saved for backward do. They wait on the host."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.diagnosis.judging import Source
from toolkit.diagnosis.parking import fetch, memory_of, park, span
from toolkit.memory import BITS, distinct_shape, pieces


@dataclass(frozen=True)
class Tracked:
    """One value as the compiled step has it, and as float64 and eager have it since the step began."""

    got: Any
    exact: Any
    eager: Any

    def moved(self, move: Callable[[Any], Any]) -> "Tracked":
        """With its references parked, or fetched."""
        return Tracked(self.got, *(each if each is self.got else move(each) for each in (self.exact, self.eager)))


@dataclass(frozen=True)
class _Carried:
    """`references` lie in memory as the tensor does. It has none if it is exact."""

    layout: tuple[Any, ...]
    dtype: torch.dtype
    checksum: int
    references: tuple[Any, ...]
    source: Source | None


class Carrier:
    """Knows a tensor by its storage, so any view of it finds its references, and they are freed with it."""

    def __init__(self) -> None:
        self._carried: Any = weakref.WeakKeyDictionary()

    def keep(self, live: Tensor, value: Tracked, source: Source | None) -> None:
        if not live.numel() or distinct_shape(live.shape, live.stride()) != list(live.shape):
            return
        references = [] if value.exact is value.got else [value.exact, value.eager]
        if all(each.shape == live.shape for each in references):
            layout, parked = (live.shape, live.stride(), live.storage_offset()), [_like(live, r) for r in references]
            self._carried[live.untyped_storage()] = _Carried(layout, live.dtype, checksum(live), tuple(parked), source)

    def find(self, live: Tensor) -> tuple[tuple[Tensor, ...], Source | None]:
        """Nothing, unless a graph wrote the tensor and no one has changed it since."""
        carried = self._carried.get(live.untyped_storage())
        if carried is None or carried.dtype != live.dtype:
            return (), None
        start = live.storage_offset() - carried.layout[2]
        is_inside = start >= 0 and start + span(live.shape, live.stride()) <= span(*carried.layout[:2])
        if not is_inside or checksum(live.as_strided(*carried.layout)) != carried.checksum:
            return (), None
        moved = (fetch(each) for each in carried.references)
        return tuple(each.as_strided(live.shape, live.stride(), start) for each in moved), carried.source


def _like(live: Tensor, values: Tensor) -> Any:
    """The parked memory in which `values` have the strides of `live`."""
    if values.stride() != live.stride() or values.storage_offset():
        values = torch.empty_strided(live.shape, live.stride(), dtype=values.dtype, device=values.device).copy_(values)
    return park(memory_of(values))


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, which a library may insist on."""
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def checksum(tensor: Tensor) -> int:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return sum(int(piece.view(BITS[tensor.itemsize]).sum()) for piece in pieces(tensor)) % 2**64
