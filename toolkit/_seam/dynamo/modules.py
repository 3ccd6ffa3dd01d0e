"""The modules that are being called: those on Python's stack, and those that Dynamo is tracing through."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import nn_module
from torch.optim import Optimizer

from toolkit._seam.inductor.watching.names import users_name
from toolkit.patching import Patches
from toolkit.user_code import LAYERS, TOOLKIT, TORCH

_OPTIMIZER_FILE = Optimizer.__init__.__code__.co_filename
_CONTAINER_FILE = nn.Sequential.forward.__code__.co_filename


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


def keep_layers_lines(patches: Patches) -> None:
    """Dynamo leaves torch.nn out of a node's stack trace, so a model that is torch's own would have no lines at all.

    Where no other code calls it, the lines in the file of the outermost layer stay.
    """

    def is_model(code: CodeType) -> bool:
        file = code.co_filename
        is_layer = file.startswith(LAYERS) and file != _CONTAINER_FILE and code.co_name == "forward"
        return is_layer or not file.startswith((TORCH, TOOLKIT))

    @patches.around(symbolic_convert.InstructionTranslatorBase, "is_co_filename_from_nn_modules")
    def is_left_out(original: Any, translator: Any) -> bool:
        outermost, frame = None, translator
        while frame is not None:
            outermost = frame.f_code.co_filename if is_model(frame.f_code) else outermost
            frame = getattr(frame, "parent", None)
        return original(translator) and translator.f_code.co_filename != outermost
