"""The graph passes that change something, through the observer that Inductor puts around each."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._inductor import compile_fx, pattern_matcher
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from toolkit._seam.inductor.watching.fx_text import graph_text
from toolkit._seam.patching import Patches
from toolkit.records.compilation import GraphPass

_STAGES = {
    "_recursive_pre_grad_passes": "pre-grad",
    "_recursive_joint_graph_passes": "joint",
    "_recursive_post_grad_passes": "post-grad",
}
UNNAMED = "(unnamed)"


@dataclass
class _Watched:
    """A graph's last known state. Printing is slow, so it waits until some node is no longer the same object."""

    name: str
    module: fx.GraphModule
    state: list[Any] = field(default_factory=list)
    text: str = ""

    def refresh(self) -> str | None:
        """The text as it was, if it has changed since."""
        state = [part for node in self.module.graph.nodes for part in (node, node.target, node._args, node._kwargs)]
        if len(state) == len(self.state) and all(a is b for a, b in zip(state, self.state, strict=True)):
            return None
        before, self.state, self.text = self.text, state, graph_text(self.module.graph, self.name)
        return before if before != self.text else None


class PassWatcher:
    """Calls `report(GraphPass)`. What changes a graph outside any observer is reported under the name UNNAMED."""

    def __init__(self, patches: Patches, report: Callable[[GraphPass], None]) -> None:
        self.report = report
        self.stage: Any = None
        self.watched: dict[int, _Watched] = {}
        self.open: list[str] = []
        self.patterns: list[str] = []
        self.since = 0.0
        for function, stage in _STAGES.items():
            patches.around(compile_fx, function)(lambda *a, stage=stage, **k: self._run_stage(stage, *a, **k))

        @patches.around(GraphTransformObserver, "__enter__")
        def enter(original: Any, observer: Any) -> Any:
            if id(observer.gm) in self.watched:
                if not self.open:
                    self._look(observer.gm, UNNAMED)
                self.open.append(observer.passname)
            return original(observer)

        @patches.around(GraphTransformObserver, "__exit__")
        def leave(original: Any, observer: Any, *exception: Any) -> Any:
            if id(observer.gm) in self.watched and self.open:
                self.open.pop()
                if not self.open:
                    self._look(observer.gm, observer.passname)
            return original(observer, *exception)

        for entry in ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry"):
            patches.around(getattr(pattern_matcher, entry), "apply")(self._note_pattern)

    def _run_stage(self, stage: str, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self.stage is not None:  # a subgraph, which is watched already, or a pattern that is being traced
            return original(module, *args, **kwargs)
        graphs = [(path, m) for path, m in module.named_modules() if isinstance(m, fx.GraphModule)]
        self.watched = {id(m): _Watched(path.replace(".", "_") or "graph", m) for path, m in graphs}
        for watched in self.watched.values():
            watched.refresh()
        self.stage, self.open, self.since = stage, [], time.perf_counter()
        try:
            result = original(module, *args, **kwargs)
            for _, graph in graphs:
                self._look(graph, UNNAMED)
            return result
        finally:
            self.stage, self.watched = None, {}

    def _look(self, module: fx.GraphModule, name: str) -> None:
        seconds, watched = time.perf_counter() - self.since, self.watched[id(module)]
        if (before := watched.refresh()) is not None:
            self.report(GraphPass(name, self.stage, before, watched.text, seconds, tuple(dict.fromkeys(self.patterns))))
        self.patterns, self.since = [], time.perf_counter()

    def _note_pattern(self, original: Any, entry: Any, match: Any, graph: fx.Graph, node: fx.Node) -> Any:
        if id(graph.owning_module) in self.watched:
            self.patterns.append(_pattern_name(entry))
        return original(entry, match, graph, node)


def _pattern_name(entry: Any) -> str:
    if hasattr(entry, "handler"):
        return getattr(entry.handler, "__name__", "pattern")
    # A replacement is known only to the closure that checks it.
    check = entry.extra_check
    held = dict(zip(check.__code__.co_freevars, check.__closure__ or (), strict=True))
    replacement = held["replace_fn"].cell_contents if "replace_fn" in held else None
    name = getattr(replacement, "__name__", None) or getattr(entry, "pattern_name", None) or "replacement"
    is_padding = getattr(replacement, "__module__", "").endswith("pad_mm")
    return f"pad_{name.removesuffix('_replace')}" if is_padding else name
