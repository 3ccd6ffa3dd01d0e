"""Tensors as memory: their bytes, their pieces, and copies that go to the host where the GPU has no room."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from toolkit.errors import ToolkitError

# A timing worker needs a context, a buffer that evicts L2, and temporaries for its comparisons.
WORKER_BYTES = 1280 << 20
_HOST_CHUNK_BYTES = 32 << 20
_PIECE_ELEMENTS = 1 << 22  # bounds the temporaries of a comparison at about 100 MB
# By item size, the type through which a value's bits are read.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_limits: list[int] = []


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage as bytes. Through it, a copy keeps every stride, offset and alias."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def distinct_shape(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The shape that holds a broadcast element once."""
    return [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]


def pieces(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of a few million elements each, whatever the strides."""
    if values.numel() <= _PIECE_ELEMENTS:
        return (values,)
    longest = max(range(values.ndim), key=values.size)
    return values.chunk(-(-values.numel() // _PIECE_ELEMENTS), longest)


def piece_pairs(got: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching pieces of two tensors of one shape, on the first one's device."""
    for ours, theirs in zip(pieces(got), pieces(expected), strict=True):
        yield ours, theirs.to(ours.device, non_blocking=ours.is_cuda)


def free_bytes(device: torch.device) -> int:
    """What another process could allocate on the GPU. Under `limited`, no more than this one still may."""
    free = torch.cuda.mem_get_info(device)[0]
    if not _limits:
        return free
    # Callers leave room for a context, which no limit counts.
    return min(free, min(_limits) - torch.cuda.memory_allocated(device) + WORKER_BYTES // 2)


@contextmanager
def limited(device: torch.device, size: int | None) -> Iterator[None]:
    """In this block, an allocation that takes this process past `size` raises OutOfMemoryError."""
    if size is None or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(before, max(size, 0) / torch.cuda.mem_get_info(device)[1]), device)
    _limits.append(size)
    try:
        yield
    finally:
        _limits.pop()
        torch.cuda.set_per_process_memory_fraction(before, device)


def has_room(device: torch.device, size: int) -> bool:
    """Whether a copy of this size leaves the GPU room for a timing worker with copies of its own."""
    total = torch.cuda.get_device_properties(device).total_memory
    used, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - used
    return min(torch.cuda.mem_get_info(device)[0] + reserved - used, allowed) > 5 * size + max(WORKER_BYTES, total // 4)


def stash(tensor: torch.Tensor, on_host: bool = False) -> torch.Tensor:
    """A copy that is safe from later writes."""
    if not tensor.is_cuda or (not on_host and has_room(tensor.device, tensor.nbytes)):
        return tensor.detach().clone()
    if tensor.nbytes > free_host_bytes() // 2:
        raise ToolkitError(
            f"Tuning keeps a copy of each kernel's arguments, and {tensor.nbytes / 1e9:.1f} GB more fit neither on the "
            "GPU nor on the host. Tune one part of the model, or a smaller batch."
        )
    return tensor.detach().cpu()


def pinned_copy(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """A GPU reads it at the speed of the bus, with no wait for each piece. None where the host is short of memory."""
    if dtype.itemsize * len(values) > free_host_bytes() // 4:
        return None
    copy = torch.empty(len(values), dtype=dtype, pin_memory=True)
    for target, source in zip(pieces(copy), pieces(values), strict=True):
        target.copy_(source.to(dtype), non_blocking=True)
    torch.cuda.synchronize(values.device)
    return copy


def free_host_bytes() -> int:
    try:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
    except (OSError, StopIteration):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def fingerprint(raw: torch.Tensor) -> torch.Tensor:
    """Of a storage's bytes, where they lie: sums of its words under random weights, which a change moves.

    The odds that it does not are below 1e-9. It spares a comparison with a copy on the host.
    """
    words, rest = raw[: len(raw) // 4 * 4].view(torch.int32), raw[len(raw) // 4 * 4 :]
    weights = torch.empty(min(len(words), _PIECE_ELEMENTS), dtype=torch.int64, device=raw.device)
    weights.random_(generator=torch.Generator(raw.device).manual_seed(0))
    sums = [(piece * weights[: len(piece)]).sum() for piece in words.split(_PIECE_ELEMENTS)]
    return torch.cat([torch.stack(sums), rest.long()])


def same_bytes(live: torch.Tensor, saved: torch.Tensor) -> bool:
    pieces = zip(live.split(_HOST_CHUNK_BYTES), saved.split(_HOST_CHUNK_BYTES), strict=True)
    if live.is_cuda and (saved.is_cuda or saved.is_pinned()):  # one wait for all pieces
        return not torch.stack([(a != b.to(a.device, non_blocking=True)).any() for a, b in pieces]).any()
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pieces)
