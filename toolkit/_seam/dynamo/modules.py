"""The modules that are being called: those on Python's stack, and those that Dynamo is tracing through."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo.variables import nn_module

from toolkit._seam.inductor.watching.names import users_name
from toolkit.patching import Patches


def running_modules() -> list[nn.Module]:
    """Those whose call is on this thread's stack, outermost first."""
    found, call = [], nn.Module._call_impl.__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is call:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found[::-1]


def name_traced_modules(patches: Patches, path_of: Callable[[nn.Module, str], str]) -> None:
    """A node's `nn_module_stack` gets `path_of(module, variable)`, where Dynamo's own path starts at the frame."""

    @patches.around(nn_module, "record_nn_module_stack")
    @contextmanager
    def record(original: Any, key: str, source: Any, translator: Any, module: nn.Module) -> Iterator[None]:
        with original(key, source, translator, module):
            stack = translator.nn_module_stack
            stack[next(reversed(stack))] = path_of(module, users_name(source.name)), type(module)
            yield
