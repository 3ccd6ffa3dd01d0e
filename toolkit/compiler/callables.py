"""A function or module under a plan: what `tk.substitute`, `tuning.apply` and their kin return."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from toolkit import machine
from toolkit._seam.dynamo import callables as dynamo
from toolkit._seam.dynamo import frames
from toolkit._seam.inductor import backend as inductor
from toolkit._seam.inductor.backend import Choices
from toolkit.compiler.call import output_tensors
from toolkit.compiler.counting import MatchCounter, PassCounter
from toolkit.compiler.coverage import TuningCoverage
from toolkit.compiler.plan import Heuristics, Plan
from toolkit.errors import ToolkitError
from toolkit.records.op import SubstitutionReport
from toolkit.records.passes import PassReport
from toolkit.records.tuning import PinReport

_OTHER_BACKEND = "This function is compiled with a backend other than Inductor. Pass it uncompiled."


def split(fn: Any) -> tuple[Any, Plan]:
    """What was compiled, and the plan that it was compiled with. A plain callable has an empty plan."""
    if isinstance(fn, CompiledModule):
        fn = fn.forward
    if isinstance(fn, CompiledFunction):
        return fn.fn, fn.plan
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, CompiledFunction):
        return types.MethodType(fn.__func__.fn, fn.__self__), fn.__func__.plan
    if (settings := dynamo.settings_of(fn)) is None:
        return fn, Plan()
    own = Plan(settings.options, settings.dynamic, settings.fullgraph, backend=settings.backend)
    if isinstance(settings.original, (CompiledFunction, CompiledModule)):  # torch.compile around one of ours
        original, inner = split(settings.original)
        return original, inner.then(own)
    return settings.original, own


def apply(fn: Any, plan: Plan) -> Any:
    """`fn` compiled with `plan` on top of its own settings. It keeps its signature, and a module stays a module."""
    original, own = split(fn)
    frames.drop_superseded("", None)
    return presented(CompiledFunction(original, own.then(plan)))


def plan_of_settings(tool: str, settings: Mapping[str, Any]) -> Plan:
    """From the keywords that a tool shares with `torch.compile`."""
    if unknown := settings.keys() - {"dynamic", "fullgraph", "mode", "options"}:
        raise ToolkitError(f"{tool} has no {min(unknown)}=. It takes dynamic, fullgraph, mode and options.")
    try:
        mode, options = map(inductor.check_options, ({"mode": settings.get("mode")}, settings.get("options")))
    except ToolkitError as error:
        raise ToolkitError(f"{tool}: {error}") from None
    return Plan(mode | options, settings.get("dynamic"), settings.get("fullgraph"))


def choices_of(plan: Plan) -> Choices | None:
    """What replaces Inductor's heuristics, if anything does."""
    scale, matmuls = plan.heuristics.split_scale, plan.heuristics.matmuls
    return None if scale == 1 and matmuls is None else Choices(scale, matmuls)


def presented(compiled: "CompiledFunction") -> Any:
    """The callable as users get it."""
    return CompiledModule.around(compiled.fn, compiled) if isinstance(compiled.fn, torch.nn.Module) else compiled


class CompiledFunction:
    """`fn` under `plan`. Like `torch.compile`, it compiles at its first call.

    Dynamo counts its entries on a code object toward a limit, so with `own_code` the user's function gets none.
    `on_wrapper` and `on_inputs` see each of Inductor's wrappers before it runs, and each forward graph's inputs.
    """

    def __init__(
        self,
        fn: Any,
        plan: Plan,
        own_code: bool = True,
        on_wrapper: Callable[[inductor.Wrapper], None] | None = None,
        on_inputs: Callable[[Sequence[Any]], None] | None = None,
    ) -> None:
        described = (*functools.WRAPPER_ASSIGNMENTS, "__code__")
        functools.update_wrapper(self, fn.forward if isinstance(fn, torch.nn.Module) else fn, described, updated=())
        self.fn, self.plan, self.on_wrapper, self.on_inputs = fn, plan, on_wrapper, on_inputs
        self._counter = MatchCounter(plan.substitutions) if plan.substitutions else None
        self._has_run = False
        self._switch: Any = None
        self._code = dynamo.with_own_code(fn) if own_code else dynamo.without_own_compilation(fn)
        here = plan.on(machine.platform_here()) if plan.tuned else plan
        if plan.backend and here.passes:
            raise ToolkitError(_OTHER_BACKEND)
        self._passes = PassCounter(here.passes)
        passes = [inductor.NamedPass("pre_grad", "tk.substitute", self._counter.rewrite)] if self._counter else []
        passes += self._passes.for_slots()
        own = {**here.options, **here.heuristics.options}
        options = functools.partial(inductor.with_passes, own, passes, lambda: here.digest)
        if here.kernels or here.tuned or here.heuristics != Heuristics() or on_wrapper:
            self._compiler = self._with_kernel_switch(here, options)
        elif here.passes:
            self._compiler = {"backend": inductor.Backend(options, None, "", self._passes.read_note)}
        else:
            self._compiler = {"backend": plan.backend} if plan.backend else {"options": options() or None}
        self._compile(here.dynamic)
        # An enclosing torch.compile breaks its graph here, where it would otherwise inline `fn` without the plan.
        self._call = torch.compiler.disable(self._call_compiled)

    def _with_kernel_switch(self, plan: Plan, options: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        from toolkit.compiler import switching  # it needs Triton, which substitutions do not

        if plan.backend:
            raise ToolkitError(_OTHER_BACKEND)
        self._switch = switching.KernelSwitch(plan, switching.check_platform(plan.tuned) if plan.tuned else "")
        hooks = self._passes.read_note, self._graph_captured, self._wrapper_loaded
        return {"backend": inductor.Backend(options, choices_of(plan), plan.digest, *hooks)}

    def _compile(self, dynamic: bool | None) -> None:
        fullgraph = bool(self.plan.fullgraph)
        self._compiled = torch.compile(self._code, dynamic=dynamic, fullgraph=fullgraph, **self._compiler)

    def _graph_captured(self, inputs: Sequence[Any]) -> None:
        if self.on_inputs:
            self.on_inputs(inputs)
        # A tuning keeps sizes static, as its winners are. But past Dynamo's limit, new sizes would run eagerly.
        if self.plan.dynamic is None and self.switch.plan.dynamic is False and frames.recompilations_left() <= 2:
            self._compile(dynamic=None)

    def _wrapper_loaded(self, wrapper: inductor.Wrapper) -> None:
        self.switch.add(wrapper)
        if self.on_wrapper:
            self.on_wrapper(wrapper)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_exporting():
            return self._call(*args, **kwargs)
        if self.plan.substitutions or self.plan.passes:
            raise ToolkitError(
                "torch.export would trace the original model, without its substitutions and graph passes. "
                "toolkit.shipping.export and tuning.export keep them."
            )
        return self.fn(*args, **kwargs)

    def _call_compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.plan.substitutions.active() if self.plan.substitutions else contextlib.nullcontext():
            result = self._compiled(*args, **kwargs)
        if self._counter:
            self._counter.after_call()
        self._passes.warn()
        if self._switch and not self._has_run and not any(t.requires_grad for t in output_tensors(result)):
            self._switch.warn_of_unused()
            if (tuned := self.plan.tuned) and tuned.strict and not tuned.backward:
                self._switch.coverage(tuned).require_all()
        self._has_run = True
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.fn, self.plan)

    @property
    def switch(self) -> Any:
        """The KernelSwitch of a plan that may replace kernels."""
        if self._switch is None:
            raise AttributeError("This callable has no tuning and no variant, so Inductor's own kernels launch.")
        return self._switch

    def adopt(self, plan: Plan) -> None:
        """Follow a plan that generates the same code as the present one, and keep what is compiled already."""
        self.plan, self.on_wrapper, self.on_inputs = plan, None, None
        self.switch.follow(plan.on(machine.platform_here()))

    def pinned(self) -> PinReport:
        """Which kernels launch a winner or a variant, of those compiled so far."""
        return self._switch.report() if self._switch else PinReport(())

    @property
    def coverage(self) -> TuningCoverage | None:
        """How much of its tuning's kernel time is covered, in what is compiled so far. None with no tuning."""
        return self.switch.coverage(self.plan.tuned) if self.plan.tuned else None

    @property
    def report(self) -> SubstitutionReport:
        """What became of each substitution, in the latest call or tool that compiled it."""
        return self._counter.report() if self._counter else SubstitutionReport((), self._has_run)

    @property
    def pass_report(self) -> PassReport:
        """How often each graph pass matched and at which lines, in the latest call or tool that compiled it."""
        return self._passes.report()

    @property
    def matches(self) -> dict[Any, int]:
        """How many places each pattern matched, by the keys that were given, and each graph pass, by its name."""
        keys = self.plan.substitutions.keys if self.plan.substitutions else []
        swaps = {key: swap.matches for key, swap in zip(keys, self.report.swaps, strict=True)}
        return swaps | {outcome.name: outcome.matches for outcome in self.pass_report.outcomes}

    def _reports(self) -> list[SubstitutionReport | PassReport]:
        return [*[self.report] * bool(self._counter), *[self.pass_report] * bool(self._passes.passes)]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._reports())) or f"<compiled {name_of(self.fn)}>"

    def _repr_html_(self) -> str | None:
        return "".join(report._repr_html_() or "" for report in self._reports()) or None


class CompiledModule(dynamo.ModuleWrapper):
    """A module under a plan. As with `torch.compile(module)`, its other attributes are those of the module."""

    forward: CompiledFunction

    def pinned(self) -> PinReport:
        return self.forward.pinned()

    @property
    def coverage(self) -> TuningCoverage | None:
        return self.forward.coverage

    @property
    def report(self) -> SubstitutionReport:
        return self.forward.report

    @property
    def pass_report(self) -> PassReport:
        return self.forward.pass_report

    @property
    def matches(self) -> dict[Any, int]:
        return self.forward.matches

    def __reduce__(self) -> tuple[Any, ...]:
        return presented, (self.forward,)

    def __repr__(self) -> str:
        return repr(self.forward) if self.forward._reports() else super().__repr__()

    def _repr_html_(self) -> str | None:
        return self.forward._repr_html_()


def name_of(fn: Any) -> str:
    """The name of a function, a module's class, a toolkit op, a custom op or a Triton kernel."""
    fn = split(fn)[0]
    fn = getattr(fn, "base_fn", None) or getattr(fn, "func", fn)
    names = (getattr(fn, attribute, None) for attribute in ("__name__", "_name"))
    return next((name for name in names if isinstance(name, str)), type(fn).__name__)
