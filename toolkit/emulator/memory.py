"""The tensors of one launch. Every address is checked against the tensor that its pointer came from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from toolkit._seam.triton.interpreter.values import Fault, address_of
from toolkit.emulator.floats import Array

_HOW_TO_GO_ON = 'If the kernel drops the value, as some of Inductor\'s do, tk.emulate(..., bounds="warn") goes on'


class Stray(Fault):
    """An access outside a tensor."""


class _Buffer:
    """The bytes from a tensor's first element to its last, or those of its whole storage."""

    def __init__(self, name: str, tensor: torch.Tensor, whole_storage: bool) -> None:
        self.name, self.tensor = name, tensor
        self.origin, self.itemsize = address_of(tensor), tensor.itemsize
        self.bytes = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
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
    """Loads, stores and atomics on flat arrays of addresses. `changes` counts those that changed something.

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
        self, addresses: Array, dtype: np.dtype[Any], arguments: frozenset[str] | None, verb: str
    ) -> Iterator[tuple[Array, Array, Array | slice]]:
        """For each tensor that is touched: its elements, the indices into them, and the lanes that these are for."""
        if not len(addresses):
            return
        buffers = [self.buffers[name] for name in sorted(arguments or self.buffers)]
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
            raise Stray(f"this {verb} uses an address, but the kernel has no tensor")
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
                raise Stray(f"{problem}. Look at its mask and its index")
            if self.on_stray_load is None:
                raise Stray(f"{problem}. Look at its mask and its index. {_HOW_TO_GO_ON}")
            self.on_stray_load(problem)
            for buffer in buffers:  # within its storage, a GPU would read what is there
                whole = _Buffer(buffer.name, buffer.tensor, whole_storage=True)
                elements, first = whole.elements(dtype)
                inside = missing & whole.holds(addresses, dtype.itemsize)
                found.append((elements, (addresses[inside].view(np.int64) - first) // dtype.itemsize, inside))
        yield from found

    def load(self, addresses: Array, dtype: np.dtype[Any], arguments: frozenset[str] | None) -> Array:
        values = np.empty(len(addresses), dtype)
        if self.on_stray_load:  # all bits set is NaN or -1, so a stray value shows if the kernel uses it
            values.view(np.uint8).fill(1 if dtype.kind == "b" else 255)
        for elements, index, lanes in self._locate(addresses, dtype, arguments, "load"):
            values[lanes] = elements[index]
        return values

    def store(self, addresses: Array, values: Array, arguments: frozenset[str] | None) -> None:
        for elements, index, lanes in self._locate(addresses, values.dtype, arguments, "store"):
            self._write(elements, index, values[lanes])

    def update(
        self, addresses: Array, dtype: np.dtype[Any], arguments: frozenset[str] | None, new: Callable[..., Array]
    ) -> Array:
        """Replace each element by `new(old, lanes)` and return the old ones. Lanes of one address take turns."""
        old = np.empty(len(addresses), dtype)
        for elements, index, lanes in self._locate(addresses, dtype, arguments, "atomic"):
            order = np.argsort(index, kind="stable")
            index, lanes = index[order], np.arange(len(addresses))[lanes][order]
            turn = np.arange(len(index)) - np.searchsorted(index, index)
            for now in np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1]):
                old[lanes[now]] = before = elements[index[now]]
                self._write(elements, index[now], new(before, lanes[now]))
        return old

    def _write(self, elements: Array, index: Array, values: Array) -> None:
        self.changes += elements[index].tobytes() != values.tobytes()
        elements[index] = values
