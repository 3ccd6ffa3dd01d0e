"""A compilation, as the explorer asks about it. Kernels are compiled and disassembled when they are first shown."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from toolkit.codegen import Compilation, Kernel
from toolkit.codegen.kernel import complete
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.records.kernel import STAGES, Finding, KernelRecord
from toolkit.records.target import TARGETS
from toolkit.views import compilation as views
from toolkit.views import fusion, stages
from toolkit.views.plain import cell, size
from toolkit.views.tuning import config_text
from toolkit.widgets.explorable import View, find_kernel

# More kernels than this are not all compiled just to open the explorer.
MOST_COMPILED_AT_ONCE = 16


class ExplorableCompilation:
    kind = "compilation"

    def __init__(self, compilation: Compilation, notices: Sequence[str] = ()) -> None:
        self._targets = dict(TARGETS)
        if compilation.target and compilation.target not in TARGETS.values():
            self._targets = {"own": compilation.target, **TARGETS}
        self._started_on_cpu = compilation.target is None
        # A target that was shown before comes back as it was, and the function does not run again for it.
        self._first, self._by_target = compilation, {self._target_of(compilation): compilation}
        self._notices, self._warnings, self._carried = list(notices), list[str](), list[str]()
        self._show(compilation)

    def _target_of(self, compilation: Compilation) -> str:
        return next((key for key, gpu in self._targets.items() if gpu == compilation.target), "cpu")

    def _show(self, compilation: Compilation) -> None:
        if len(compilation.kernels) <= MOST_COMPILED_AT_ONCE:
            compilation.completed()
        self.result, self._kernels = compilation, list(compilation.kernels)
        self._graph_places = {graph.name: place for place, graph in enumerate(compilation.record.graphs)}

    def title(self) -> str:
        return views.title(self.result.record)

    def summary_html(self) -> str:
        return self.result.record._repr_html_() or ""

    def place_of(self, kernel: int | str | None) -> int:
        if kernel is not None:
            return find_kernel([k.name for k in self._kernels], kernel)
        moved = [k.bytes_moved * len(k.launches) for k in self._kernels]
        return moved.index(max(moved)) if moved else -1

    def kernel_at(self, place: int) -> Kernel | None:
        return self._kernels[place] if place >= 0 else None

    def answer(self, question: str) -> Any:
        match question.split("/"):
            case ["overview"]:
                return self._overview()
            case ["graph", place]:
                return self._graph(int(place))
            case ["graph", place, stage]:
                graph = self.result.graphs[int(place)]
                return stages.graph_rows(graph.record, [k.record for k in graph.kernels], stage)
            case ["kernel", place]:
                return self._kernel(int(place))
            case ["kernel", place, stage]:
                lines = self._kernels[int(place)].listing(stage).lines
                rows = [stages.StageRow(line.number, line.text, line.source_line) for line in lines]
                return rows if stage == "source" else stages.without_debug_info(rows)
        raise ToolkitError(f"A compilation has no {question!r:.40}.")

    def opening(self, view: View) -> Iterator[str]:
        yield "overview"
        kernel = self.kernel_at(view["kernel"])
        graph = self._graph_places.get(kernel.graph) if kernel else next(iter(self._graph_places.values()), None)
        wanted = {view.get("left", "python"), view.get("right", "source")}
        if graph is not None:
            yield from (f"graph/{graph}", *(f"graph/{graph}/{s}" for s in stages.GRAPH_STAGES if s in wanted))
        if kernel:
            yield f"kernel/{view['kernel']}"
            yield from (f"kernel/{view['kernel']}/{stage}" for stage in self._stages(kernel) if stage in wanted)

    def everything(self, sass: bool) -> Iterator[str]:
        self.result.completed(sass)
        yield "overview"
        for place in self._graph_places.values():
            yield from (f"graph/{place}", *(f"graph/{place}/{stage}" for stage in stages.GRAPH_STAGES))
        for place, kernel in enumerate(self._kernels):
            yield f"kernel/{place}"
            yield from (f"kernel/{place}/{stage}" for stage in self._stages(kernel) if sass or stage != "sass")

    def act(self, action: str, view: View, value: Any) -> View:
        place = view["kernel"]
        if action == "configure":
            original = self.result.kernels[place]
            config = {name: _setting(text) for name, text in value.items()}
            self._kernels[place] = original if config == original.config else original.compile(config)
            self._carried = []
        elif action == "retarget":
            before, edits = self.kernel_at(place), self.edits()
            self._show(self._compiled_for(value))
            self._carried = [self._carry(kernel, settings) for kernel, settings in edits]
            return {**view, "kernel": self._counterpart(before) if before else self.place_of(None)}
        elif action == "complete":
            self.result.completed()
        return view

    def edits(self) -> list[tuple[Kernel, dict[str, Any]]]:
        """The kernels whose config the reader has changed, each with the settings that differ."""
        return [
            (now, {name: value for name, value in now.config.items() if (name, value) not in original.config.items()})
            for now, original in zip(self._kernels, self.result.kernels, strict=True)
            if now is not original
        ]

    def _compiled_for(self, target: str) -> Compilation:
        with warnings.catch_warnings(record=True, action="always", category=ToolkitWarning) as caught:
            compilation = self._by_target.get(target) or self._first.retarget(self._targets.get(target, target))
        self._warnings = [str(each.message) for each in caught or () if each.category is ToolkitWarning]
        if not self._warnings:
            self._by_target[target] = compilation
        return compilation

    def _carry(self, before: Kernel, settings: dict[str, Any]) -> str:
        """Give an edited config to the kernel's counterpart on the new target, and say what became of it."""
        yours = f"Your {config_text(settings)} for {views.short_name(before.name)}"
        place = self._counterpart(before)
        now = self.kernel_at(place)
        if now is None or now.kind != before.kind or _nodes(now) != _nodes(before):
            return f"{yours} is dropped: this compilation has no such kernel."
        try:
            kept = {**now.config, **settings}
            self._kernels[place] = now if kept == now.config else now.compile(settings)
        except ToolkitError as error:
            return f"{yours} is dropped: {error}"
        return f"{yours} is kept."

    def _counterpart(self, before: Kernel) -> int:
        """Another GPU may fuse differently, so a kernel is followed by its nodes rather than by its name."""

        def likeness(place: int) -> tuple[bool, float, bool]:
            now = self._kernels[place]
            ours, theirs = _nodes(before), _nodes(now)
            return now.graph == before.graph, len(ours & theirs) / (len(ours | theirs) or 1), now.name == before.name

        return max(range(len(self._kernels)), key=likeness, default=-1)

    def _overview(self) -> dict[str, Any]:
        c, records = self.result.record, [kernel.record for kernel in self._kernels]
        places = {(k.graph, k.name): place for place, k in enumerate(records)}
        of_kernels = {finding for kernel in self.result.kernels for finding in kernel.record.findings}
        of_program = [finding for finding in c.findings if finding not in of_kernels]
        findings = [self._finding(f, places.get((f.graph, f.kernel or ""), -1)) for f in of_program]
        findings += [self._finding(f, place) for place, k in enumerate(records) for f in k.findings]
        targets = [["cpu", "CPU"]] * self._started_on_cpu + [[key, gpu.name] for key, gpu in self._targets.items()]
        how = f"{how[0].upper()}{how[1:]}: " if (how := views.provenance(c)) else ""
        return {
            "title": f"{c.function} for {c.platform.card}",
            "totals": how + views.totals(c),
            "note": f"{views.guess_note(c)} torch {c.platform.torch}, Triton {c.platform.triton}.".strip(),
            "targets": targets if self.result.can_retarget else [],
            "target": self._target_of(self.result),
            "rerun": f"A new target runs {c.function:.40} again, with its side effects.",
            "notices": [*self._notices, *self._warnings, *self._carried],
            "graphs": list(self._graph_places),
            "kernels": [self._entry(record) for record in records],
            "findings": findings,
            "uncompiled": sum(k.can_compile and not (k.record.binary or k.record.failure) for k in self._kernels),
        }

    def _entry(self, k: KernelRecord) -> dict[str, Any]:
        return {
            "name": k.name,
            "short": views.short_name(k.name),
            "kind": k.kind.replace("_", " "),
            "graph": self._graph_places.get(k.graph or "", -1),
            "moves": size(k.bytes_moved),
        }

    def _finding(self, finding: Finding, kernel: int) -> dict[str, Any]:
        return {
            "code": finding.code,
            "cause": finding.cause,
            "advice": finding.advice,
            "kernel": kernel,
            "graph": self._graph_places.get(finding.graph or "", -1),
            "line": finding.line,
            "place": str(finding.place or ""),
        }

    def _graph(self, place: int) -> dict[str, Any]:
        graph = self.result.record.graphs[place]
        nodes = [[n.node, n.op, str(n.place or ""), n.by if n.fate == "extern" else ""] for n in graph.nodes]
        boxes = [
            {"kernel": box.kernel, "call": box.call, "ops": list(box.ops.items()), "after": box.after}
            for box in fusion.boxes(graph, self.result.record.kernels)
        ]
        return {"nodes": nodes, "boxes": boxes, "backward": graph.direction == "backward"}

    def _kernel(self, place: int) -> dict[str, Any]:
        kernel, original = self._kernels[place], self.result.kernels[place]
        complete([kernel, original])
        record, before = kernel.record, _facts(original.record)
        graph = next((graph for graph in self.result.record.graphs if graph.name == kernel.graph), None)
        return {
            "facts": [[name, now, before.get(name, now)] for name, now in _facts(record).items()],
            "failure": record.failure,
            "config": _texts(record.config),
            "basis": views.BASIS[record.config_basis],
            "original": _texts(original.config),
            "candidates": [_texts(config) for config in record.configs],
            "configurable": kernel.can_compile,
            "script": _script(kernel),
            "language": "cpp" if record.is_cpp else "python",
            "stages": self._stages(kernel),
            "nodes": [node for launch in record.launches for node in launch.nodes],
            "lineNodes": stages.line_nodes(record, graph),
            "findings": [self._finding(finding, place) for finding in record.findings],
        }

    @staticmethod
    def _stages(kernel: Kernel) -> list[str]:
        complete([kernel])
        have = set(kernel.record.binary.stages if kernel.record.binary else ())
        have |= {"sass"} if "ptx" in have and kernel.can_compile else set()
        return ["source", *(stage for stage in STAGES if stage in have)]


def _nodes(kernel: Kernel) -> set[str]:
    return {origin.node for origin in kernel.origins}


def _script(kernel: Kernel) -> str:
    """Some kernels have none, and the module of one from a file can be any text."""
    try:
        return str(kernel.script())
    except (ToolkitError, SyntaxError, ValueError, KeyError):
        return ""


def _facts(k: KernelRecord) -> dict[str, str]:
    row = views.kernel_row(k)
    facts = {
        "moved (estimated)": size(k.bytes_moved),
        "launches": len(k.launches) if len(k.launches) > 1 else None,
        "grid": " x ".join(map(str, k.grid or ())).removesuffix(" x 1").removesuffix(" x 1"),
        "registers": row["registers"],
        "spills": row["spills"],
        "shared memory": k.binary and size(k.binary.shared_bytes),
        "occupancy (calculated)": k.binary and f"{k.binary.occupancy.fraction:.0%}",
        "load width": row["load_bytes"] and f"{row['load_bytes']} B",
        "vectorised": cell(k.vectorised),
    }
    return {name: str(value) for name, value in facts.items() if value not in (None, "")}


def _texts(config: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in config.items()}


def _setting(text: str) -> Any:
    """What was typed into a field: a Python constant, which is parsed and never run."""
    try:
        value = ast.literal_eval(text.strip()[:200])
    except (ValueError, SyntaxError, TypeError):
        value = ...
    if not isinstance(value, (int, float, str, type(None))):
        raise ToolkitError(f"{text!r:.40} is no setting. Type a number, True, False, None or text in quotes.")
    return value
