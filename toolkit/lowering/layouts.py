"""How a fake tensor lies in memory, and giving a new result the layout of the one that it replaces."""

from collections.abc import Sequence
from typing import Any

import torch

from toolkit._seam.dynamo.fake_tensors import hint


def hints(numbers: Sequence[Any]) -> list[Any]:
    return [hint(number) for number in numbers]


def strides_of(tensor: torch.Tensor) -> list[int]:
    """A tensor's strides in this call. Those that say nothing, or depend on data, are 0."""
    if tensor.layout != torch.strided:
        return [0] * tensor.ndim
    pairs = zip(hints(tensor.shape), hints(tensor.stride()), strict=True)
    return [0 if size == 1 or stride is None else stride for size, stride in pairs]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = strides_of(tensor)
    return sorted(range(tensor.ndim), key=lambda axis: (strides[axis] != 0, -strides[axis]))


def copy_in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A dense copy with that `memory_order`."""
    back = [order.index(axis) for axis in range(len(order))]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(back)
