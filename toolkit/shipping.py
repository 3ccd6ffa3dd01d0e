"""Into a real job: profiling and tuning the compiled calls of one of its own steps, and exporting a model.

>>> step = shipping.capture(trainer.train)
>>> step.tune().save("step.json")
"""

import contextlib
import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

import toolkit
from toolkit import machine
from toolkit.errors import ToolkitError
from toolkit.patching import Patches

_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class CapturedCall:
    """One compiled call of a job, with the grad mode and the autocast dtypes that it was made under."""

    call: Any
    is_grad_enabled: bool
    is_inference: bool
    autocast: dict[str, torch.dtype]

    @property
    def owner(self) -> Any:
        """The module that is called, or else the function."""
        fn = self.call.settings.original
        return fn.__self__ if isinstance(getattr(fn, "__self__", None), torch.nn.Module) else inspect.unwrap(fn)

    @torch.compiler.disable
    def enter(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(self.call.within())
        stack.enter_context(torch.inference_mode(self.is_inference))
        stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
        for device, dtype in self.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))
        return stack


@dataclass(repr=False)
class CapturedStep:
    """The compiled calls of one step. `backward` says whether the job differentiated them."""

    calls: list[CapturedCall] = field(default_factory=list)
    backward: bool = False
    sizes_vary: bool = False

    def profile(self, **settings: Any) -> Any:
        """`tk.profile` of these calls."""
        from toolkit import ranks

        with ranks.together(settings.get("target") is None):
            return self.run(toolkit.profile, **settings)

    def tune(self, **settings: Any) -> Any:
        """`tk.tune` of these calls. Its result is for `.install()`, or for `python -m toolkit run`."""
        return self.run(toolkit.tune, **settings)

    def run(self, tool: Callable[..., Any], **settings: Any) -> Any:
        """Any other tool on these calls: `step.run(tk.inspect, target="h100")`.

        It gets the job's own options. Sizes are dynamic if the job asks for that, or if they varied before this step.
        """
        from toolkit._seam.dynamo.calls import allow_many_compilations

        own = [each.call.settings for each in self.calls]
        options = {name: value for each in own for name, value in each.options.items()}
        dynamic = any(each.dynamic or (each.dynamic is None and self.sizes_vary) for each in own)
        settings = {"backward": self.backward, "dynamic": dynamic, **settings}
        settings["options"] = {**options, **(settings.get("options") or {})}
        with allow_many_compilations():
            return tool(self._function(), *((each.call.args, each.call.kwargs) for each in self.calls), **settings)

    def _function(self) -> Callable[..., Any]:
        """Dynamo skips this function's own frame, so each call is traced by itself, as it is in the job."""
        calls, ends = (
            [(each.enter, each.call.settings.original) for each in self.calls],
            _ends if self.backward else list,
        )
        close = torch.compiler.disable(contextlib.ExitStack.close)

        def step(modules: torch.nn.Module, *arguments: Any) -> Any:
            outputs = []
            for (enter, fn), (args, kwargs) in zip(calls, arguments, strict=True):
                stack = enter()
                try:
                    outputs.append(fn(*args, **kwargs))
                finally:
                    close(stack)
            return ends(outputs)

        step.__name__ = self._name()
        modules = [each.owner for each in self.calls if isinstance(each.owner, torch.nn.Module)]
        owner = modules[0] if len(modules) == 1 else torch.nn.ModuleList(modules)
        return types.MethodType(torch.compiler.disable(step, recursive=False), owner)

    def _name(self) -> str:
        from toolkit.compiler.callables import name_of

        return ", ".join(dict.fromkeys(name_of(each.owner) for each in self.calls))

    def __repr__(self) -> str:
        return f"<a step of {self._name()}: {len(self.calls)} compiled, {'with' if self.backward else 'no'} backward>"


@torch.compiler.disable
def _ends(outputs: Sequence[Any]) -> list[torch.Tensor]:
    """Where each call's backward pass starts: at its loss, and if it has none, at all of its outputs."""
    from toolkit.compiler.call import output_tensors

    tensors = map(output_tensors, outputs)
    return [end for each in tensors for end in [t for t in each if t.requires_grad and not t.ndim] or each]


class _StepEnded(BaseException):
    """It passes through a job's own `except Exception`."""


class _StepCounter:
    """A step ends when one of its compiled callables is called again."""

    def __init__(self, wanted: int) -> None:
        self.wanted, self.number, self.step = wanted, 0, CapturedStep()
        self.has_own_plan = False
        self._shapes: dict[int, list[torch.Size]] = {}

    def lets_run(self, call: Any) -> bool:
        from toolkit._seam.tensors import leaves

        fn, backend = call.settings.original, call.settings.backend
        if backend is not None:  # torch itself runs cond and flex attention through an eager backend
            self.has_own_plan = getattr(backend, "compiler_name", "") == "toolkit"
            return not self.has_own_plan
        if not self.number or any(each.call.settings.original is fn for each in self.step.calls):
            if self.number == self.wanted:
                return False
            self.number, self.step = self.number + 1, CapturedStep(sizes_vary=self.step.sizes_vary)
        shapes = [leaf.shape for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Tensor)]
        self.step.sizes_vary |= self._shapes.setdefault(id(fn), shapes) != shapes
        autocast = {each: torch.get_autocast_dtype(each) for each in _DEVICES if torch.is_autocast_enabled(each)}
        self.step.calls.append(CapturedCall(call, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast))
        return True

    def on_backward(self) -> None:
        self.step.backward = any(each.is_grad_enabled for each in self.step.calls)

    def captured(self) -> CapturedStep:
        if self.has_own_plan:
            raise ToolkitError(
                "This job calls a function from passes.apply, or with a tuning or an edit of its own, which cannot be "
                "captured. Compile it with torch.compile, or pass it to the tool yourself."
            )
        if not self.number:
            raise ToolkitError(
                "The job called nothing that Inductor compiles. Use torch.compile, or a Trainer's torch_compile=True."
            )
        if self.number < self.wanted:
            raise ToolkitError(f"The job ended after {self.number} of {self.wanted} steps. Choose an earlier step.")
        return self.step


def capture(job: Callable[[], Any], step: int = 3, then: Callable[[CapturedStep], Any] = lambda step: step) -> Any:
    """Run `job()` to the end of its `step`-th step, stop it there, and return that step's compiled calls.

    A step ends when a compiled callable is called again. What the job has done by then stays done. With `then`, the
    result is `then(step)`, which runs before the job leaves its `with` blocks or ends its process group.

    >>> shipping.capture(trainer.train).profile()
    """
    machine.require("shipping.capture", "torch")
    from toolkit._seam.dynamo import calls

    if not callable(job):
        raise ToolkitError("capture takes the job as a function, such as trainer.train with no brackets after it.")
    if type(step) is not int or step < 1:
        raise ToolkitError(f"step={step!r:.40} is no step. They count from 1.")
    counter, result = _StepCounter(step), Future[Any]()

    def stop() -> NoReturn:
        patches.close()
        try:
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):  # as in a backward pass
                result.set_result(then(counter.captured()))
        except Exception as error:
            result.set_exception(error)
        raise _StepEnded

    with Patches() as patches, contextlib.suppress(_StepEnded):
        calls.watch(patches, counter.lets_run, counter.on_backward, stop)
        job()
    return result.result() if result.done() else then(counter.captured())


def export(
    model: Any,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """As `tuning.export`, with only what `model` has itself: its substitutions, passes, edits and tuning.

    >>> shipping.export(tk.substitute(model, swaps), (ids,), "model.pt2")
    """
    machine.require("export", "torch", "triton", "compiler")
    from toolkit.compiler import exporting

    return exporting.export(model, args, Path(path).expanduser(), kwargs, dynamic_shapes, options)
