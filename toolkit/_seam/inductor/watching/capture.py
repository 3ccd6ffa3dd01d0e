"""Watch torch.compile at work, and record every graph and kernel."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._inductor import async_compile, compile_fx, config, graph
from torch._inductor.codegen import multi_kernel

from toolkit._seam.fake_gpu import guesses, values
from toolkit._seam.fake_gpu.host import OnHost
from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching import choices, fx_text, origins
from toolkit._seam.inductor.watching.definitions import KernelWatcher
from toolkit._seam.inductor.watching.draft import GraphDraft, KernelDraft
from toolkit._seam.inductor.watching.eager_launches import EagerKernels
from toolkit._seam.inductor.watching.passes import PassWatcher
from toolkit._seam.inductor.watching.schedule import watch_scheduler
from toolkit._seam.patching import Patches
from toolkit.codegen import kernel_records
from toolkit.compiler.switching import choice_behind
from toolkit.errors import SeamError, ToolkitError
from toolkit.records.compilation import GraphBreak, GraphRecord
from toolkit.records.kernel import KernelRecord

# Lines of a wrapper that differ between two runs: a counter of the process, and paths on this machine.
_INCIDENTAL = re.compile(r"(?m)^# (AOT ID|kernel path|Original path):.*\n")


class Capture:
    """With a `host`, this is a child that runs no kernels. With none, compiled code runs as ever."""

    def __init__(self, patches: Patches, host: OnHost | None) -> None:
        self.on_card = host is None
        self.graphs: list[GraphDraft] = []
        self.unfinished: GraphDraft | None = None
        self.breaks: list[GraphBreak] = []
        self.guesses: list[str] = []
        self._open: list[GraphDraft] = []
        self._frames = 0
        self._values = values.Values(host, lambda: bool(self.breaks)) if host else None
        self.origins, self.eager = origins.Origins(patches), EagerKernels(patches, self.on_card)
        PassWatcher(patches, lambda found: self._draft().passes.append(found))
        KernelWatcher(patches, self.origins, self._draft)
        watch_scheduler(patches, self.origins, self._draft)
        choices.watch_choices(patches, self.origins, self._draft)
        patches.set(guesses, listeners=[self.guesses.append])
        patches.around(compile_fx, "_compile_fx_main")(self._compile_frame)
        patches.around(graph.GraphLowering, "_compile_to_module_lines")(self._load_wrapper)
        patches.around(symbolic_convert.InstructionTranslatorBase, "log_graph_break")(self._note_break)
        if host:
            patches.set(async_compile.AsyncCompile, cpp_pybinding=lambda *args, **kwargs: None)

    @property
    def has_triton(self) -> bool:
        return bool(self.eager.records) or any(k.cpp is None for draft in self.graphs for k in draft.kernels.values())

    def _draft(self) -> GraphDraft:
        # Inductor also lowers on its own account, to time a candidate. That is no part of any graph.
        return self._open[-1] if self._open else GraphDraft(-1, "forward", "")

    def _compile_frame(self, original: Any, module: Any, inputs: Any, inner_compile: Any, *a: Any, **k: Any) -> Any:
        if config.cpp_wrapper or config.fx_wrapper:
            raise ToolkitError(
                "inspect reads Inductor's Python wrapper. Turn the cpp_wrapper or fx_wrapper option off."
            )
        if self._values and self._frames:
            made_up = self._values.invented + ["a hand-written kernel"] * self.eager.skipped
            self.guesses += [f"{op} cannot run with no GPU, so later graphs may follow wrong values" for op in made_up]
        forward = GraphDraft(self._frames, "forward", fx_text.module_text(module))
        names = [_users_name(node) for node in module.graph.find_nodes(op="placeholder")]
        self._frames += 1

        def compile_graph(aten: Any, *args: Any, **options: Any) -> Any:
            draft = forward
            if options.get("is_backward"):
                draft = GraphDraft(forward.number, "backward", forward.captured, forward.inputs)
            else:
                draft.inputs.update(_input_names(aten, names))
            return self._compile_graph(draft, functools.partial(inner_compile, aten, *args, **options), aten)

        self._open.append(forward)
        try:
            return original(module, inputs, compile_graph, *a, **k)
        except Exception:
            if self.unfinished is None or self.unfinished.number != forward.number:
                self.unfinished = forward
            raise
        finally:
            self._open.pop()

    def _compile_graph(self, draft: GraphDraft, build: Callable[[], Any], aten: Any) -> Any:
        before_passes, known = values.snapshot(aten) if self._values else None, len(self.origins.known)
        self._open.append(draft)
        try:
            output = build()
        except Exception:
            draft.fx, self.unfinished = fx_text.module_text(aten), draft
            raise
        finally:
            self._open.pop()
            draft.nodes = list(self.origins.known.values())[known:]
        if not hasattr(output, "current_callable"):
            return output  # the graph has no ops, and Inductor hands it back as it is
        if draft.module is None:
            raise SeamError(
                "Inductor compiled a graph unseen, perhaps in another process (TORCHINDUCTOR_FX_COMPILE_MODE)."
            )
        self.graphs.append(draft)
        compiled = output.current_callable

        def call(inputs: list[Any]) -> Any:
            draft.ran = True
            if self._values is None or before_passes is None:
                return compiled(inputs)
            self.eager.listening = False  # the graph's own hand-written kernels are recorded already
            try:
                return self._values.call(before_passes, inputs)
            finally:
                self.eager.listening = True

        output.current_callable = call
        return output

    def _load_wrapper(self, original: Any, lowering: Any, code: Any) -> Any:
        module = original(lowering, code)
        draft = self._draft()
        draft.fx, draft.wrapper, draft.module = fx_text.module_text(lowering.module), code.value, module
        return module

    def _note_break(self, original: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        error = inspect.signature(original).bind(translator, *args, **kwargs).arguments["exc"]
        stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        text = str(getattr(error, "msg", error))
        explanation = re.search(r"Explanation: (.*)", text)
        found = GraphBreak(
            getattr(error, "gb_type", None) or text.strip().partition("\n")[0][:200],
            re.sub(r" at 0x[0-9a-f]+", "", explanation[1])[:300] if explanation else "",
            origins.place_of((frame.filename, frame.lineno, frame.line) for frame in stack),
        )
        # A break inside a callee is met again when the callee is compiled on its own.
        if not any((known.reason, known.place) == (found.reason, found.place) for known in self.breaks):
            self.breaks.append(found)
        return original(translator, *args, **kwargs)

    def records(self, backward: bool) -> tuple[tuple[GraphRecord, ...], tuple[KernelRecord, ...]]:
        """Graphs in pairs, forward first. A backward graph that was neither asked for nor run is left out."""
        drafts = [d for d in self.graphs if d.ran or (backward and d.direction == "backward")]
        drafts.sort(key=lambda draft: (draft.number, draft.direction == "backward"))
        graphs, kernels = [], []
        for draft in drafts:
            graphs.append(record := self._graph_record(draft))
            for name, kernel in draft.kernels.items():
                nodes = {node for launch in kernel.launches for node in launch.nodes}
                for choice in record.choices:
                    if choice.guessed and choice.chosen.backend != "ATen" and choice.origin:
                        kernel.guessed += [f"the template for {choice.op}"] * (choice.origin.node in nodes)
                kernels.append(self._kernel_record(name, kernel, draft))
        return tuple(graphs), (*kernels, *self.eager.records.values())

    def graphs_so_far(self) -> tuple[GraphRecord, ...]:
        """After an error: the graphs that were compiled, then the one that was not, as far as it got."""
        drafts = [draft for draft in self.graphs if draft is not self.unfinished]
        if self.unfinished:
            self.unfinished.selections.clear()  # they may have no choice yet
            drafts.append(self.unfinished)
        return tuple(map(self._graph_record, drafts))

    def _graph_record(self, draft: GraphDraft) -> GraphRecord:
        selections = [selection for selection in draft.selections if selection.callers]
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
            tuple(choices.choice_record(s, self.origins, draft.name, self.on_card) for s in selections),
            _INCIDENTAL.sub("", draft.wrapper).strip("\n"),
            tuple(draft.steps),
        )

    def _kernel_record(self, name: str, kernel: KernelDraft, draft: GraphDraft) -> KernelRecord:
        if kernel.cpp is not None:
            return kernel_records.cpp_record(name, draft.name, kernel)
        if kernel.alternatives:
            timed = (v for v in vars(draft.module).values() if isinstance(v, multi_kernel.MultiKernelCall))
            picks = {k.fn.__name__ for call in timed if call.picked_kernel for k in [call.kernels[call.picked_kernel]]}
            launched = next((other for other in kernel.alternatives if other in picks), kernel.alternatives[0])
            kernel.launches *= name == launched
            kernel.guessed += [f"which of {len(kernel.alternatives)} alternative kernels runs"] * (not self.on_card)
        kernel.guessed = list(dict.fromkeys(kernel.guessed))
        loaded = getattr(draft.module, name)
        if choice := choice_behind(loaded):
            return kernel_records.winner_record(name, draft.name, kernel, *choice)
        if not self.on_card:
            return kernel_records.triton_record(name, draft.name, kernel, loaded)
        winner = loaded.launchers[0].config if len(loaded.launchers) == 1 else None
        candidates = autotuners.load(autotuners.module_source(loaded), autotuners.name_of(loaded))
        return kernel_records.triton_record(name, draft.name, kernel, candidates, winner)


def _users_name(placeholder: Any) -> str:
    source = getattr(placeholder, "_dynamo_source", None) or getattr(placeholder.meta.get("grapharg"), "source", None)
    return origins.users_name(source.name if source is not None else placeholder.name)


def _input_names(aten: Any, names: list[str]) -> dict[str, str]:
    found = {}
    for node in aten.graph.find_nodes(op="placeholder"):
        described = node.meta.get("desc")
        if type(described).__name__ == "PlainAOTInput" and described.idx < len(names):
            found[node.name] = names[described.idx]
    return found
