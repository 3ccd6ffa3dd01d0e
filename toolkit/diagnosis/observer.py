"""The observer behind `tk.accuracy`. It is the same on a GPU, on the CPU and in the emulator."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from toolkit._seam.inductor.watching import buffers, graphs, origins, stages
from toolkit._seam.triton.interpreter import binding
from toolkit.codegen.origins import origin_of
from toolkit.compiler.compiling import Observer
from toolkit.compiler.plan import Plan
from toolkit.compiler.switching import choice_behind
from toolkit.diagnosis.graphs import GraphComparison
from toolkit.diagnosis.launches import Findings, LoweredGraph, ProbedRun, failed
from toolkit.diagnosis.stages import Frame, StageRecorder
from toolkit.emulator import launching
from toolkit.emulator.errors import OutOfBounds
from toolkit.errors import ToolkitWarning
from toolkit.patching import Patches


class AccuracyObserver(Observer):
    """While it is `active`, each graph that is compiled gets probes, and each run of one adds to `findings`."""

    def __init__(self, plan: Plan, device: torch.device, backward: bool) -> None:
        self.plan, self.backward, self.findings = plan, backward, Findings(device)
        self.active, self.frames = False, 0
        self._lowering: LoweredGraph | None = None
        self._runs: list[ProbedRun] = []

    def watch(self, patches: Patches) -> None:
        if self.backward:  # its passes are checked together with the forward graph's
            stages.compile_backward_with_forward(patches)
        self._origins = origins.Origins(patches, origin_of)
        self._buffers = buffers.BufferWatcher(patches)
        self._stages = StageRecorder(patches, self._follow)
        graphs.watch_graphs(patches, self._around_frame)
        graphs.watch_wrappers(patches, self._note_wrapper)

    def emulate(self, launch: binding.BoundLaunch) -> None:
        """A stray load gives NaN, which shows if it is used. A stray store is a fault in any case."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ToolkitWarning)
                launching.execute(launch, "warn")
        except OutOfBounds as error:
            if not self._runs:
                raise
            self._runs[-1].fail(str(error))

    @contextmanager
    def _around_frame(self, module: fx.GraphModule) -> Iterator[Any]:
        frame = Frame(self.frames, []) if self.active else None
        if frame:
            self.frames += 1
            self._stages.begin(frame, module)
        yield partial(self._around_graph, frame)

    @contextmanager
    def _around_graph(self, frame: Frame | None, aten: Any, is_backward: bool, names: dict[str, str]) -> Iterator[Any]:
        if frame is None or not any(node.op.startswith("call_") for node in aten.graph.nodes):
            yield lambda compiled: compiled
            return
        frame.input_names = names | frame.input_names
        graph = self._lowering = LoweredGraph(frame, is_backward, self._author)
        with self._stages.lowering(frame, aten, is_backward):
            yield lambda compiled: partial(self._run, graph, compiled)

    def _follow(self, lowered: fx.Graph, functional: fx.Graph) -> None:
        assert self._lowering is not None
        self._lowering.functional = functional
        self._lowering.steps = self._buffers.follow(lowered, {n.meta["toolkit_original"]: n for n in functional.nodes})

    def _note_wrapper(self, lowered: fx.GraphModule, text: str, variables: dict[str, Any]) -> None:
        if self._lowering and buffers.PROBE in text:
            variables[buffers.PROBE] = lambda done, values: self._runs[-1].probe(done, values)
            self._lowering.changed = lambda kernel: self._change(variables.get(kernel))

    def _change(self, launched: Any) -> str:
        choice = choice_behind(launched) if hasattr(launched, "__dict__") else None
        if choice is None or choice[0] is choice[1]:
            return ""
        kernels = {**(self.plan.tuned.plan.kernels if self.plan.tuned else {}), **self.plan.kernels}
        return getattr(kernels[choice[0].key].change, "name", "")

    def _author(self, node: fx.Node) -> str:
        origin = self._origins.known.get(node.meta["toolkit_original"])
        is_users = origin and origin.fate == "lowered" and origin.by != "Inductor"
        return f"{origin.op}, by {origin.by}" if origin and is_users else ""

    def _run(self, graph: LoweredGraph, compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        if not graph.is_backward and graph.frame.captured:
            self._compare_stages(graph, inputs)
        self._runs.append(run := ProbedRun(graph, inputs, self.findings))
        try:
            outputs = compiled(inputs)
        finally:
            self._runs.pop()
        with torch.no_grad():
            run.finish(outputs)
        return outputs

    def _compare_stages(self, graph: LoweredGraph, inputs: list[Any]) -> None:
        frame, device = graph.frame, self.findings.device
        names = [node.name for node in graph.functional.find_nodes(op="placeholder")]
        frame.captured = []
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                comparison = GraphComparison(frame, dict(zip(names, inputs, strict=True)), device, self.backward)
                if not frame.problem and (failure := comparison.failure()):
                    self.findings.failures.append(failure)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            frame.problem = failed(error)
        if frame.problem:
            self.findings.gaps.append(f"The passes on graph {frame.number} are not checked: {frame.problem}.")
