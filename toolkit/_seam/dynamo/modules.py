"""The modules that are being called: those on Python's stack, and those that Dynamo is tracing through."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo.variables import nn_module
from torch.optim import Optimizer

from toolkit._seam.inductor.watching.names import users_name
from toolkit.patching import Patches

_OPTIMIZER_FILE = Optimizer.__init__.__code__.co_filename


def running_modules() -> list[nn.Module | Optimizer]:
    """Those whose call is on this thread's stack, and an optimizer that is in its step, outermost first."""
    found, call = [], nn.Module._call_impl.__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is call:
            found.append(frame.f_locals["self"])
        elif frame.f_code.co_filename == _OPTIMIZER_FILE:
            found += [value for value in frame.f_locals.values() if issubclass(type(value), Optimizer)][:1]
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
