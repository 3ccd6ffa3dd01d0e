"""Objects with tensors in them, between processes. Unlike plain pickling, it keeps every dtype, stride and alias."""

import functools
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from toolkit.memory import storage_bytes


class Parcel(NamedTuple):
    """Tensors as views of byte arrays."""

    storages: list[np.ndarray]
    views: list[tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]]

    def open(self, device: str = "cpu") -> list[torch.Tensor]:
        # torch's own allocations are aligned as a GPU's are, and NumPy's are not.
        storages = [torch.from_numpy(data).to(device, copy=True).untyped_storage() for data in self.storages]
        return [
            torch.empty(0, dtype=dtype, device=device).set_(storages[number], *layout)
            for number, dtype, *layout in self.views
        ]


def _is_dtensor(item: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever there is one
    return module is not None and isinstance(item, module.DTensor)


def _as_shard(item: Any) -> Any:
    """A DTensor travels as its shard. Taking it apart and putting it together both keep its gradient."""
    rebuild = functools.partial(type(item).from_local, shape=item.shape, stride=item.stride())
    return rebuild, (item.to_local(), item.device_mesh, item.placements)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The whole storage of a tensor, shared with it. For a DTensor, that of this rank's shard."""
    if _is_dtensor(tensor):
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    return storage_bytes(tensor)


def wrap(tensors: Sequence[torch.Tensor]) -> Parcel:
    """A parcel that shares the memory of CPU tensors."""
    parcel, numbers = Parcel([], []), dict[tuple[int, int], int]()
    for tensor in [t.detach().resolve_conj().resolve_neg() for t in tensors]:
        key = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if key not in numbers:
            numbers[key] = len(parcel.storages)
            parcel.storages.append(raw_bytes(tensor).cpu().numpy())
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        parcel.views.append((numbers[key], tensor.dtype, *layout))
    return parcel


def split(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """`value` pickled without its tensors, and those."""
    tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self: Any, item: Any) -> int | None:
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and not _is_dtensor(item):
            return tensors.setdefault(id(item), (len(tensors), item))[0]
        return None

    def attempt(base: type) -> tuple[bytes, list[torch.Tensor]]:
        def reducer_override(self: Any, item: Any) -> Any:
            if _is_dtensor(item):
                return _as_shard(item)
            return base.reducer_override(self, item) if hasattr(base, "reducer_override") else NotImplemented

        hooks = {"persistent_id": persistent_id, "reducer_override": reducer_override}
        type("Pickler", (base,), hooks)(stream := io.BytesIO()).dump(value)
        return stream.getvalue(), [tensor for _, tensor in tensors.values()]

    try:  # plain pickle names a notebook's class, where cloudpickle would make a second one
        return attempt(pickle.Pickler)
    except (pickle.PicklingError, AttributeError):
        return attempt(cloudpickle.Pickler)


def join(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    """The inverse of `split`, for data from one of our own processes."""
    return type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, i: tensors[i]})(
        io.BytesIO(skeleton)
    ).load()


def dumps(value: Any) -> bytes:
    skeleton, tensors = split(value)
    return pickle.dumps((skeleton, wrap(tensors)))


def loads(data: bytes, device: str = "cpu") -> Any:
    skeleton, parcel = pickle.loads(data)
    return join(skeleton, parcel.open(device))
