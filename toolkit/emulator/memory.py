"""The tensors of one launch. Every address is checked against the tensor that its pointer came from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from toolkit._seam.triton.interpreter import Fault
from toolkit.emulator.floats import Array
from toolkit.emulator.values import Block, address_of, storage
from toolkit.memory import storage_bytes

_HOW_TO_GO_ON = 'If the kernel drops the value, as some of Inductor\'s do, tk.emulate(..., bounds="warn") goes on'


class StrayAccess(Fault):
    """An access outside a tensor."""


class _Buffer:
    """The bytes from a tensor's first element to its last, or those of its whole storage."""

    def __init__(self, name: str, tensor: torch.Tensor, whole_storage: bool) -> None:
        self.name, self.tensor = name, tensor
        self.origin, self.itemsize = address_of(tensor), tensor.itemsize
        self.bytes = storage_bytes(tensor).numpy()
        first = int(tensor.storage_offset()) * self.itemsize
        self.start, self.steps = self.origin - first, []
        if not whole_storage:
            axes = sorted((step, size) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
            span, nested, dense = 1, True, True
            for step, size in (axis for axis in axes if axis[0]):
                nested, dense, span = nested and step >= span, dense and step == span, span + (size - 1) * step
            self.start, self.bytes = (
                self.origin,
                self.bytes[first : first + span * self.itemsize * bool(tensor.numel())],
            )
            # Only where axes do not overlap can an address be traced back to one index.
            self.steps = [axis for axis in reversed(axes) if axis[0]] if nested and not dense else []

    def holds(self, addresses: Array, itemsize: int) -> Array:
        offsets = addresses.view(np.int64) - self.start
        inside = (offsets >= 0) & (offsets <= len(self.bytes) - itemsize)
        if self.steps:
            for edge in {0, itemsize - 1}:
                rest = (offsets + edge) // self.itemsize
                for step, size in self.steps:
                    index, rest = np.divmod(rest, step)
                    inside &= index < size
                inside &= rest == 0
        return inside

    def elements(self, dtype: np.dtype[Any]) -> tuple[Array, int]:
        """These bytes as elements at addresses that are multiples of their size, and the first one's address."""
        skip = -self.start % dtype.itemsize
        count = max(len(self.bytes) - skip, 0) // dtype.itemsize
        return self.bytes[skip : skip + count * dtype.itemsize].view(dtype), self.start + skip

    def explain(self, address: int) -> str:
        index, shape = (address - self.origin) // self.itemsize, tuple(self.tensor.shape)
        layout = f"shape {shape}" + ("" if self.tensor.is_contiguous() else f", strides {self.tensor.stride()}")
        between = self.start <= address < self.start + len(self.bytes) and self.steps
        where = "falls between the elements of" if between else "is outside"
        return f"{self.name}[{index}] {where} a tensor of {self.tensor.numel()} elements ({layout})"


class Memory:
    """Loads, stores and atomics. `changes` counts those that changed something.

    With `on_stray_load`, a load out of bounds is reported to it and goes on.
    """

    def __init__(
        self,
        tensors: Iterable[tuple[str, torch.Tensor]],
        whole_storage: bool = False,
        on_stray_load: Callable[[str], None] | None = None,
    ) -> None:
        self.buffers = {name: _Buffer(name, tensor, whole_storage) for name, tensor in tensors}
        self.changes, self.on_stray_load = 0, on_stray_load

    def _locate(
        self, pointer: Block, addresses: Array, dtype: np.dtype[Any], verb: str
    ) -> Iterator[tuple[Array, Array, Array | slice]]:
        """For each tensor that is touched: its elements, the indices into them, and the lanes that these are for."""
        if not len(addresses):
            return
        buffers = [self.buffers[name] for name in sorted(pointer.dtype.arguments or self.buffers)]
        if int(np.bitwise_or.reduce(addresses)) % dtype.itemsize:
            raise Fault(f"this {verb} of {dtype.itemsize}-byte elements has a misaligned address")
        found, missing = [], None
        for buffer in buffers:
            elements, first = buffer.elements(dtype)
            index = (addresses - np.uint64(first)) >> (dtype.itemsize.bit_length() - 1)
            if not buffer.steps and missing is None and index.max() < len(elements):
                yield elements, index.view(np.int64), slice(None)
                return
            inside = buffer.holds(addresses, dtype.itemsize) & (True if missing is None else missing)
            missing = ~inside if missing is None else missing & ~inside
            found.append((elements, index[inside].view(np.int64), inside))
        if missing is None:
            raise StrayAccess(f"this {verb} uses an address, but the kernel has no tensor")
        if missing.any():
            address = int(addresses.view(np.int64)[missing][0])
            nearest = min(buffers, key=lambda b: max(b.start - address, address - b.start - len(b.bytes)))
            count = (
                f"{missing.sum()} of the {len(missing)} addresses of this {verb} are"
                if missing.sum() > 1
                else f"this {verb} is"
            )
            problem = f"{count} out of bounds: {nearest.explain(address)}"
            if verb != "load":
                raise StrayAccess(f"{problem}. Look at its mask and its index")
            if self.on_stray_load is None:
                raise StrayAccess(f"{problem}. Look at its mask and its index. {_HOW_TO_GO_ON}")
            self.on_stray_load(problem)
            for buffer in buffers:  # within its storage, a GPU would read what is there
                whole = _Buffer(buffer.name, buffer.tensor, whole_storage=True)
                elements, first = whole.elements(dtype)
                inside = missing & whole.holds(addresses, dtype.itemsize)
                found.append((elements, (addresses[inside].view(np.int64) - first) // dtype.itemsize, inside))
        yield from found

    def load(self, pointer: Block, mask: Any, other: Block | None) -> Block:
        active = _active(pointer, mask)
        addresses = _lanes(pointer, pointer, active)
        values = np.empty(len(addresses), storage(pointer.dtype.element_ty))
        if self.on_stray_load:  # all bits set is NaN or -1, so a stray value shows if the kernel uses it
            values.view(np.uint8).fill(1 if values.dtype.kind == "b" else 255)
        for elements, index, lanes in self._locate(pointer, addresses, values.dtype, "load"):
            values[lanes] = elements[index]
        return _as_block(values, pointer, active, other)

    def store(self, pointer: Block, value: Block, mask: Any) -> None:
        active = _active(pointer, mask)
        values = _lanes(value, pointer, active)
        for elements, index, lanes in self._locate(pointer, _lanes(pointer, pointer, active), values.dtype, "store"):
            self._write(elements, index, values[lanes])

    def update(self, pointer: Block, mask: Any, combine: Callable[..., Block], *operands: Block) -> Block:
        """Replace each element by `combine(old, *operands)` and return the old ones. Lanes of one address queue."""
        active, dtype = _active(pointer, mask), operands[0].dtype
        addresses, *values = (_lanes(block, pointer, active) for block in (pointer, *operands))
        old = np.empty_like(values[0])
        for elements, index, lanes in self._locate(pointer, addresses, old.dtype, "atomic"):
            order = np.argsort(index, kind="stable")
            index, lanes = index[order], np.arange(len(addresses))[lanes][order]
            turn = np.arange(len(index)) - np.searchsorted(index, index)
            for now in np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1]):
                old[lanes[now]] = elements[index[now]]
                new = combine(*(Block(array[lanes[now]], dtype) for array in (old, *values)))
                self._write(elements, index[now], new.data)
        return _as_block(old, pointer, active, None)

    def _write(self, elements: Array, index: Array, values: Array) -> None:
        self.changes += elements[index].tobytes() != values.tobytes()
        elements[index] = values


def _active(pointer: Block, mask: Block | Array | None) -> Array | None:
    """The mask as an array, or None where it lets everything through."""
    data = mask if mask is None or isinstance(mask, np.ndarray) else mask.data
    return None if data is None or data.all() else np.broadcast_to(data, pointer.data.shape)


def _lanes(block: Block, pointer: Block, active: Array | None) -> Array:
    """A flat array with the block's value in each active lane."""
    data = block.data if block.data.shape == pointer.data.shape else np.broadcast_to(block.data, pointer.data.shape)
    return data.ravel() if active is None else data[active]


def _as_block(values: Array, pointer: Block, active: Array | None, other: Block | None) -> Block:
    """The inverse of `_lanes`. As on a GPU, the other lanes hold `other`, or zero."""
    if active is None:
        return Block(values.reshape(pointer.data.shape), pointer.dtype.element_ty)
    result = np.full(pointer.data.shape, 0 if other is None else other.data, values.dtype)
    result[active] = values
    return Block(result, pointer.dtype.element_ty)
