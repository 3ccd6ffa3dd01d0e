"""Copies of the user's memory: on the card where it has room, else on the host."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from toolkit.autotune import closeness
from toolkit.errors import ToolkitError

# A timing process needs a context, a buffer that evicts L2, and temporaries for its comparisons.
WORKER_BYTES = 1280 << 20
_HOST_CHUNK_BYTES = 32 << 20
# By item size, the type through which a value's bits are read.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage as bytes. Through it, a copy keeps every stride, offset and alias."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def distinct_shape(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The shape that holds a broadcast element once."""
    return [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]


def free_bytes(device: torch.device) -> int:
    """What another process could allocate on the card."""
    return torch.cuda.mem_get_info(device)[0]


def has_room(device: torch.device, size: int) -> bool:
    """Whether a copy of this size leaves the card room for a timing process with copies of its own."""
    total = torch.cuda.get_device_properties(device).total_memory
    used, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - used
    return min(free_bytes(device) + reserved - used, allowed) > 5 * size + max(WORKER_BYTES, total // 4)


def stash(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is safe from later writes."""
    if not tensor.is_cuda or has_room(tensor.device, tensor.nbytes):
        return tensor.detach().clone()
    if tensor.nbytes > _free_host_bytes() // 2:
        raise ToolkitError(
            f"Tuning keeps a copy of each kernel's arguments, and {tensor.nbytes / 1e9:.1f} GB more fit neither on the "
            "card nor on the host. Tune one part of the model, or a smaller batch."
        )
    return tensor.detach().cpu()


def _free_host_bytes() -> int:
    try:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
    except (OSError, StopIteration):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def same_bytes(live: torch.Tensor, saved: torch.Tensor) -> bool:
    pieces = zip(live.split(_HOST_CHUNK_BYTES), saved.split(_HOST_CHUNK_BYTES), strict=True)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pieces)


class SavedState:
    """The user's tensors and their gradients as they were first seen, and a way to put them back."""

    def __init__(self) -> None:
        self._saved: dict[tuple[torch.device, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._floats: dict[tuple[Any, ...], torch.Tensor] = {}

    def keep(self, values: Iterable[Any]) -> None:
        for tensor in values:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                continue
            live = storage_bytes(tensor)
            if live.numel() and (live.device, live.data_ptr()) not in self._saved:
                self._saved[live.device, live.data_ptr()] = live, stash(live)
            if live.numel() and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 1:
                shape = distinct_shape(tensor.shape, tensor.stride())
                view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)  # autograd does not see its writes
                view.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, tensor.stride())
                self._floats[view.device, view.data_ptr(), view.dtype, view.shape, view.stride()] = view
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._gradients:
                self._gradients[id(tensor)] = tensor, tensor.grad
                self.keep([tensor.grad])

    def holds(self, live: torch.Tensor) -> bool:
        return (live.device, live.data_ptr()) in self._saved

    def saved(self, live: torch.Tensor) -> torch.Tensor:
        return self._saved[live.device, live.data_ptr()][1]

    def changed(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """(live, saved) for each storage that differs from its copy."""
        return [(live, saved) for live, saved in self._saved.values() if not same_bytes(live, saved)]

    def nudge(self, device: torch.device) -> None:
        """Move each float there one step toward zero, until a restore. Whole numbers may be indices, and stay."""
        for view in self._floats.values():
            bits = BITS[view.itemsize]
            for piece in closeness.pieces(view) if view.device == device else ():
                piece.view(bits).sub_((piece.frac().abs() > 0).to(bits))  # not every torch has nextafter for fp16

    def restore(self, changed: list[tuple[torch.Tensor, torch.Tensor]] | None = None) -> None:
        """Put everything back. A caller that knows what changes can pass it, and save the comparison."""
        for live, saved in self.changed() if changed is None else changed:
            live.copy_(saved)
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
