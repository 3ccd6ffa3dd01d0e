"""Tensors of a real GPU, for a forked child, which cannot use CUDA.

In the child each becomes a CPU tensor of the same layout. Its memory is only reserved, and the parent sends the
values when something is about to read them.
"""

import gc
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit._seam.fake_gpu import dispatch
from toolkit._seam.tensors import dense_tensors

# Tracing reads the values of small tensors directly, past every hook.
_FETCH_AT_ONCE_BYTES = 1024
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def reserve(size: int) -> tuple[torch.UntypedStorage, mmap.mmap | None]:
    """A storage of zeros that takes no memory until it is written, however large it is."""
    if not size:
        return torch.UntypedStorage(0), None
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage(), memory


class Mirror:
    """Made in the parent before the fork. `device_type` is the device that the child cannot reach."""

    def __init__(self, device_type: str = "cuda") -> None:
        self.alive: list[Any] = []
        self.tensors: list[Tensor] = []
        if device_type != "cuda" or torch.cuda.is_initialized():
            # Nothing of the parent's may be freed in the child: destructors of streams, graphs and modules call CUDA.
            self.alive = gc.get_objects()
            found = [t for t in dense_tensors(self.alive) if t.device.type == device_type]
            found += dispatch.bases(found)
            found += [t.grad for t in found if t.is_leaf and t.grad is not None and t.grad.layout == torch.strided]
            self.tensors = list({id(t): t for t in found}.values())
        self.storages = list(dict.fromkeys(t.untyped_storage() for t in self.tensors))
        self._waiting: dict[torch.UntypedStorage, tuple[int, mmap.mmap]] = {}

    def read(self, number: int) -> Any:
        """In the parent: the bytes of one storage."""
        storage = self.storages[number]
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()

    def move_to_host(self, ask: Callable[[int], Any]) -> None:
        """In the child: swap every tensor's data. `ask(number)` gets `read(number)` from the parent."""
        self._ask = ask
        copies = {}
        for number, storage in enumerate(self.storages):
            copy, memory = reserve(storage.nbytes())
            if memory is not None:
                self._waiting[copy] = number, memory
            copies[storage] = copy
        self.alive.append(copies)
        for tensor in self.tensors:
            copy = copies[tensor.untyped_storage()]
            with torch.inference_mode(tensor.is_inference()):
                stand_in = torch.empty(0, dtype=tensor.dtype, device="cpu")
                if copy.nbytes():
                    stand_in.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
                else:
                    stand_in = dispatch.same_layout(tensor, "cpu")
                tensor.data = stand_in
            if copy.nbytes() <= _FETCH_AT_ONCE_BYTES:
                self.fetch(tensor)

    def fetch(self, tensor: Any) -> None:
        """In the child: make sure that a tensor has its values."""
        for part in dense_tensors([tensor]) if self._waiting else ():
            if waiting := self._waiting.pop(part.untyped_storage(), None):
                waiting[1][:] = self._ask(waiting[0])
