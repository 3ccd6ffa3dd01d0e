"""The observer behind `tk.profile`: it runs a step, and lists each call that the step makes, with its place.

It works alike on a real GPU and on a fake one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from toolkit._seam import profiling
from toolkit._seam.fake_gpu.dispatch import random_call_in
from toolkit._seam.inductor.watching.names import op_name
from toolkit._seam.tensors import dense_tensors, leaves
from toolkit.codegen.recording import Recorder
from toolkit.codegen.work import operand_of, tensors_of, work_of
from toolkit.compiler.fake_gpu.attention import obstacles_in
from toolkit.patching import Patches
from toolkit.profiler.lifetimes import Lifetimes
from toolkit.records.compilation import GraphBreak
from toolkit.records.drafts import GraphDraft
from toolkit.records.kernel import Place
from toolkit.records.profile import Phase, Recompilation, Role, Site, StepCall
from toolkit.records.target import Target
from toolkit.records.work import Work
from toolkit.user_code import place_of, running_line

_LAUNCHES_NOTHING = ("aten.empty", "aten.new_empty", "aten.resize_", "aten.set_", "aten.record_stream", "profiler.")
_WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class GraphRun:
    """A run of a compiled graph. `site` is where it is called, since layers with a break share their graphs."""

    draft: GraphDraft
    site: Site


@dataclass
class StepTrace:
    """For each call in a graph, `scheduled` has the run, the call's operation there, and its kernel's name if any."""

    calls: list[StepCall] = field(default_factory=list)
    scheduled: dict[int, tuple[GraphRun, str, str]] = field(default_factory=dict)
    lifetimes: Lifetimes = field(default_factory=Lifetimes)


class Tracer(Recorder):
    """It records the compilation as `tk.inspect` does. `scope(place)` is entered around each call that may launch."""

    def __init__(self, runs_kernels: bool, fn: Any, target: Target) -> None:
        super().__init__(runs_kernels, backward=False, fn=fn)
        self.target = target
        self.scope: Callable[[int], AbstractContextManager[Any]] = lambda place: nullcontext()
        self.steps = self.compilations = 0
        self.recompilations: list[Recompilation] = []
        self.compiled_in: dict[int, str] = {}
        self.ended_by: dict[int, GraphBreak] = {}
        self.attention: dict[tuple[str, Place | None], str] = {}
        self.uses_cuda_graphs = False
        self._recordings: dict[Any, Any] = {}
        self._trace: StepTrace | None = None
        self._run: GraphRun | None = None
        self._last_break: GraphBreak | None = None
        self._forward_sites: dict[int, Site] = {}
        self._parameters: dict[int, Tensor] = {}
        self._hook = profiling.OpHook(self._on_op)

    def watch(self, patches: Patches) -> None:
        super().watch(patches)
        profiling.mark_scheduled_nodes(patches)
        profiling.watch_compilations(patches, self._compiled)
        profiling.switch_cuda_graphs(patches, self._replays)

    def _replays(self) -> dict[Any, Any] | None:
        self.uses_cuda_graphs = True
        return self._recordings if self._trace is None else None

    def _compiled(self, code: Any, guard: str, seconds: float) -> None:
        self.compilations += 1
        if guard:
            place = place_of([(code.co_filename, code.co_firstlineno, "")])
            self.recompilations.append(Recompilation(code.co_name, place, guard, self.steps, seconds))

    def _note_break(self, reason: str, explanation: str, stack: list[Any]) -> None:
        super()._note_break(reason, explanation, stack)
        self._last_break = GraphBreak(reason, place=place_of((f.filename, f.lineno, f.line) for f in stack))

    def _around_frame(self, module: fx.GraphModule) -> Any:
        self.compiled_in[self._frames] = self.modules.running()
        self.modules.label(module)
        self.attention |= obstacles_in(module.graph, self.target)
        if self._last_break:
            self.ended_by[self._frames], self._last_break = self._last_break, None
        return super()._around_frame(module)

    def trace(self, step: Callable[[], object]) -> StepTrace:
        """Run one step."""
        trace = self._trace = StepTrace()
        self._forward_sites.clear()
        self._add_state()
        try:
            with self._hook, profiling.launches_through(self._on_launch):
                step()
            self._mark_gradients()
        finally:
            self._trace = None
            self.steps += 1
            trace.lifetimes.stop()
        return trace

    def untraced(self) -> AbstractContextManager[None]:
        """Steps inside this block run at their own speed."""
        return self._direct.paused()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Ops inside this block are executed, but are no part of the step."""
        trace, self._trace = self._trace, None
        try:
            with self._hook.entered():
                yield
        finally:
            self._trace = trace

    # What a fake GPU does in another way.

    def is_on_gpu(self, tensor: Tensor, inputs_are: bool = False) -> bool:
        return tensor.is_cuda

    def execute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def execute_graph(self, aten: Any, compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        with self._hook.entered():
            return compiled(inputs)

    def run_graph(self, draft: GraphDraft, aten: Any, compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        if self._trace is None:
            return compiled(inputs)
        self._read(inputs)
        for tensor in dense_tensors(inputs if draft.direction == "backward" else ()):
            self._trace.lifetimes.existing(tensor, True).is_gradient = False  # it only passes from graph to graph
        outer, self._run = self._run, GraphRun(draft, self._site())
        try:
            outputs = self.execute_graph(aten, compiled, inputs)
        finally:
            self._run = outer
        for tensor in dense_tensors(outputs or ()):
            storage = self._trace.lifetimes.made(tensor, self.is_on_gpu(tensor, True))
            storage.is_gradient |= draft.direction == "backward"
        return outputs

    def _on_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace, name = self._trace, op_name(op)
        if trace is None:
            return self.execute(op, args, kwargs)
        if self._run is None:
            self._read((args, kwargs))
        site = self._run.site if self._run else self._site()
        place = len(trace.calls)
        launches = not (getattr(op, "is_view", False) or name.startswith(_LAUNCHES_NOTHING))
        with self.scope(place) if launches else nullcontext():
            result = self.execute(op, args, kwargs)
        returned = result
        if inner := random_call_in(op, args, kwargs):
            op, args, kwargs, name, result = *inner[:3], op_name(inner.op), result[1] if inner.saves else result
        touched = [each for each in tensors_of(op, args, kwargs, result) if any(True for _ in dense_tensors(each[1:2]))]
        # A result in memory that is known already is a view, whatever the op's schema says.
        writes = any(written and (role != "result" or not trace.lifetimes.find(t)) for role, t, written in touched)
        sides, reads_values = self._place_in_memory(touched), _reads_values(op, touched)
        # A custom op that launched Triton kernels has those as its calls.
        if launches and any(sides) and (writes or reads_values) and place == len(trace.calls):
            work = work_of(op, args, kwargs, result)
            crosses = not all(sides) and name.startswith(("aten._to_copy", "aten.copy_"))
            blocks = crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))
            work = replace(work, kind="transfer") if crosses else work
            self._add(StepCall(name.rpartition(".")[0] or name, work, site, syncs=reads_values or blocks), touched)
        return returned

    def _on_launch(self, kernel: Any, arguments: dict[str, Any], mutated: set[str], launch: Callable[[], Any]) -> Any:
        if (trace := self._trace) is None:
            return launch()
        touched = []
        for name, value in arguments.items():
            for tensor in dense_tensors([getattr(value, "base", value)]):  # a TMA descriptor has a base
                is_new = (
                    self._run is not None and trace.lifetimes.find(tensor) is None and not name.startswith("in_ptr")
                )
                overwritten = is_new or (name.startswith("out_ptr") and name not in mutated)
                touched += [(name, tensor, False)] * (not overwritten)
                touched += [(name, tensor, True)] * (overwritten or name in mutated or name.startswith("in_out"))
        self._place_in_memory(touched)
        with profiling.without_modes(), self.scope(len(trace.calls)):
            result = launch()
        operands = tuple(operand_of(*each) for each in touched)
        work = Work("other", operands, sum(operand.bytes for operand in operands))
        loaded = self._run.draft.loaded if self._run else {}
        name = next((name for name, value in loaded.items() if value is kernel), kernel.fn.__name__)
        self._add(StepCall(name, work, self._run.site if self._run else self._site()), touched, name)
        return result

    def _place_in_memory(self, touched: list[tuple[str, Tensor, bool]]) -> list[bool]:
        """For each tensor, whether it is on the GPU."""
        assert self._trace is not None
        lifetimes = self._trace.lifetimes
        sides: list[bool] = []
        for _, tensor, written in touched:
            note = lifetimes.made if written else lifetimes.existing
            sides.append(note(tensor, self.is_on_gpu(tensor, any(sides) or self._run is not None)).on_gpu)
        return sides

    def _add(self, call: StepCall, touched: list[tuple[str, Tensor, bool]], kernel: str = "") -> None:
        trace = self._trace
        assert trace is not None
        if trace.calls and trace.calls[-1].site.phase == "backward" != call.site.phase:
            self._mark_gradients()
        storages: list[Any] = [trace.lifetimes.find(tensor) for _, tensor, _ in touched]
        read = [storage for storage, each in zip(storages, touched, strict=True) if not each[2]]
        sources = tuple(storage.writers for storage in read)
        for storage, each in zip(storages, touched, strict=True):
            if each[2]:
                trace.lifetimes.write(storage, operand_of(*each), any(storage is other for other in read))
        if self._run:
            trace.scheduled[len(trace.calls)] = self._run, profiling.scheduled_now(self._run.draft.loaded), kernel
        trace.calls.append(replace(call, sources=sources))
        trace.lifetimes.now = len(trace.calls)

    def _site(self) -> Site:
        """From Python's stack. In a backward pass, it is that of the forward op which is being differentiated."""
        is_backward, node = profiling.autograd_position()
        if is_backward and node in self._forward_sites:
            return replace(self._forward_sites[node], phase="backward")
        module = self.modules.running()
        phase: Phase = "optimizer" if module in self.modules.optimizers.values() else "forward"
        site = Site(
            module,
            self.modules.layer(module),
            running_line(Tracer.trace.__code__),
            "backward" if is_backward else phase,
        )
        self._forward_sites.setdefault(node, site)
        return site

    def _read(self, values: Any) -> None:
        assert self._trace is not None
        for value in leaves(values):
            if isinstance(value, nn.Parameter):
                self._parameters[id(value)] = value
            for tensor in dense_tensors([value]):
                role: Role = "weight" if isinstance(value, nn.Parameter) else "input"
                self._trace.lifetimes.existing(tensor, self.is_on_gpu(tensor), role)

    def _add_state(self) -> None:
        """What the modules and optimizers of earlier steps hold is in memory, whether or not this step touches it."""

        def add(values: Iterable[Any], role: Role, module: str) -> None:
            assert self._trace is not None
            for tensor in dense_tensors(values):
                site = Site(module, self.modules.layer(module))
                self._trace.lifetimes.existing(tensor, self.is_on_gpu(tensor), role, site)

        owners: dict[int, str] = {}
        for module, path in self.modules.paths.items():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                add([tensor], "weight", owners.setdefault(id(tensor), path))
        for key, parameter in self._parameters.items():
            add([parameter.grad], "gradient", owners.get(key, ""))
        for optimizer in self.modules.optimizers:
            for parameter, state in optimizer.state.items():
                add(leaves(state), "optimizer state", owners.get(id(parameter), ""))

    def _mark_gradients(self) -> None:
        assert self._trace is not None
        for gradient in dense_tensors(parameter.grad for parameter in self._parameters.values()):
            if storage := self._trace.lifetimes.find(gradient):
                storage.is_gradient = True


def _reads_values(op: Any, touched: list[tuple[str, Tensor, bool]]) -> bool:
    """Whether the host needs values from the GPU. Indexing does so only with a mask."""
    if op_name(op).startswith("aten.index."):
        return any(tensor.dtype == torch.bool for argument, tensor, _ in touched if argument == "indices")
    return bool(_WAITS_FOR_VALUES.intersection(getattr(op, "tags", ())))
