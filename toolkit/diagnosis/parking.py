"""Tensors that wait on the host. Touching new host memory takes several times as long as the copy, so it is reused."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

CHUNK_BYTES = 16 << 20
_pools: list[list[Tensor]] = []


@contextmanager
def reusing_memory() -> Iterator[None]:
    """What parked tensors give back in this block is kept for later ones, and freed at its end."""
    _pools.append(pool := list[Tensor]())
    try:
        yield
    finally:
        _pools.pop()
        pool.clear()


class Parked:
    """A copy of a tensor's memory on the host, from its first element to its last."""

    def __init__(self, tensor: Tensor) -> None:
        self._layout, self._dtype, self._device = (tensor.shape, tensor.stride()), tensor.dtype, tensor.device
        pieces = memory_of(tensor).view(torch.uint8).split(CHUNK_BYTES)
        pool = _pools[-1] if _pools else []
        whole = [pool.pop() if pool else torch.zeros(CHUNK_BYTES, dtype=torch.uint8, device="cpu") for _ in pieces[1:]]
        self._chunks = [*map(Tensor.copy_, whole, pieces), pieces[-1].to("cpu", copy=True)]
        weakref.finalize(self, pool.extend, whole)

    def fetch(self) -> Tensor:
        memory = torch.empty(sum(map(len, self._chunks)), dtype=torch.uint8, device=self._device)
        for piece, chunk in zip(memory.split(CHUNK_BYTES), self._chunks, strict=True):
            piece.copy_(chunk)
        return memory.view(self._dtype).as_strided(*self._layout)


def park(value: Any) -> Any:
    """Anything but a large, plain tensor on a GPU stays as it is."""
    is_plain = type(value) is Tensor and value.is_cuda and not (value.is_conj() or value.is_neg())
    if not (is_plain and value.layout == torch.strided and value.nbytes > 1 << 20):
        return value
    return Parked(value.detach().clone() if span(value.shape, value.stride()) > value.numel() else value.detach())


def fetch(value: Any) -> Any:
    return value.fetch() if isinstance(value, Parked) else value


def memory_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided([span(tensor.shape, tensor.stride())], [1])


def span(size: Any, stride: Any) -> int:
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
