"""Which graph passes change something, and what they change."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx

from toolkit._seam.inductor.watching.passes import watch_passes
from toolkit.codegen.fx_text import graph_names, graph_text
from toolkit.patching import Patches
from toolkit.records.compilation import GraphPass

UNNAMED = "(unnamed)"


class _GraphText:
    """A graph's last known text. Printing is slow, so it waits until some node is no longer the same object."""

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self.module, self.name, self.text = module, name, ""
        self._state: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        state = [part for node in self.module.graph.nodes for part in (node, node.target, node.args, node.kwargs)]
        if len(state) != len(self._state) or any(a is not b for a, b in zip(state, self._state, strict=True)):
            self._state, self.text = state, graph_text(self.module.graph, self.name)


class PassRecorder:
    """Calls `report(GraphPass)`. What changes a graph outside any named pass is reported under the name UNNAMED."""

    def __init__(self, patches: Patches, report: Callable[[GraphPass], None]) -> None:
        self._report = report
        self._graphs: dict[fx.GraphModule, _GraphText] = {}
        self._patterns: list[str] = []
        watch_passes(patches, self._around_stage, self._before_pass, self._after_pass, self._note_pattern)

    @contextmanager
    def _around_stage(self, stage: Any, module: fx.GraphModule) -> Iterator[None]:
        if self._graphs:  # a subgraph, which is watched already, or a pattern that is being traced
            yield
            return
        self._graphs = {each: _GraphText(each, name) for each, name in graph_names(module).items()}
        self._stage, self._depth, self._since = stage, 0, time.perf_counter()
        try:
            yield
            for each in self._graphs:
                self._compare(each, UNNAMED)
        finally:
            self._graphs = {}

    def _before_pass(self, module: fx.GraphModule) -> None:
        if module in self._graphs:
            if not self._depth:
                self._compare(module, UNNAMED)
            self._depth += 1

    def _after_pass(self, module: fx.GraphModule, name: str) -> None:
        if module in self._graphs and self._depth:
            self._depth -= 1
            if not self._depth:
                self._compare(module, name)

    def _note_pattern(self, module: fx.GraphModule, name: str) -> None:
        if module in self._graphs:
            self._patterns.append(name)

    def _compare(self, module: fx.GraphModule, name: str) -> None:
        seconds, graph = time.perf_counter() - self._since, self._graphs[module]
        before, patterns = graph.text, tuple(dict.fromkeys(self._patterns))
        graph.refresh()
        if graph.text != before:
            self._report(GraphPass(name, self._stage, before, graph.text, seconds, patterns))
        self._patterns, self._since = [], time.perf_counter()
