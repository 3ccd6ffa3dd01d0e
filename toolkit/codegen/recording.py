"""The observer behind `tk.inspect`: it watches torch.compile at work, and records every graph and kernel."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from toolkit import machine
from toolkit._seam.fake_gpu import dispatch, launches
from toolkit._seam.inductor import setup
from toolkit._seam.inductor.watching import choices, definitions, graphs, origins, schedule
from toolkit.codegen import accesses, kernel_records, schedules
from toolkit.codegen.direct_launches import LaunchesOutsideGraphs
from toolkit.codegen.fx_text import module_text
from toolkit.codegen.module_paths import ModulePaths
from toolkit.codegen.origins import origin_of
from toolkit.codegen.pass_changes import PassRecorder
from toolkit.compiler.callables import name_of
from toolkit.compiler.compiling import Observer
from toolkit.compiler.fake_gpu import guesses, outputs
from toolkit.errors import SeamError
from toolkit.patching import Patches
from toolkit.records.compilation import Choice, CompilationRecord, GraphBreak, GraphRecord
from toolkit.records.drafts import ChoiceDraft, GraphDraft
from toolkit.records.kernel import KernelRecord
from toolkit.records.target import Target
from toolkit.user_code import place_of

# Lines of a wrapper that differ between two runs: a counter of the process, paths on this machine, a profile's marks.
_INCIDENTAL = re.compile(r"(?m)^# (AOT ID|kernel path|Original path):.*\n|^ +# Scheduled: \w+\n")


class Recorder(Observer):
    """Without `runs_kernels` it is in a child, which runs no more than it takes to reach every graph.

    Module paths start at `fn`, if that is a module.
    """

    def __init__(self, runs_kernels: bool, backward: bool, fn: Any = None) -> None:
        self.runs_kernels, self.backward, self._fn = runs_kernels, backward, fn
        self.graphs: list[GraphDraft] = []
        self.breaks: list[GraphBreak] = []
        self.guesses: list[str] = []
        self._open: list[GraphDraft] = []
        self._failed: GraphDraft | None = None
        self._frames = 0
        self._values: outputs.GraphOutputs | None = None

    def watch(self, patches: Patches) -> None:
        if not self.runs_kernels:
            launches.load_without_compiling(patches)
            graphs.skip_cpp_builds(patches)
            setup.compile_backward_at_once(self.backward)
            self._values = outputs.GraphOutputs(dispatch.host_device(), lambda: bool(self.breaks))
        self.modules = ModulePaths(patches, self._fn)
        self._origins = origins.Origins(patches, origin_of)
        self._direct = LaunchesOutsideGraphs(patches, self.runs_kernels)
        PassRecorder(patches, lambda found: self._draft().passes.append(found))
        definitions.KernelWatcher(patches, self._origins, self._draft, accesses.describe)
        schedule.watch_scheduler(patches, self._origins, self._draft, schedules.before_fusion, schedules.after_fusion)
        choices.watch_choices(patches, self._origins, self._draft)
        graphs.watch_graphs(patches, self._around_frame)
        graphs.watch_wrappers(patches, self._note_wrapper)
        graphs.watch_breaks(patches, self._note_break)
        patches.set(guesses, listeners=[self.guesses.append])

    @property
    def has_triton(self) -> bool:
        return bool(self._direct.records) or any(k.cpp is None for g in self.graphs for k in g.kernels.values())

    def records(self) -> tuple[tuple[GraphRecord, ...], tuple[KernelRecord, ...]]:
        """Graphs in pairs, forward first. A backward graph that was neither asked for nor run is left out."""
        drafts = [d for d in self.graphs if d.ran or (self.backward and d.direction == "backward")]
        drafts.sort(key=lambda draft: (draft.number, draft.direction == "backward"))
        records = tuple(map(self._graph_record, drafts))
        kernels = [
            kernel_records.of_graph(name, draft, record.choices, self.runs_kernels)
            for draft, record in zip(drafts, records, strict=True)
            for name in draft.kernels
        ]
        return records, (*kernels, *self._direct.records.values())

    def compilation(self, function: str, target: Target | None, settings: Mapping[str, Any]) -> CompilationRecord:
        plain = int, float, str, dict, type(None)
        return CompilationRecord(
            function,
            machine.current_platform(target.name if target else "CPU"),
            target,
            self.runs_kernels,
            {key: str(value) if isinstance(value, plain) else name_of(value) for key, value in settings.items()},
            *self.records(),
            tuple(self.breaks),
            tuple(dict.fromkeys(self.guesses)),
        )

    def graphs_so_far(self) -> tuple[GraphRecord, ...]:
        """After an error: the graphs that were compiled, then the one that was not, as far as it got."""
        drafts = [draft for draft in self.graphs if draft is not self._failed]
        if self._failed:
            drafts.append(replace(self._failed, choices=[]))  # they may not have been made yet
        return tuple(map(self._graph_record, drafts))

    def _draft(self) -> GraphDraft:
        # Inductor also lowers on its own account, to time a candidate. That is no part of any graph.
        return self._open[-1] if self._open else GraphDraft(-1, "forward", "")

    @contextmanager
    def _around_frame(self, module: fx.GraphModule) -> Iterator[Any]:
        if self._values and self._frames:
            made_up = self._values.invented + ["a hand-written kernel"] * self._direct.skipped
            self.guesses += [f"{op} cannot run with no GPU, so later graphs may follow wrong values" for op in made_up]
        self.modules.label(module)
        forward = GraphDraft(self._frames, "forward", module_text(module))
        self._frames += 1
        self._open.append(forward)
        try:
            yield partial(self._around_graph, forward)
        except Exception:
            if self._failed is None or self._failed.number != forward.number:
                self._failed = forward
            raise
        finally:
            self._open.pop()

    @contextmanager
    def _around_graph(self, draft: GraphDraft, aten: Any, is_backward: bool, inputs: dict[str, str]) -> Iterator[Any]:
        if is_backward:
            draft = GraphDraft(draft.number, "backward", draft.captured, draft.inputs)
        else:
            draft.inputs.update(inputs)
        before_passes, known = outputs.snapshot(aten) if self._values else None, len(self._origins.known)
        self._open.append(draft)
        try:
            yield partial(self._keep, draft, before_passes)
        except Exception:
            draft.fx, self._failed = module_text(aten), draft
            raise
        finally:
            self._open.pop()
            draft.nodes = list(self._origins.known.values())[known:]

    def _keep(self, draft: GraphDraft, before_passes: Any, compiled: Callable[[list[Any]], Any]) -> Any:
        """Keep a graph that has been compiled, and return what runs in its place."""
        if not draft.loaded:
            raise SeamError(
                "Inductor compiled a graph unseen, perhaps in another process (TORCHINDUCTOR_FX_COMPILE_MODE)."
            )
        self.graphs.append(draft)

        def call(inputs: list[Any]) -> Any:
            draft.ran = True
            return self.run_graph(draft, before_passes, compiled, inputs)

        return call

    def run_graph(self, draft: GraphDraft, aten: Any, compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """In a child, `aten` is the graph as AOTAutograd gave it."""
        if self._values is None:
            return compiled(inputs)
        with self._direct.paused():  # the graph's own hand-written kernels are recorded already
            return self._values.call(aten, inputs)

    def _note_wrapper(self, lowered: fx.GraphModule, text: str, loaded: dict[str, Any]) -> None:
        draft = self._draft()
        draft.fx, draft.wrapper, draft.loaded = module_text(lowered), text, loaded

    def _note_break(self, reason: str, explanation: str, stack: list[Any]) -> None:
        place = place_of((frame.filename, frame.lineno, frame.line) for frame in stack)
        # A break inside a callee is met again when the callee is compiled on its own.
        if not any((known.reason, known.place) == (reason, place) for known in self.breaks):
            self.breaks.append(GraphBreak(reason, re.sub(r" at 0x[0-9a-f]+", "", explanation)[:300], place))

    def _graph_record(self, draft: GraphDraft) -> GraphRecord:
        return GraphRecord(
            draft.number,
            draft.direction,
            draft.captured,
            draft.fx,
            tuple(draft.passes),
            tuple(draft.nodes),
            "\n\n".join(draft.ir_before),
            "\n\n".join(draft.ir_after),
            tuple(draft.refusals),
            tuple(draft.extern_calls),
            tuple(self._choice_record(choice, draft.name) for choice in draft.choices if choice.candidates),
            _INCIDENTAL.sub("", draft.wrapper).strip("\n"),
            tuple(draft.steps),
        )

    def _choice_record(self, draft: ChoiceDraft, graph: str) -> Choice:
        timings, candidates = draft.timings_ms, list(draft.candidates)
        for at, time_ms in timings.items():
            if self.runs_kernels and math.isfinite(time_ms):  # a fake GPU's ranks are no times
                candidates[at] = replace(candidates[at], time_us=time_ms * 1000)
        winner = min(timings, key=timings.__getitem__, default=0) if draft.settled is None else draft.settled
        only_aten = all(candidate.backend == "ATen" for candidate in candidates)
        guessed = bool(timings) and not self.runs_kernels and len(candidates) > 1
        if only_aten and not draft.templates_on:
            reason = "templates are candidates only with options={'max_autotune': True}"
        elif only_aten:
            reason = "fell back to ATen: no template of the enabled backends takes this shape, dtype, layout or GPU"
        elif len(candidates) == 1:
            reason = "it is the only candidate"
        elif guessed:
            reason = "guessed: it is the first candidate, and a GPU would time them all"
        else:
            reason = "it was the fastest on the GPU" if timings else "chosen without timing, in deterministic mode"
        origin, fell_back = self._origins.known.get(draft.node), only_aten and draft.templates_on
        return Choice(draft.op, graph, origin, tuple(candidates), candidates[winner], reason, guessed, fell_back)
