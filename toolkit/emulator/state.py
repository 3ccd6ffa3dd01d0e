"""The tensors that a function can reach and change, and the objects that hold them, such as a KV cache."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from toolkit.errors import ToolkitWarning

_DEPTH = 12


def reachable(*values: Any) -> list[Any]:
    """These values, and what their items and attributes hold in turn."""
    found: dict[int, Any] = {}
    level = list(values)
    for _ in range(_DEPTH):
        new = {id(item): item for item in level if id(item) not in found}
        found |= new
        level = [value for item in new.values() for value in _held_by(item)]
    return list(found.values())


@contextmanager
def warning_of_lost_attributes(objects: list[Any]) -> Iterator[None]:
    """In a child. Writes to a cache's tensors reach the parent, but a length that it counts in Python does not."""
    holders = [
        (item, dict(vars(item)))
        for item in objects
        if not isinstance(item, torch.nn.Module)
        and any(isinstance(value, torch.Tensor) for value in _attributes(item).values())
    ]
    yield
    lost = {
        f"{type(item).__name__}.{name}"
        for item, before in holders
        for name, value in vars(item).items()
        if value is not before.get(name)
    }
    if lost:
        warnings.warn(
            f"The function sets {', '.join(sorted(lost)[:4])}. tk.emulate brings back only writes to tensors, so your "
            "object keeps the old values. Return the object from the function, and go on with that.",
            ToolkitWarning,
            stacklevel=1,
        )


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return value
    return (value if isinstance(value, dict) else _attributes(value)).values()


def _attributes(value: Any) -> dict[str, Any]:
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, torch.Tensor):
        return {}
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}
