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


class Packed(NamedTuple):
    """An object that plain pickling keeps whole: its `split` skeleton, and its tensors as views of byte arrays."""

    skeleton: bytes
    storages: list[np.ndarray]
    views: list[tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]]

    def unpack(self, storages: Sequence[torch.Tensor] = ()) -> Any:
        """The object, on a new copy of its memory or on the copy in `storages`, which may be on a GPU."""
        # torch's own allocations are aligned as a GPU's are, and NumPy's are not.
        storages = storages or [torch.from_numpy(data).clone() for data in self.storages]
        tensors = [
            storages[number].new_empty(0, dtype=dtype).set_(storages[number].untyped_storage(), *layout)
            for number, dtype, *layout in self.views
        ]
        return join(self.skeleton, tensors)


def pack(value: Any) -> Packed:
    """The result shares the memory of CPU tensors."""
    skeleton, tensors = split(value)
    packed, numbers = Packed(skeleton, [], []), dict[tuple[int, int], int]()
    for tensor in [t.detach().resolve_conj().resolve_neg() for t in tensors]:
        key = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if key not in numbers:
            numbers[key] = len(packed.storages)
            packed.storages.append(storage_bytes(tensor).cpu().numpy())
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        packed.views.append((numbers[key], tensor.dtype, *layout))
    return packed


def _is_dtensor(item: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever there is one
    return module is not None and isinstance(item, module.DTensor)


def _as_shard(item: Any) -> Any:
    """A DTensor travels as its shard. Taking it apart and putting it together both keep its gradient."""
    rebuild = functools.partial(type(item).from_local, shape=item.shape, stride=item.stride())
    return rebuild, (item.to_local(), item.device_mesh, item.placements)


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
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, number: tensors[number]})
    return unpickler(io.BytesIO(skeleton)).load()
