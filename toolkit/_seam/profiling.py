"""What a profile needs to see while a step runs: each op and launch, the place that it has in a graph, and why a
frame was compiled again."""

import linecache
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._inductor import compile_fx, config, cudagraph_trees, scheduler
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.utils import _python_dispatch
from triton.runtime import jit

from toolkit._seam.inductor.watching.names import users_name
from toolkit.patching import Patches

_MARK = "# Scheduled: "
without_modes = _python_dispatch._disable_current_modes


class OpHook(_python_dispatch.TorchDispatchMode):
    """Hands each op to `run(op, args, kwargs)`, but for those that torch runs in order to compile."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor runs first, and its ops on plain tensors come here
        return self.run(op, args, kwargs or {})

    def entered(self) -> AbstractContextManager[Any]:
        """This mode, unless it is on already."""
        return nullcontext() if self in _python_dispatch._get_current_dispatch_mode_stack() else self


@contextmanager
def launches_through(run: Callable[[Any, dict[str, Any], set[str], Callable[[], Any]], Any]) -> Iterator[None]:
    """Each Triton launch becomes `run(kernel, arguments by name, those known to change in place, launch)`."""
    with Patches() as patches:

        @patches.around(CachingAutotuner, "run")
        def generated(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
            signature = kernel.triton_meta["signature"]
            names = [name for name, kind in signature.items() if kind.startswith(("*", "tensordesc"))]
            tensors = [arg for arg in args if isinstance(getattr(arg, "base", arg), torch.Tensor)]
            mutated = set(kernel.inductor_meta.get("mutated_arg_names", ()))
            return run(
                kernel, dict(zip(names, tensors, strict=False)), mutated, lambda: original(kernel, *args, **kwargs)
            )

        @patches.around(jit.JITFunction, "run")
        @torch._dynamo.disable
        def direct(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup"):
                return original(kernel, *args, **kwargs)
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            return run(kernel, arguments, set(), lambda: original(kernel, *args, **kwargs))

        yield


def mark_scheduled_nodes(patches: Patches) -> None:
    """A comment in the wrapper names the first operation of each scheduled node, ahead of the node's code."""

    @patches.around(scheduler.Scheduler, "enter_context")
    def enter(original: Any, self: Any, node: Any) -> None:
        V.graph.wrapper_code.writeline(_MARK + node.get_nodes()[0].get_name())
        original(self, node)


def scheduled_now(wrapper_globals: dict[str, Any]) -> str:
    """The name in the last of those comments before the wrapper's line that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not wrapper_globals:
        frame = frame.f_back
    for number in range(frame.f_lineno if frame else 0, 0, -1):
        line = linecache.getline(wrapper_globals["__file__"], number).strip()
        if line.startswith((_MARK, "def ")):
            return line.removeprefix(_MARK) if line.startswith(_MARK) else ""
    return ""


def switch_cuda_graphs(patches: Patches, wanted: Callable[[], dict[Any, Any] | None]) -> None:
    """A graph that is compiled for CUDA graphs runs its wrapper as it is, launch by launch, while `wanted()` is None.

    Otherwise it is recorded into that dict, and replayed. A recording's memory goes with its dict.
    """

    @patches.around(compile_fx, "cudagraphify")
    def cudagraphify(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        has_manager = config.triton.cudagraph_trees

        def run(inputs: list[Any]) -> Any:
            if (recordings := wanted()) is not None:
                if wrapper not in recordings:
                    with config.patch({"triton.cudagraph_trees": has_manager}):
                        recordings[wrapper] = original(wrapper, *args, **kwargs)
                return recordings[wrapper](inputs)
            if has_manager:  # a backward graph that cannot be captured expects its forward graph to have made one
                with without_modes():
                    cudagraph_trees.get_manager(kwargs["device_index"])
            return wrapper(inputs)

        return run


def watch_compilations(patches: Patches, report: Callable[[Any, str, float], None]) -> None:
    """Reports each frame that Dynamo compiles: its code, the guard that failed if one did, and the seconds taken."""
    seen, failed = set(), []

    @patches.around(convert_frame, "get_and_maybe_log_recompilation_reasons")
    def explain(original: Any, *args: Any, **kwargs: Any) -> Any:
        failed.extend(reasons := original(*args, **kwargs))
        return reasons

    @patches.around(convert_frame, "_compile")
    def compile_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        failed.clear()
        start = time.perf_counter()
        try:
            return original(code, *args, **kwargs)
        finally:
            # An entry that the user compiled earlier fails for its backend alone.
            own = [reason for reason in failed if "BACKEND_MATCH" not in reason and code in seen]
            seen.add(code)
            guard = users_name(own[0].partition(": ")[2].strip().partition("\n")[0]) if own else ""
            report(code, guard, time.perf_counter() - start)


def autograd_position() -> tuple[bool, int]:
    """Whether a backward pass is running, and the number of autograd's node that runs, or else that was made last."""
    node = torch._C._current_autograd_node()
    if node is not None and not torch.is_grad_enabled():
        return True, node._sequence_nr()
    return node is not None, torch._C._autograd._get_sequence_nr() - 1
