"""Which of Dynamo's compiled frames used an op, so that those alone are dropped when it is redefined."""

import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import symbolic_convert
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import CompileContext

from toolkit.patching import Patches

# code object -> {(an op's name, which definition of it)}
_used = ExactWeakKeyDictionary()


def _translator() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)  # a thread has none until Dynamo first runs in it


def dynamo_is_tracing() -> bool:
    """Whether the caller runs for Dynamo's own trace, as opposed to the backend's."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not torch._dynamo.utils.run_node.__code__:
        frame = frame.f_back
    return frame is not None and _translator() is not None


def note_use(name: Hashable, definition: Hashable = None) -> None:
    """Record that the frame which Dynamo is compiling, if any, depends on an op."""
    if (translator := _translator()) is not None:
        if translator.f_code not in _used:
            _used[translator.f_code] = set()
        _used[translator.f_code].add((name, definition))


def current_frame() -> Hashable:
    """What tells apart the frames of one compiled function, between its graph breaks. A recompile has the same.

    None while a backward graph is compiled at its first use.
    """
    translator = _translator()
    return None if translator is None else id(translator.f_code)


def current_compilation() -> Hashable:
    """What tells apart two compilations of one frame. A backward graph has that of its forward graph."""
    context = CompileContext.try_get()
    return context and (context, context.attempt)


def recompilations_left() -> int:
    """How often Dynamo will compile the current frame again, before it runs new cases eagerly."""
    compilation: Any = CompileContext.current_compile_id()
    return torch._dynamo.config.recompile_limit - 1 - compilation.frame_compile_id


def drop(is_stale: Callable[[types.CodeType], bool]) -> None:
    """Forget the compiled forms of the frames that `is_stale` picks. Their next call compiles again."""
    for reference in list(torch._dynamo.convert_frame.input_codes.seen):
        if (code := reference()) is not None and is_stale(code):
            eval_frame.reset_code(code)
            _used[code] = set()


def uses(code: types.CodeType) -> set[tuple[Hashable, Hashable]]:
    """What `note_use` recorded for a frame."""
    return _used.get(code, set())


def drop_superseded(name: str, current: Hashable = None) -> None:
    """Forget the frames that used any definition of `name` but `current`, and those near Dynamo's recompile limit."""
    if _translator() is not None:
        return  # a frame cannot be reset while it compiles

    def is_stale(code: types.CodeType) -> bool:
        used = uses(code)
        if any(each == name and definition != current for each, definition in used):
            return True
        limit = torch._dynamo.config.recompile_limit
        return len(used) >= limit // 2 and len(eval_frame._debug_get_cache_entry_list(code)) >= limit - 1

    drop(is_stale)


def make_sizes_dynamic(patches: Patches) -> None:
    """Until `patches` ends, a `torch.compile` that does not say otherwise compiles as with `dynamic=True`."""
    patches.set(torch._dynamo.config, assume_static_by_default=False)
