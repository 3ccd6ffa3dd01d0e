"""A copy of each graph after every pass that changes it, from Dynamo's to the one that Inductor lowers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from toolkit._seam.inductor.watching import stages as seam
from toolkit._seam.inductor.watching.passes import watch_passes
from toolkit.compiler.counting import MatchCounter
from toolkit.diagnosis import nodes
from toolkit.errors import SeamError
from toolkit.patching import Patches

# What these compute depends on the dtype, so float64 would give them another meaning.
_DECOMPOSED_FROM_THE_START = ("nan_to_num", "_fused_rms_norm", "logit")


@dataclass(frozen=True)
class Stage:
    """The graph as `name` left it. `kind` is what a sentence calls that. The user's own passes are not `stock`."""

    kind: str
    name: str
    graph: fx.Graph
    stock: bool = True


@dataclass
class Frame:
    """One of Dynamo's graphs. `whole` has its stages in ATen ops, until it is cut into `forward` and `backward`.

    Those before the decompositions begin as Dynamo's ops, in `captured`. `patterns` names the one that took each node.
    """

    number: int
    captured: list[Stage]
    whole: list[Stage] = field(default_factory=list)
    forward: list[Stage] = field(default_factory=list)
    backward: list[Stage] = field(default_factory=list)
    patterns: dict[fx.Node, str] = field(default_factory=dict)
    input_names: dict[str, str] = field(default_factory=dict)
    forward_outputs: int = 0
    problem: str = ""

    @cached_property
    def working_dtype(self) -> torch.dtype:
        return nodes.working_dtype((self.whole or self.forward)[0].graph)

    def stages(self, backward: bool) -> list[tuple[Stage, Callable[[], fx.Graph]]]:
        """Each stage, and a function for its forward and backward graph as one."""
        first = self.backward[0].graph if backward and self.backward else None
        pairs = [(stage, stage.graph, first) for stage in self.forward]
        pairs += [(stage, self.forward[-1].graph, stage.graph) for stage in self.backward[1:] if backward]
        whole: list[Any] = [(stage, lambda stage=stage: stage.graph) for stage in self.whole]
        return whole + [(stage, lambda f=f, b=b: self._joined(f, b)) for stage, f, b in pairs]

    def _joined(self, forward: fx.Graph, backward: fx.Graph | None) -> fx.Graph:
        if backward is None:
            return forward
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        # A pass may rename a saved value, but not move it among the outputs.
        names = [getattr(node, "name", None) for node in nodes.results_of(self.forward[0].graph)]
        saved = dict(zip(names, nodes.results_of(forward), strict=True))
        for node in (*forward.nodes, *backward.nodes):
            if node.graph is backward and node.op == "placeholder" and node.name in saved:
                copies[node] = copies[saved[node.name]]
            elif node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        results = nodes.results_of(forward)[: self.forward_outputs] + nodes.results_of(backward)
        graph.output(fx.node.map_arg(results, copies.__getitem__))
        return graph


class StageRecorder:
    """`on_functional(graph, copy)` gets each graph that is about to be lowered, with its last functional form."""

    def __init__(self, patches: Patches, on_functional: Callable[[fx.Graph, fx.Graph], None]) -> None:
        self.frame: Frame | None = None
        self._on_functional = on_functional
        self._module: Any = None
        self._state: list[Any] = []
        self._next: list[Stage] = []
        seam.watch_slots(patches, self._after_planned_pass)  # first, so that it knows a plan's passes as such
        watch_passes(patches, self._around_stage, self._before_pass, self._after_pass, lambda module, name: None)
        seam.watch_patterns(patches, self._note_pattern)
        seam.watch_frames(patches, self._trace_captured)

    def begin(self, frame: Frame, module: fx.GraphModule) -> None:
        self.frame = frame
        self._follow(module, frame.captured, "capture", "Dynamo")
        self._module = None

    @contextmanager
    def lowering(self, frame: Frame, module: fx.GraphModule, is_backward: bool) -> Iterator[None]:
        """A backward graph may be lowered long after its frame."""
        before, self.frame = self.frame, frame
        self._follow(module, frame.backward if is_backward else frame.forward, "pass", "partitioner")
        try:
            yield
        finally:
            self.frame = before
        if self._module is not None:
            raise SeamError(f"Inductor did not run {seam.FIRST_MUTATING_PASS} on this graph. Use a supported torch.")

    def _follow(self, module: fx.GraphModule, stages: list[Stage], kind: str, name: str) -> None:
        self._module, self._next, self._state = module, stages, []
        self._note(module, kind, name)

    def _note(self, module: Any, kind: str, name: str, stock: bool = True) -> None:
        if module is None or module is not self._module:
            return
        state = [part for node in module.graph.nodes for part in (node, node.target, node.args, node.kwargs)]
        if len(state) != len(self._state) or any(a is not b for a, b in zip(state, self._state, strict=True)):
            self._state = state
            self._next.append(Stage(kind, name, nodes.copy_graph(module.graph), stock))

    @contextmanager
    def _around_stage(self, stage: str, module: fx.GraphModule) -> Iterator[None]:
        if self.frame is None or self._module is not None or stage == "post-grad":
            yield  # a subgraph, a pattern that is being traced, or a graph that `lowering` follows
            return
        if stage == "joint":
            self._follow(module, self.frame.whole, "decomposition", "")
        else:
            self._module, self._next = module, self.frame.captured
        try:
            yield
            self._note(module, "pass", f"among the {stage} passes")
        finally:
            self._module = None

    def _before_pass(self, module: fx.GraphModule) -> None:
        self._note(module, "pass", "(unnamed)")

    def _after_pass(self, module: fx.GraphModule, name: str) -> None:
        if name == seam.FIRST_MUTATING_PASS and module is self._module:
            self._on_functional(module.graph, self._next[-1].graph)
            self._module = None
        self._note(module, "pass", name, stock="custom" not in name)

    def _after_planned_pass(self, graph: fx.Graph, planned: Any) -> None:
        if isinstance(counter := getattr(planned.run, "__self__", None), MatchCounter):
            names = " or ".join(swap.pattern for swap in counter.report().swaps)
            self._note(graph.owning_module, "substitution", names, stock=False)
        else:
            self._note(graph.owning_module, "pass", planned.name, stock=False)

    def _note_pattern(self, matched: list[fx.Node], name: str) -> None:
        if self.frame:
            self.frame.patterns |= dict.fromkeys(matched, name)

    def _trace_captured(self, inputs: Sequence[Any]) -> None:
        if (frame := self.frame) is None:
            return
        self.frame, traced = None, []
        try:
            for stage in frame.captured:
                joint, frame.forward_outputs = seam.trace_joint(nodes.as_module(stage.graph), inputs, _is_decomposed)
                traced.append(replace(stage, graph=nodes.copy_graph(joint.graph)))
        except Exception as error:
            frame.problem = f"it cannot be traced without decompositions ({type(error).__name__}: {error!s:.100})"
        frame.whole[:0] = traced


def _is_decomposed(op: Any) -> bool:
    """Random ops must draw alike in every stage, and every op must run without a GPU."""
    if (schema := seam.schema_of(op)) is None:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_random or schema.name.endswith(_DECOMPOSED_FROM_THE_START) or not seam.has_cpu_kernel(op)
