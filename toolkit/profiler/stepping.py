"""One step of a call, and running steps until torch has compiled all that they need."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.compiler.call import Call, differentiable, gradient_leaves
from toolkit.errors import ToolkitError
from toolkit.profiler.tracing import StepTrace, Tracer

MOST_STEPS = 20  # past Dynamo's limit on the compilations of one frame


@dataclass
class TrainingStep:
    """With `call.backward`, a step starts with no gradients and ends with `.backward()` on its loss.

    That is every output with no dimensions. Where there is none, all outputs get a gradient of ones.
    """

    call: Call
    compiled: Any
    _leaves: list[Tensor] | None = None

    def __call__(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        for leaf in self._leaves or ():
            leaf.grad = None
        outputs = self.compiled(*self.call.args, **self.call.kwargs)
        if not self.call.backward:
            return
        ends = differentiable(outputs)
        ends = [end for end in ends if not end.ndim] or ends
        if self._leaves is None:
            self._leaves = gradient_leaves(ends, [])
            for leaf in self._leaves:
                leaf.grad = None
        try:
            torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ToolkitError("This step calls .backward() itself, so it takes no backward=True.") from None


def steady_trace(step: TrainingStep, tracer: Tracer) -> StepTrace:
    """The first step after one that compiled. An optimizer has its state by then, and a cache its buffers."""
    while tracer.steps < MOST_STEPS:
        before, trace = tracer.compilations, tracer.trace(step)
        if tracer.compilations == before and tracer.steps > 1:
            return trace
    last = f" The last guard that failed: {tracer.recompilations[-1].guard}." if tracer.recompilations else ""
    raise ToolkitError(
        f"This step still compiles after {MOST_STEPS} calls, so it has no steady time.{last} "
        "Move what changes between calls, such as a new module or function, out of it."
    )
