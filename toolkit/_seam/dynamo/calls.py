"""Watching the calls that a program makes to what it has compiled, whenever it compiled it."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo import eval_frame
from torch.nn.parallel import DistributedDataParallel

from toolkit._seam.dynamo.callables import CompileSettings, settings_in
from toolkit.patching import Patches

# Not every version has each of these.
_SAVED_SETTINGS = {
    "prior_error_on_graph_break": "_set_error_on_graph_break",
    "prior_error_on_nested_compile": "set_fullgraph_error_on_nested_compile",
    "prior_isolate_recompiles_id": "set_eval_frame_isolate_recompiles_id",
}


class CompiledCall(NamedTuple):
    """`within()` is the context in which DistributedDataParallel, if it made the call, has Dynamo split graphs."""

    settings: CompileSettings
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    within: Callable[[], contextlib.AbstractContextManager[Any]]


def watch(
    patches: Patches,
    lets_run: Callable[[CompiledCall], bool],
    on_backward: Callable[[], None],
    stop: Callable[[], NoReturn],
) -> None:
    """Before each outermost call of a compiled function, and each backward pass outside one.

    `stop` runs in the place of a call that is not let run.
    """

    @patches.around(eval_frame, "_callback_from_stance")
    def entering(original: Any, callback: Any) -> Any:
        caller = sys._getframe(2)
        is_recomputing = torch._C._current_graph_task_id() != -1
        if callback and _is_compiled(caller) and not _is_inside_compiled(caller.f_back) and not is_recomputing:
            names, ddp = caller.f_locals, DistributedDataParallel._get_active_ddp_module()
            within = ddp._inside_ddp_forward if ddp else contextlib.nullcontext
            if not lets_run(
                CompiledCall(settings_in(names["self"], names["fn"]), names["args"], names["kwargs"], within)
            ):
                _leave(names)
                stop()
        return original(callback)

    @patches.around(torch.autograd, "_engine_run_backward")
    @torch.compiler.disable
    def running_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_inside_compiled(sys._getframe()):
            on_backward()
        return original(*args, **kwargs)


def _leave(names: dict[str, Any]) -> None:
    """Dynamo has changed its settings for the call, and is not yet inside the block that changes them back."""
    for cleanup in names["cleanups"]:
        cleanup()
    for saved, setter in _SAVED_SETTINGS.items():
        if names.get(saved) is not None:
            getattr(eval_frame, setter)(names[saved])


def _is_compiled(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame)


def _is_inside_compiled(frame: FrameType | None) -> bool:
    return any(_is_compiled(each) for each, _ in traceback.walk_stack(frame))


def allow_many_compilations() -> contextlib.AbstractContextManager[Any]:
    """A search compiles the same frames many times, and past its limit Dynamo would run them eagerly."""
    return torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit)
