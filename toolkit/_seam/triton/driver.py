"""What Triton asks of the process around it: a driver and an allocator."""

import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.runtime import _allocation

from toolkit.patching import Patches
from toolkit.paths import naming_cache_errors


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


class _DriverOfOneThread:
    """Other threads of the user's may launch kernels meanwhile, and get the driver that they had."""

    def __init__(self, own: Driver, others: Any) -> None:
        self._own, self._others, self._thread = own, others, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        is_own = threading.get_ident() == self._thread
        return getattr(self._own if is_own else self._others or triton.runtime.driver.default, name)


@contextmanager
def current_target(target: Any) -> Iterator[None]:
    """Parts of Triton's front end ask the driver, not the compiler, which GPU they build for."""
    drivers = triton.runtime.driver
    with Patches() as patches, naming_cache_errors():
        patches.set(drivers, _active=_DriverOfOneThread(Driver(target), drivers._active))
        yield


@contextmanager
def allocator_restored() -> Iterator[None]:
    """Launching one of Inductor's kernels replaces the allocator that the user gave Triton."""
    before = _allocation._allocator.get()
    try:
        yield
    finally:
        triton.set_allocator(before)


def allocate_with_torch() -> None:
    """For a worker: a kernel that makes TMA descriptors asks an allocator for their memory at each launch."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
