"""Tensors as torch holds them: in nested containers, inside subclasses, and on a busy GPU."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

_CYCLES_PER_US = 2000  # no supported GPU clocks much above 2 GHz, and a slower one only waits longer


def stall_gpu(duration_us: float) -> None:
    """Keep the current stream busy, so that the host can queue work ahead of the GPU."""
    torch.cuda._sleep(int(duration_us * _CYCLES_PER_US))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, where they are of one dtype on one GPU."""
    if targets:
        torch._foreach_copy_(targets, sources)


def leaves(value: Any) -> list[Any]:
    """What nested tuples, lists, dicts and registered containers hold."""
    return _pytree.tree_leaves(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The same structure, with each tensor changed."""
    return _pytree.tree_map_only(torch.Tensor, change, value)


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """The same structure, with these in the places of its tensors, in order."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def dense_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among `values` that have memory of their own. A wrapper such as DTensor gives those inside it."""
    for value in values:
        if not issubclass(type(value), torch.Tensor):  # `isinstance` would ask the value, which may be a lazy proxy
            continue
        if hasattr(type(value), "__tensor_flatten__"):
            yield from dense_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python) and _has_storage(value):
            yield value


def _has_storage(tensor: torch.Tensor) -> bool:
    if tensor.is_nested or torch._is_functional_tensor(tensor):
        return False
    try:
        tensor.untyped_storage()
    except RuntimeError:  # it is sparse, wrapped by vmap, or the overwritten output of a CUDA graph
        return False
    return True
