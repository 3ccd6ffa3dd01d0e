"""What Triton asks of the process around it: a driver and an allocator. Inductor, slow to import, is left out."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton

from toolkit.paths import naming_cache_errors

Launcher = Callable[..., object]


class Driver:
    """What Triton asks of its driver while it compiles."""

    def __init__(self, target: Any, **properties: int) -> None:
        self.target = target
        self.utils = types.SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)


@contextmanager
def current_target(target: Any) -> Iterator[None]:
    """Parts of Triton's front end ask the driver, not the compiler, which card they build for."""
    drivers = triton.runtime.driver
    before, drivers._active = drivers._active, Driver(target)
    try:
        with naming_cache_errors():
            yield
    finally:
        drivers._active = before


def with_scratch(launch: Launcher, compiled: Any) -> Launcher:
    """A kernel that makes TMA descriptors on the card asks an allocator for their memory at each launch."""
    if not getattr(compiled.metadata, "global_scratch_size", 0):
        return launch

    def launch_with_allocator(*args: Any, **kwargs: Any) -> object:
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        return launch(*args, **kwargs)

    return launch_with_allocator
