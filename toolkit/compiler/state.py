"""The user's tensors as they were before a call, so that its changes can be compared and undone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from toolkit import memory
from toolkit._seam.tensors import dense_tensors


@dataclass
class SavedStorage:
    """A storage's bytes as they are and as they were, and the tensors in it by their layout."""

    live: Tensor
    saved: Tensor
    views: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)


class SavedState:
    """Tensors and their gradients as they were first seen. That includes subclasses, and the shards of DTensors."""

    def __init__(self) -> None:
        self._storages: dict[tuple[torch.device, int], SavedStorage] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    def keep(self, values: Iterable[Any]) -> None:
        for value in values:
            for tensor in dense_tensors([value]):
                self._keep_storage(tensor)
            if isinstance(value, Tensor) and value.requires_grad and value.is_leaf and id(value) not in self._gradients:
                self._gradients[id(value)] = value, value.grad
                self.keep([value.grad])

    def _keep_storage(self, tensor: Tensor) -> None:
        live = memory.storage_bytes(tensor)
        if not live.numel():
            return
        if (key := (live.device, live.data_ptr())) not in self._storages:
            self._storages[key] = SavedStorage(live, memory.stash(live))
        layout = tensor.storage_offset(), tuple(memory.distinct_shape(tensor.shape, tensor.stride())), tensor.stride()
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)  # autograd does not see its writes
        self._storages[key].views[tensor.dtype, *layout] = view.set_(tensor.untyped_storage(), *layout)

    def saved(self, live: Tensor) -> Tensor | None:
        """The copy of a storage's bytes, if there is one."""
        storage = self._storages.get((live.device, live.data_ptr()))
        return storage.saved if storage else None

    def changed(self) -> list[SavedStorage]:
        return [storage for storage in self._storages.values() if not memory.same_bytes(storage.live, storage.saved)]

    def mutated(self) -> dict[str, Tensor]:
        """The tensors that have changed, and the `.grad`s that have been set, under labels that stay the same."""
        found = {}
        for storage in self.changed():
            for place, view in enumerate(storage.views.values()):
                found[f"view {place} of the storage at {storage.live.data_ptr()}"] = view
        for place, (tensor, before) in enumerate(self._gradients.values()):
            if tensor.grad is not before:
                found |= {f"part {n} of .grad {place}": part for n, part in enumerate(dense_tensors([tensor.grad]))}
        return found

    def nudge(self, device: torch.device) -> None:
        """Move each float there one step toward zero, until a restore. Whole numbers may be indices, and stay."""
        for view in (view for storage in self._storages.values() for view in storage.views.values()):
            if view.device == device and view.is_floating_point() and view.itemsize > 1 and view.numel() > 1:
                bits = memory.BITS[view.itemsize]
                for piece in memory.pieces(view):
                    piece.view(bits).sub_((piece.frac().abs() > 0).to(bits))  # not every torch has nextafter for fp16

    def restore(self, changed: list[SavedStorage] | None = None) -> None:
        """Put everything back. A caller that knows what changes can pass it, and save the comparison."""
        for storage in self.changed() if changed is None else changed:
            storage.live.copy_(storage.saved)
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
