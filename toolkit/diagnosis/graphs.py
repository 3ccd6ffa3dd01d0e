"""Whether the graph that Inductor lowers computes what Dynamo's does, and if not, after which pass it stops to.

Both run in float64, where only a change of meaning shows. No values are kept, only a few random projections of each.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from toolkit._seam.inductor.watching.stages import decomposition_of
from toolkit.diagnosis import nodes
from toolkit.diagnosis.reference import Evaluator
from toolkit.diagnosis.reproducer import Failure, Subgraph
from toolkit.diagnosis.stages import Frame, Stage
from toolkit.numerics import rounding
from toolkit.records.accuracy import Culprit

KEEPS_CASTS = {"emulate_precision_casts": True}
_WIDTH, _PROJECTIONS = 4093, 8
# float64's own rounding, relative to a typical result. A gradient that is zero in theory is no larger.
_NEGLIGIBLE = 1e-11


@dataclass(frozen=True)
class Sketch:
    """The distance between two sketches estimates that between their tensors."""

    shape: tuple[int, ...]
    norm: float
    projections: tuple[float, ...]

    def gap(self, other: "Sketch | None") -> float:
        if other is None or math.prod(other.shape) != math.prod(self.shape):
            return math.inf
        return math.dist(self.projections, other.projections) / math.sqrt(_PROJECTIONS)


@cache
def _weights(device: torch.device) -> Tensor:
    return torch.randn(_WIDTH, _PROJECTIONS, generator=torch.Generator().manual_seed(0)).double().to(device)


def sketch(value: Any) -> Sketch | None:
    if not isinstance(value, Tensor):
        return None
    weights = _weights(value.device)
    sums, flat = weights.new_zeros(_PROJECTIONS + 1), torch.view_as_real(value) if value.is_complex() else value
    for number, piece in enumerate(flat.reshape(-1).split(_WIDTH << 8)):
        rows = torch.nn.functional.pad(piece.double(), (0, -len(piece) % _WIDTH)).view(-1, _WIDTH)
        rows.nan_to_num_(1234.5, 5432.1, -3141.5)
        sums[:-1] += ((rows @ weights) * weights.roll(1 + number, 0)[: len(rows)].sign()).sum(0)
        sums[-1] += torch.linalg.vector_norm(rows) ** 2
    *projections, square = sums.tolist()
    return Sketch(tuple(value.shape), math.sqrt(square), tuple(projections))


class GraphComparison:
    """The stages of one frame, on the inputs of its first call. `inputs` go by the names of the placeholders."""

    def __init__(self, frame: Frame, inputs: Mapping[str, Any], device: torch.device, backward: bool) -> None:
        self.frame, self.inputs, self.backward = frame, inputs, backward and bool(frame.backward)
        self.exact = Evaluator(device, frame.working_dtype)

    def failure(self) -> Failure | None:
        stages = self.frame.stages(self.backward)
        first, last = stages[0][1](), stages[-1][1]()
        expected, actual = self._sketches(first), self._sketches(last)
        floor = _NEGLIGIBLE * statistics.median([each.norm for each in expected.values()] or [0])
        noise = dict.fromkeys(expected, 0.0)

        def differing(found: Mapping[str, Sketch], labels: Any) -> list[str]:
            def allowed(label: str) -> float:
                return floor + rounding.allowed_between_graphs(
                    self.frame.working_dtype, expected[label].norm, noise[label]
                )

            return [label for label in labels if expected[label].gap(found.get(label)) > allowed(label)]

        wrong = differing(actual, expected)
        # An op that has no float64 form brings its own rounding into the graph that it was put in.
        noisy = [(first, expected), (last, actual) if self.exact.narrower else (first, expected)]
        for sample, (graph, plain) in enumerate(noisy * 2, 1):
            for label, moved in self._sketches(graph, wrong, sample).items():
                noise[label] = max(noise[label], moved.gap(plain[label]))
            wrong = differing(actual, wrong)
        if not wrong:
            return None
        label, good, bad = wrong[0], 0, len(stages) - 1
        while bad - good > 1:
            middle = (good + bad) // 2
            is_wrong = differing(self._sketches(stages[middle][1](), [label]), [label])
            good, bad = (good, middle) if is_wrong else (middle, bad)
        change = expected[label].gap(actual.get(label)) / (expected[label].norm or 1)
        return self._locate(stages[good][1](), stages[bad][1](), stages[bad][0], label, change)

    def _results(self, graph: fx.Graph) -> dict[str, fx.Node]:
        results, count, names = nodes.results_of(graph), self.frame.forward_outputs, self.frame.input_names
        found = {f"the graph's output {n}": node for n, node in enumerate(results[:count])}
        if self.backward:
            pairs = zip(self.inputs, results[count:], strict=False)
            found |= {f"the gradient of {names.get(name, name)}": node for name, node in pairs}
        for changed, node in nodes.mutations_of(graph).items():
            found[f"the new value of {names.get(changed.name, changed.name)}"] = node
        return {label: node for label, node in found.items() if nodes.dtype_of(node)}

    def _run(self, targets: list[fx.Node], evaluator: Evaluator) -> Any:
        order, leaves = nodes.between(targets, lambda node: False)
        known = {node: self.inputs[node.name] if node.name in self.inputs else self._tangent(node) for node in leaves}
        yield from known.items()
        yield from evaluator.run(order, known)

    def _tangent(self, node: fx.Node) -> Tensor:
        generator = torch.Generator(self.exact.device).manual_seed(int(node.name.removeprefix("tangents_")))
        values = torch.randn(nodes.layout_of(node)[0], generator=generator, device=self.exact.device)
        return values.to(nodes.dtype_of(node))

    def _sketches(self, graph: fx.Graph, labels: Any = None, sample: int = 0) -> dict[str, Any]:
        results = {label: node for label, node in self._results(graph).items() if labels is None or label in labels}
        wanted, run = set(results.values()), self._run(list(results.values()), replace(self.exact, sample=sample))
        found = {node: sketch(value) for node, value in run if node in wanted}
        return {label: found[node] for label, node in results.items()}

    def _locate(self, before: fx.Graph, after: fx.Graph, stage: Stage, label: str, change: float) -> Failure:
        """Going back from a wrong result, the first value that the later graph no longer has."""
        ends: list[Any] = [self._results(graph).get(label) for graph in (before, after)]
        old, new = ({n: sketch(v) for n, v in self._run([end] if end else [], self.exact)} for end in ends)
        tolerance = min(change / 30, 1e-4)

        def equal_in(values: Mapping[fx.Node, Sketch | None], own: Sketch | None) -> Any:
            matches = (n for n, other in values.items() if own and own.gap(other) <= tolerance * own.norm)
            return next((n for n in matches if values[n].shape == own.shape), None)  # type: ignore[union-attr]

        lost = nodes.between(ends[:1], lambda node: node is not ends[0] and bool(equal_in(new, old[node])))[0]
        computed = [node for node in lost if not nodes.is_view(node) and nodes.dtype_of(node) and node.all_input_nodes]
        first = (computed or lost or ends)[0]
        culprit = self._culprit(stage, first, lost, f"{label} changes by {change:.2g} in float64")
        # The smallest pair of subgraphs ends at the first wrong value that both graphs have a node for.
        changed = {_identity(node): node for node in reversed(new) if node.op == "call_function"}
        pairs = ((node, changed.get(_identity(node))) for node in computed if node >= first)
        root, other = next(((a, b) for a, b in pairs if b and not equal_in(old, new[b])), ends)
        if other is None:
            return Failure(culprit)
        theirs = nodes.between([other], lambda node: node is not other and bool(equal_in(old, new[node])))
        twins = {node: equal_in(old, new[node]) for node in theirs[1]}
        if None in twins.values():
            return Failure(culprit)
        shared = set(twins.values())
        order, leaves = nodes.between([root], lambda node: node is not root and (node in shared or node not in lost))
        leaves = sorted({*leaves, *shared})
        values = {n: v for n, v in self._run(leaves, replace(self.exact, wide=False)) if n in leaves}
        is_stock = stage.stock and getattr(decomposition_of(first.target), "__module__", "torch").startswith("torch")
        return Failure(
            culprit,
            Subgraph(order, values, [root]),
            Subgraph(theirs[0], {node: values[twin] for node, twin in twins.items()}, [other]),
            is_stock,
            self.exact,
        )

    def _culprit(self, stage: Stage, first: fx.Node, lost: list[fx.Node], effect: str) -> Culprit:
        name = nodes.users_op(first) if stage.kind == "decomposition" else stage.name
        if stage.stock and stage.kind == "pass":
            name = next(filter(None, (self.frame.patterns.get(node.meta["toolkit_original"]) for node in lost)), name)
        if stage.kind == "substitution":  # they run as one pass, so the op, module or line has to tell them apart
            clues = f"{nodes.users_op(first)} {first.meta.get('nn_module_stack')} {first.meta.get('stack_trace')}"
            name = " or ".join(each for each in name.split(" or ") if each.rpartition(".")[2] in clues) or name
        where: dict[str, Any] = {"place": nodes.place(first), "module": nodes.module(first)}
        subject = f"The {stage.kind} {'of ' * (stage.kind != 'pass')}{name}"
        if nodes.rounds_on_purpose(first, self.frame.working_dtype) and stage.stock:
            dtype = str(nodes.dtype_of(first)).removeprefix("torch.")
            message = f"{subject} drops the rounding to {dtype}, so {effect}."
            return Culprit("graph", "rounding", name, message, **where, options=KEEPS_CASTS)
        return Culprit("graph", "wrong", name, f"{subject} is wrong at {nodes.users_op(first)}: {effect}.", **where)


def _identity(node: fx.Node) -> tuple[Any, ...]:
    """What a node has in common with the one that stands for it in another stage."""
    value = node.meta.get("val")
    return node.meta.get("stack_trace"), nodes.users_op(node), str(getattr(value, "shape", "")), nodes.dtype_of(node)


def stride_culprit(frame: Frame, number: int, got: Tensor, writer: Culprit) -> Culprit | None:
    """For an output of the forward graph, if it lies otherwise in memory than eager's."""

    def strides(size: Any, stride: Any) -> list[int]:
        return [step for n, step in zip(size, stride, strict=True) if n > 1]

    node = nodes.results_of(frame.whole[0].graph)[number]
    if not nodes.dtype_of(node) or nodes.is_view(node) or not got.numel():
        return None
    size, stride = nodes.layout_of(node)
    if size != list(got.shape) or (expected := strides(size, stride)) == strides(size, got.stride()):
        return None
    effect = f"gives output {number} of the graph the strides {got.stride()}, where eager gives {tuple(stride)}."
    for stage in (*frame.whole, *frame.forward):
        if strides(*nodes.layout_of(nodes.results_of(stage.graph)[number])) != expected:
            name = stage.name or nodes.users_op(node)
            return Culprit(
                "graph", "wrong", name, f"The {stage.kind} {name} {effect}", nodes.place(node), nodes.module(node)
            )
    return replace(writer, message=f"{writer.name} {effect}")
