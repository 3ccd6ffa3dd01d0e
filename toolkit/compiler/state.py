"""The user's tensors as they were before a call, so that its changes can be compared and undone."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from toolkit import memory
from toolkit._seam.tensors import dense_tensors

_WEIGHT_BYTES_ON_GPU = 128 << 20  # past this, copies of a model's weights and gradients go to the host


@dataclass
class SavedStorage:
    """A storage's bytes as they were, and the layouts of the tensors in it. It does not keep the storage alive.

    Where the copy has gone to the host, a `fingerprint` has stayed on the GPU.
    """

    storage: weakref.ref[Any]
    saved: Tensor
    fingerprint: Tensor | None
    layouts: dict[tuple[Any, ...], None] = field(default_factory=dict)

    @property
    def live(self) -> Tensor:
        return self._view(torch.uint8)

    @property
    def views(self) -> list[Tensor]:
        """Autograd does not see their writes."""
        return [self._view(*layout) for layout in self.layouts]

    def _view(self, dtype: torch.dtype, *layout: Any) -> Tensor:
        storage: Any = self.storage()
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


class SavedState:
    """Tensors and their gradients as they were first seen. That includes subclasses, and the shards of DTensors."""

    def __init__(self) -> None:
        self._storages: dict[tuple[torch.device, int], SavedStorage] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._weight_bytes = 0

    @property
    def size(self) -> int:
        """The bytes of those that are on a GPU."""
        return sum(len(each.saved) for (device, _), each in self._storages.items() if device.type == "cuda")

    @property
    def copies_size(self) -> int:
        """The bytes of the copies that are on a GPU."""
        return sum(len(each.saved) for each in self._storages.values() if each.saved.is_cuda)

    def keep(self, values: Iterable[Any], are_weights: bool = False) -> None:
        for value in values:
            for tensor in dense_tensors([value]):
                self._keep_storage(tensor, are_weights or isinstance(value, torch.nn.Parameter))
            if isinstance(value, Tensor) and value.requires_grad and value.is_leaf and id(value) not in self._gradients:
                self._gradients[id(value)] = value, value.grad
                self.keep([value.grad], isinstance(value, torch.nn.Parameter))

    def _keep_storage(self, tensor: Tensor, is_weight: bool) -> None:
        live = memory.storage_bytes(tensor)
        if not live.numel():
            return
        if (key := (live.device, live.data_ptr())) not in self._storages:
            self._weight_bytes += is_weight * len(live)
            saved = memory.stash(live, is_weight and self._weight_bytes > _WEIGHT_BYTES_ON_GPU)
            # What one graph hands to the next is gone by the end of the step.
            owner = weakref.ref(self)
            storage = weakref.ref(tensor.untyped_storage(), lambda _: (state := owner()) and state._storages.pop(key))
            self._storages[key] = SavedStorage(
                storage, saved, None if saved.device == live.device else memory.fingerprint(live)
            )
        layout = tensor.storage_offset(), tuple(memory.distinct_shape(tensor.shape, tensor.stride())), tensor.stride()
        self._storages[key].layouts[tensor.dtype, *layout] = None

    def saved(self, live: Tensor) -> Tensor | None:
        """The copy of a storage's bytes, if there is one."""
        storage = self._storages.get((live.device, live.data_ptr()))
        return storage.saved if storage else None

    def _kept(self) -> list[SavedStorage]:
        """FSDP frees a gathered weight by resizing its storage, and gathers it afresh for each use."""
        for key, each in [*self._storages.items()]:
            if (storage := each.storage()) is None or storage.nbytes() != len(each.saved):
                self._storages.pop(key, None)
        return [*self._storages.values()]

    def changed(self) -> list[SavedStorage]:
        kept = self._kept()
        flags = [
            (memory.fingerprint(each.live) == each.fingerprint).all()
            if each.fingerprint is not None
            else memory.same_bytes(each.live, each.saved)
            for each in kept
        ]
        return [each for each, is_same in zip(kept, flags, strict=True) if not is_same]

    def mutated(self) -> dict[str, Tensor]:
        """The tensors that have changed, and the `.grad`s that have been set, under labels that stay the same."""
        found = {}
        for storage in self.changed():
            for place, view in enumerate(storage.views):
                found[f"view {place} of the storage at {storage.live.data_ptr()}"] = view
        for place, (tensor, before) in enumerate(self._gradients.values()):
            if tensor.grad is not before:
                found |= {f"part {n} of .grad {place}": part for n, part in enumerate(dense_tensors([tensor.grad]))}
        return found

    def nudge(self, device: torch.device) -> None:
        """Move each float there one step toward zero, until a restore. Whole numbers may be indices, and stay."""
        for view in (view for storage in self._kept() for view in storage.views):
            if view.device == device and view.is_floating_point() and view.itemsize > 1 and view.numel() > 1:
                bits = memory.BITS[view.itemsize]
                for piece in memory.pieces(view):
                    piece.view(bits).sub_((piece.frac().abs() > 0).to(bits))  # not every torch has nextafter for fp16

    def restore(self, changed: list[SavedStorage] | None = None) -> None:
        """Put everything back. A caller that knows what changes can pass it, and save the comparison."""
        for storage in self.changed() if changed is None else changed:
            if storage.storage() is not None:
                storage.live.copy_(storage.saved)
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
